"""Device memory as an end of a staged stream, for any accelerator. This module imports torch.

A chunk's runs are rows of a contiguous integer view of their storage. One kernel for each storage
gathers them into scratch, and one copy takes that to pinned memory; a write goes the other way.
That is the form that every backend indexes in place, whatever the cache's dtype and strides.
"""

import collections
import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from kvlink.cache.memory import device as devices
from kvlink.cache.runs import Batch, Runs
from kvlink.transport.base import Check
from kvlink.transport.copy.staging import Buffer, End, Slot, Wait, chunks
from kvlink.types import Ints

_WORDS = {4: torch.int32, 2: torch.int16, 1: torch.int8}
_MOST_SLICES = 4  # a chunk of so few contiguous runs needs no scratch


class _Runs(NamedTuple):
    """Runs of one length in one storage, and where they start in their chunk."""

    flat: torch.Tensor
    address: int  # of `flat`
    starts: Ints
    run: int
    at: int

    def slice(self) -> torch.Tensor:
        first = int(self.starts[0])
        return self.flat[first : first + self.run]


class _Rows(NamedTuple):
    """`rows[numbers]` is `packed`."""

    rows: torch.Tensor
    numbers: Ints
    packed: torch.Tensor


def _pinned(nbytes: int) -> torch.Tensor:
    try:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    except NotImplementedError:  # a backend that cannot pin memory copies synchronously
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


class Lane:
    """A side stream with its scratch. Work on it is in order, so one scratch serves all chunks."""

    def __init__(self, device: str, chunk_bytes: int) -> None:
        torch.accelerator.set_device_index(device)
        self._device, self.stream = device, torch.Stream(device)
        self.most_rows = chunk_bytes // 32
        with self.stream:  # so that the allocator gives no block that another stream still uses
            self.scratch = torch.empty(chunk_bytes, dtype=torch.uint8, device=device)
            self._index = torch.empty(self.most_rows, dtype=torch.int64, device=device)
        # One is filled while the other is on its way to the device.
        self._uploads: collections.deque[tuple[torch.Tensor, torch.Event | None]]
        self._uploads = collections.deque(
            (_pinned(8 * self.most_rows).view(torch.int64), None) for _ in range(2)
        )

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        # Set for good: going back to a new thread's device 0 would open a context there.
        torch.accelerator.set_device_index(self._device)
        with devices.room_for(f"a copy on {self._device}"), self.stream:
            yield

    def upload(self, indices: list[Ints]) -> torch.Tensor:
        host, sent = self._uploads[0]
        if sent is not None:
            devices.wait(sent)
        count = sum(map(len, indices))
        np.concatenate(indices, out=host.numpy()[:count])
        _copy(self._index[:count], host[:count])
        self._uploads.popleft()
        self._uploads.append((host, self.stream.record_event()))
        return self._index

    def mark(self) -> Wait:
        event = self.stream.record_event()
        return lambda: devices.wait(event)


