"""Bounded buffers, for bytes that cannot move straight: short runs and device memory."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from kvlink.cache.memory.host import view
from kvlink.cache.runs import Batch, Runs
from kvlink.errors import CapacityError, NoBuffersError
from kvlink.transport.base import Check

Buffer = NDArray[np.uint8]
Wait = Callable[[], None] | None  # for work that goes on after its call returned

_SLOT_BYTES = 4 << 20
_HOST_CHUNK_BYTES = 1 << 20  # stays in the processor's cache between its two copies


class End:
    """One end of a staged stream. This one is host memory."""

    on_host = True

    def __init__(self, runs: Runs | None) -> None:
        self.runs = runs

    def fill(self, batches: list[Batch], buffer: Buffer) -> Wait:
        for rows, offsets, packed in self._rows(batches, buffer):
            run = rows.itemsize
            whole = offsets // run
            if (whole * run == offsets).all():  # then `take` can skip indexing's temporary
                rows[::run].take(whole, 0, packed, "clip")
            else:
                packed[:] = rows[offsets]
        return None

    def empty(self, batches: list[Batch], buffer: Buffer) -> Wait:
        for rows, offsets, packed in self._rows(batches, buffer):
            rows[offsets] = packed
        return None

    def stop(self) -> None:
        """Return once nothing touches the memory or the buffers."""

    def _rows(self, batches: list[Batch], buffer: Buffer) -> Iterator[tuple[Buffer, ...]]:
        assert self.runs is not None
        at = 0
        for entry, tensor, offsets, run in batches:
            # Row i is the run that starts at byte i, so that offsets index it as they are.
            rows = view(int(self.runs.bases[entry, tensor]), (int(offsets.max()) + 1,), (1,), run)
            stop = at + run * len(offsets)
            yield rows, offsets, buffer[at:stop].view(rows.dtype)  # type: ignore[misc]
            at = stop


class Slot:
    """The buffers of one staged stream. This one serves host memory."""

    def __init__(self, nbytes: int) -> None:
        self.buffer: Buffer = np.empty(nbytes, np.uint8)

    def end(self, runs: Runs) -> End:
        return End(runs)

    def copy(self, source: Runs, target: Runs, check: Check) -> None:
        relay(self.end(source), self.end(target), self.buffer, check)


class Pool:
    """Buffers for one direction. A sender never waits for a receiver's, so neither deadlocks."""

    def __init__(self, max_bytes: int) -> None:
        self._slot_bytes = min(_SLOT_BYTES, max_bytes)
        self._most = max_bytes // self._slot_bytes
        self._room, self._lock = threading.Semaphore(self._most), threading.Lock()
        self._free: dict[tuple[str, ...], list[Slot]] = {}  # by the devices that they serve
        self._made = 0

    @property
    def nbytes(self) -> int:
        return self._made * self._slot_bytes

    @contextlib.contextmanager
    def slot(self, check: Check, *ends: Runs) -> Iterator[Slot]:
        """A slot for the devices of `ends`."""
        devices = tuple(sorted({runs.memory.device for runs in ends} - {"cpu"}))
        while not self._room.acquire(timeout=0.02):
            check()
        try:
            slot = self._take(devices)
            try:
                yield slot
            finally:
                with self._lock:
                    self._free[devices].append(slot)
        finally:
            self._room.release()

    def _take(self, devices: tuple[str, ...]) -> Slot:
        with self._lock:
            if free := self._free.setdefault(devices, []):
                return free.pop()
            if self._made < self._most:
                self._made += 1
            else:  # an idle one of another kind makes room
                max(self._free.values(), key=len).pop()
        try:
            if not devices:
                return Slot(self._slot_bytes)
            from kvlink.transport.copy.device import DeviceSlot  # imports torch

            return DeviceSlot(devices, self._slot_bytes)
        except BaseException as error:
            with self._lock:
                self._made -= 1
            if isinstance(error, CapacityError | MemoryError):
                raise NoBuffersError(str(error)) from None
            raise


class Staging:
    def __init__(self, max_bytes: int) -> None:
        self.sending, self.receiving = Pool(max_bytes // 2), Pool(max_bytes // 2)

    @property
    def nbytes(self) -> int:
        return self.sending.nbytes + self.receiving.nbytes


def relay(source: End, target: End, slot: Buffer, check: Check) -> None:
    """Move a stream through the two halves of `slot`. A device works on one during the other."""
    half = len(slot) // 2 & ~255
    halves = [slot[:half], slot[half : 2 * half]]
    if source.on_host and target.on_host:
        halves = [slot[: min(half, _HOST_CHUNK_BYTES)]]
    emptied: list[Wait] = [None] * len(halves)
    filling: tuple[Callable[[], None], int, list[Batch], Buffer] | None = None
    try:
        for count, (read, written, nbytes) in enumerate(chunks(source, target, len(halves[0]))):
            check()
            turn = count % len(halves)
            if wait := emptied[turn]:
                wait()
            buffer = halves[turn][:nbytes]
            filled = source.fill(read, buffer)
            if filling is not None:
                filling[0]()
                emptied[filling[1]] = target.empty(*filling[2:])
            if filled is None:
                filling, emptied[turn] = None, target.empty(written, buffer)
            else:
                filling = filled, turn, written, buffer
        if filling is not None:
            filling[0]()
            target.empty(*filling[2:])
    finally:
        try:
            source.stop()
        finally:
            target.stop()


def chunks(
    source: End, target: End, max_bytes: int
) -> Iterator[tuple[list[Batch], list[Batch], int]]:
    """The stream in chunks: each one's batches at the source and at the target, and its bytes."""
    a, b = source.runs, target.runs
    if a is not None and b is not None:
        a, b = a.in_step_with(b), b.in_step_with(a)
        streams = a.batches(max_bytes), b.batches(max_bytes)
    else:
        only = a or b
        assert only is not None
        first, second = itertools.tee(only.batches(max_bytes))
        streams = first, second
    read: list[Batch] = []
    written: list[Batch] = []
    total = 0
    for ours, theirs in zip(*streams, strict=True):
        nbytes = ours.run * len(ours.offsets)
        if total + nbytes > max_bytes:
            yield read, written, total
            read, written, total = [], [], 0
        read.append(ours)
        written.append(theirs)
        total += nbytes
    yield read, written, total
