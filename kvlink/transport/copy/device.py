"""A device's part in a staging slot, and the copies that it makes. This module imports torch."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from kvlink.cache.memory.device import DeviceBuffer, accelerator
from kvlink.cache.runs import Runs
from kvlink.transport.base import CancelCheck
from kvlink.transport.copy.relay import LONG_RUN_BYTES, Buffer, End, Wait
from kvlink.transport.copy.rows import Rows
from kvlink.types import Ints

if TYPE_CHECKING:
    from kvlink.transport.copy.kernel import Launch

Kernel = Callable[[Runs, Runs], "Launch"]


@dataclass(slots=True)
class Upload:
    """The pinned memory from which a slot's lanes take their tables."""

    words: Ints
    sent: Wait = None


class Lane:
    """Scratch and a table on one stream. Work there is in order, so they serve every chunk."""

    def __init__(
        self, memory: DeviceBuffer, number: int, lanes: int, upload: Upload, kernel: Kernel | None
    ) -> None:
        """It has share `number` of `memory`: scratch, and an eighth as much for its table."""
        self.device = device = accelerator(memory.device)
        self.memory, self._number, self._upload, self._kernel = memory, number, upload, kernel
        share = memory.tensor.view(lanes, -1)[number]
        self.scratch, self.address = share[: len(share) // 9 * 8], share.data_ptr()
        self._table = share[len(self.scratch) :].view(torch.int64)
        self._events = itertools.cycle([device.event() for _ in range(4)])

    @contextlib.contextmanager
    def queueing(self) -> Iterator[None]:
        with self.device.queueing("a copy", self._number):
            yield

    def mark(self) -> Callable[[], None]:
        """Waits for what is queued so far. Events are reused, which can only lengthen a wait."""
        (device := self.device).enter()
        event = device.stream(self._number).record_event(next(self._events))

        def wait() -> None:  # in no cycle, or the collector would end events on any thread
            device.enter()
            event.synchronize()

        return wait

    def upload(self, words: Ints) -> torch.Tensor:
        if sent := self._upload.sent:
            sent()
            self.device.enter()
        host = self._upload.words[: len(words)]
        host[:] = words
        self._table[: len(words)].copy_(torch.from_numpy(host), non_blocking=True)
        self._upload.sent = self.mark()
        return self._table

    def plan(self, source: Runs, target: Runs) -> "Launch | None":
        plan = self._kernel(source, target) if self._kernel else None
        return plan if plan and len(plan.table) <= len(self._table) else None

    def end(self, runs: Runs, *, write: bool) -> "DeviceEnd":
        return DeviceEnd(runs, self, write=write)

    def rows(self, runs: Runs) -> Rows:
        return Rows(runs, self.device, self.upload, len(self._table))

    def copy(self, source: Runs, target: Runs, check: CancelCheck, *, far: bool) -> bool:
        """With no copy on the host. False, with nothing written, if it cannot be done so."""
        hosts = [runs for runs in (source, target) if runs.memory.on_host]
        if not all(
            r.memory.pinned or r.memory.device == self.device.name for r in (source, target)
        ):
            return False
        plan = self.plan(source, target)
        if not plan and any(runs.mean_merged_run < LONG_RUN_BYTES for runs in hosts):
            return False
        try:
            check()
            with self.queueing():
                if plan:
                    table = self.upload(plan.table).data_ptr()
                    plan.launch(table, 0, source.nbytes, far=far or bool(hosts))
                else:
                    self._through_scratch(
                        self.rows(source), self.rows(target), source.nbytes, check
                    )
        finally:
            self.mark()()
        return True

    def _through_scratch(self, source: Rows, target: Rows, nbytes: int, check: CancelCheck) -> None:
        before, step = None, len(self.scratch)
        for done in range(0, nbytes, step):
            check()
            source.move(self.address, min(step, nbytes - done), write=False)
            target.move(self.address, min(step, nbytes - done), write=True)
            if before:  # a short queue, so that a cancel is soon over
                before()
            before = self.mark()


class DeviceEnd(End):
    """A chunk is one gather and one copy, or with `write` one copy and one scatter."""

    def __init__(self, runs: Runs, lane: Lane, *, write: bool) -> None:
        self._lane, self._write, self._done = lane, write, 0
        self.chunk_bytes = len(lane.scratch)
        packed = runs.packed(lane.address, runs.memory.device)
        self._mover = lane.plan(*((packed, runs) if write else (runs, packed))) or lane.rows(runs)
        self._table = 0

    def fill(self, buffer: Buffer) -> Wait:
        with self._lane.queueing():
            self.cross(len(buffer))
            torch.from_numpy(buffer).copy_(self._lane.scratch[: len(buffer)], non_blocking=True)
        return self._lane.mark()

    def empty(self, buffer: Buffer) -> Wait:
        with self._lane.queueing():
            self._lane.scratch[: len(buffer)].copy_(torch.from_numpy(buffer), non_blocking=True)
            self.cross(len(buffer))
        return self._lane.mark()

    def cross(self, nbytes: int) -> None:
        """Queue the stream's next `nbytes` between the cache and the lane's scratch."""
        mover, start = self._mover, self._done
        self._done += nbytes
        if isinstance(mover, Rows):
            mover.move(self._lane.address, nbytes, write=self._write)
            return
        self._table = self._table or self._lane.upload(mover.table).data_ptr()
        mover.launch(self._table, start, self._done, (-start, 0) if self._write else (0, -start))

    def fill_now(self, buffer: Buffer) -> None:
        try:
            for done in range(0, len(buffer), step := len(self._lane.scratch)):
                self.fill(buffer[done : done + step])
        finally:
            self.stop()

    def cross_now(self, nbytes: int) -> None:
        try:
            with self._lane.queueing():
                self.cross(nbytes)
        finally:
            self.stop()

    def stop(self) -> None:
        self._lane.mark()()
