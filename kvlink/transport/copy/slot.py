"""The buffers of one staged stream, and a bounded pool of them."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal

from kvlink.cache.memory import Memory
from kvlink.cache.runs import Runs
from kvlink.errors import NoBuffersError
from kvlink.transport.base import CancelCheck
from kvlink.transport.copy.relay import Buffer, End, HostEnd, relay

if TYPE_CHECKING:
    from kvlink.transport.copy.device import Lane

Use = Literal["send", "receive", "copy"]


class Slot:
    def __init__(self, buffer: Buffer, memory: Memory) -> None:
        """`buffer` lies in `memory`."""
        self.buffer, self.memory = buffer, memory
        self.lanes: dict[str, Lane] = {}  # by device

    def end(self, runs: Runs, *, write: bool) -> End:
        if runs.memory.on_host:
            return HostEnd(runs)
        return self.lanes[runs.memory.device].end(runs, write=write)

    def copy(self, source: Runs, target: Runs, check: CancelCheck, *, far: bool = False) -> None:
        """`far`: the source lies on another device than the one that it is mapped under."""
        lane = self.lanes.get(target.memory.device) or self.lanes.get(source.memory.device)
        if not (lane and lane.copy(source, target, check, far=far)):
            ends = self.end(source, write=False), self.end(target, write=True)
            relay(*ends, source.nbytes, self.buffer, check)


class Pool:
    """Senders cannot take every slot, nor can receivers, so two daemons never deadlock. Nor can
    both together, where there are enough: a copy waits for no peer.
    """

    def __init__(self, count: int, slot_bytes: int, make: Callable[[], Slot]) -> None:
        self._count, self._slot_bytes, self._make = count, slot_bytes, make
        self._changed, self._used = threading.Condition(), collections.Counter[Use]()
        self._free: list[Slot] = []

    @property
    def nbytes(self) -> int:
        return (len(self._free) + self._used.total()) * self._slot_bytes

    def _has_room(self, use: Use) -> bool:
        used, count = self._used, self._count
        if used.total() >= count or use == "copy":
            return used.total() < count
        return used[use] < count * 3 // 4 and used["send"] + used["receive"] < max(2, count - 1)

    @contextlib.contextmanager
    def slot(self, use: Use, check: CancelCheck) -> Iterator[Slot]:
        with self._changed:
            while not self._changed.wait_for(lambda: self._has_room(use), 0.02):
                check()
            try:
                slot = self._free.pop() if self._free else self._make()
            except MemoryError as error:
                raise NoBuffersError(f"no room for staging buffers: {error}") from None
            self._used[use] += 1
        try:
            yield slot
        finally:
            with self._changed:
                self._used[use] -= 1
                self._free.append(slot)
                self._changed.notify_all()
