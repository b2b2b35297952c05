"""A daemon's buffers, for bytes that cannot move straight: short runs and device memory."""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from kvlink.cache.memory import Memory
from kvlink.cache.memory.host import ArrayMemory
from kvlink.cache.runs import Runs
from kvlink.errors import ClosedError
from kvlink.settings import Settings
from kvlink.transport.base import CancelCheck
from kvlink.transport.copy.host import copy_strided
from kvlink.transport.copy.slot import Pool, Slot, Use

if TYPE_CHECKING:
    from kvlink.cache.memory.accelerator import Accelerator
    from kvlink.transport.copy.pinned import Pinned

_HOST_SLOT_BYTES = 4 << 20
_MOST_CHUNK_BYTES = 16 << 20


class Staging:
    def __init__(self, settings: Settings) -> None:
        limit, self._small_bytes = settings.max_staging_bytes, settings.small_bytes
        self.chunk_bytes = min(_MOST_CHUNK_BYTES, 1 << (limit // 32).bit_length() - 1)  # a device's
        size = min(_HOST_SLOT_BYTES, limit // 2)
        self._pool = Pool(limit // size, size, lambda: _host_slot(size))
        self._lock, self._closed = threading.Lock(), False
        self._pinned: Pinned | None = None
        self._hosts: set[Memory] = set()  # worth pinning

    @property
    def nbytes(self) -> int:
        """On the host."""
        return self._pinned.nbytes if self._pinned else self._pool.nbytes

    @property
    def devices(self) -> "dict[str, Accelerator]":
        """Those that are open, the oldest first."""
        return self._pinned.devices if self._pinned else {}

    def buffers(self) -> list[Memory]:
        """Those that were made for devices."""
        return [self._pinned.memory, *self._pinned.scratch.values()] if self._pinned else []

    def slot(self, use: Use, check: CancelCheck) -> contextlib.AbstractContextManager[Slot]:
        return self._pool.slot(use, check)

    def copy(self, source: Runs, target: Runs, check: CancelCheck, *, far: bool = False) -> None:
        if source.memory.on_host and target.memory.on_host and copy_strided(source, target, check):
            return
        with self.slot("copy", check) as slot:
            slot.copy(source, target, check, far=far)

    def open(self, device: str) -> None:
        """Take a device's buffers, and prove it. It changes the thread's current device."""
        from kvlink.transport.copy.pinned import Pinned  # only now, as it imports torch

        with self._lock:
            if self._closed:
                raise ClosedError("the daemon has closed")
            if self._pinned is None:
                self._pinned = Pinned(device, self.chunk_bytes)
                self._pool = self._pinned.pool
                for memory in self._hosts:
                    self._pinned.pin(memory)
            if device not in self.devices:
                self._pinned.open(device)

    def worth_pinning(self, memory: Memory) -> bool:
        return sum(storage.nbytes for storage in memory.storages()) > self._small_bytes

    def prepare(self, memory: Memory) -> None:
        if not memory.on_host:
            self.open(memory.device)
        elif self.worth_pinning(memory):
            with self._lock:
                self._hosts.add(memory)
                if self._pinned:
                    self._pinned.pin(memory)

    def forget(self, memory: Memory) -> None:
        with self._lock:
            self._hosts.discard(memory)
            if self._pinned:
                self._pinned.unpin(memory)

    @contextlib.contextmanager
    def visit(self) -> Iterator[None]:
        """For a thread of the engine's, on which the devices are entered."""
        with contextlib.ExitStack() as stack:
            for device in self.devices.values():
                stack.enter_context(device.visit())
            yield

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._pinned:
                self._pinned.close()
            self._pinned, self._pool = None, Pool(0, 0, lambda: _host_slot(0))


def _host_slot(nbytes: int) -> Slot:
    memory = ArrayMemory(np.empty(nbytes, np.uint8))
    return Slot(memory.array, memory)