class DeviceSlot(Slot):
    """At most `nbytes`: two pinned chunks, and for each device a chunk and 3/4 of one of index."""

    def __init__(self, names: tuple[str, ...], nbytes: int) -> None:
        # torch rounds pinned memory up to a power of two.
        chunk = 1 << (nbytes // (4 * len(names))).bit_length() - 1
        with devices.room_for(f"staging buffers on {' and '.join(names)}"):
            self._lanes = {name: Lane(name, chunk) for name in names}
            self._pinned = _pinned(2 * chunk)
        self.buffer = self._pinned.numpy()

    def end(self, runs: Runs) -> End:
        if runs.memory.on_host:
            return super().end(runs)
        return _DeviceEnd(runs, self._lanes[runs.memory.device], self._pinned)

    def copy(self, source: Runs, target: Runs, check: Check) -> None:
        if source.memory.device != target.memory.device:
            super().copy(source, target, check)
            return
        lane = self._lanes[source.memory.device]
        ours, theirs = (_DeviceEnd(runs, lane, self._pinned) for runs in (source, target))
        marks: collections.deque[Wait] = collections.deque([None, None])
        try:
            for read, written, _ in chunks(ours, theirs, len(lane.scratch)):
                if wait := marks.popleft():  # a short queue, so that a cancel is soon over
                    wait()
                check()
                with lane.current():
                    a, b = ours.grouped(read), theirs.grouped(written)
                    if [len(some.starts) for some in a + b] == [1, 1]:
                        _copy(b[0].slice(), a[0].slice())
                    else:
                        ours.move(a, lane.scratch, write=False)
                        theirs.move(b, lane.scratch, write=True)
                    marks.append(lane.mark())
        finally:
            ours.stop()


class _DeviceEnd(End):
    on_host = False

    def __init__(self, runs: Runs, lane: Lane, pinned: torch.Tensor) -> None:
        super().__init__(runs)
        assert isinstance(runs.memory, devices.DeviceMemory)
        self._memory, self._lane, self._pinned = runs.memory, lane, pinned

    def fill(self, batches: list[Batch], buffer: Buffer) -> Wait:
        return self._cross(batches, buffer, write=False)

    def empty(self, batches: list[Batch], buffer: Buffer) -> Wait:
        return self._cross(batches, buffer, write=True)

    def stop(self) -> None:
        with self._lane.current():
            devices.wait(self._lane.stream.record_event())

    def _cross(self, batches: list[Batch], buffer: Buffer, *, write: bool) -> Wait:
        # A view of the pinned tensor itself, which is how torch knows that it may copy later.
        start = buffer.ctypes.data - self._pinned.data_ptr()
        host, runs = self._pinned[start : start + len(buffer)], self.grouped(batches)
        scratch = self._lane.scratch[: len(buffer)]
        with self._lane.current():
            if len(runs) <= _MOST_SLICES and all(len(some.starts) == 1 for some in runs):
                self.move(runs, host, write=write)
            elif write:
                _copy(scratch, host)
                self.move(runs, scratch, write=True)
            else:
                self.move(runs, scratch, write=False)
                _copy(host, scratch)
            return self._lane.mark()

    def grouped(self, batches: list[Batch]) -> list[_Runs]:
        """The batches, with those that one kernel can take made one."""
        memory, groups = self._memory, list[tuple[torch.Tensor, int, list[Ints], int]]()
        for entry, tensor, offsets, run in batches:
            flat, offset = memory.flats[entry][tensor], int(memory.offsets[entry, tensor])
            starts = offsets + offset
            last = groups[-1] if groups else None
            if (
                last
                and last[0] is flat
                and last[3] == run
                and (starts[0] - last[2][0][0]) % run == 0
            ):
                last[2].append(starts)
            else:
                groups.append((flat, int(memory.bases[entry, tensor]) - offset, [starts], run))
        found, at = [], 0
        for flat, address, parts, run in groups:
            starts = np.concatenate(parts)
            if np.all(np.diff(starts) == run):
                starts, run = starts[:1], run * len(starts)
            found.append(_Runs(flat, address, starts, run, at))
            at += run * len(starts)
        return found

    def move(self, runs: list[_Runs], packed: torch.Tensor, *, write: bool) -> None:
        """Queue the copies between `runs` and `packed`, with one upload for all their indices."""
        pending: list[_Rows] = []
        room = most = self._lane.most_rows
        for some in runs:
            if len(some.starts) == 1:
                pair = some.slice(), packed[some.at : some.at + some.run]
                _copy(*(pair if write else pair[::-1]))
                continue
            for rows in _as_rows(some, packed, most):
                if len(rows.numbers) > room:
                    self._launch(pending, write=write)
                    pending, room = [], most
                pending.append(rows)
                room -= len(rows.numbers)
        if pending:
            self._launch(pending, write=write)

    def _launch(self, pending: list[_Rows], *, write: bool) -> None:
        uploaded, at = self._lane.upload([rows.numbers for rows in pending]), 0
        for rows, numbers, packed in pending:
            index = uploaded[at : at + len(numbers)]
            at += len(numbers)
            with torch.inference_mode():
                if write:
                    rows.index_copy_(0, index, packed)
                else:
                    torch.index_select(rows, 0, index, out=packed)


def _as_rows(runs: _Runs, packed: torch.Tensor, most: int) -> Iterator[_Rows]:
    """The runs as the widest rows that tile them, `most` at a time."""
    flat, address, starts, run, at = runs
    low = int(starts.min())
    width = math.gcd(run, int(np.gcd.reduce(starts - low)))
    word = _WORDS[math.gcd(4, width, address, low, at)]
    rows = flat[low : int(starts.max()) + run].view(word).view(-1, width // word.itemsize)
    packed = packed[at : at + run * len(starts)].view(word).view(-1, rows.shape[1])
    firsts = (starts - low) // width
    for done in range(0, len(packed), most):
        which, within = np.divmod(np.arange(done, min(done + most, len(packed))), run // width)
        yield _Rows(rows, firsts[which] + within, packed[done : done + most])


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode():  # an engine's caches are often writable only in this mode
        target.copy_(source, non_blocking=True)
