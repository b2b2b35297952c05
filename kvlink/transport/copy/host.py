"""Copies between two runs of host memory in this address space."""

import itertools
from collections.abc import Iterator

import numpy as np

from kvlink.cache.memory.host import view
from kvlink.cache.runs import Box, Boxes, Runs
from kvlink.transport.base import CancelCheck
from kvlink.transport.copy.relay import Buffer
from kvlink.types import Ints

_LEAST_COPY_BYTES = 16 << 10  # below this, Python's cost per copy outweighs a second pass
_MOST_RUN_BYTES = 256 << 10  # boxes merge up to here: memcpy is a third slower on megabytes

_Sheet = tuple[int, int]  # a first layer's tensor, and the step to the next layer's


def copy_strided(source: Runs, target: Runs, check: CancelCheck) -> bool:
    """One numpy copy a box, across all evenly spaced layers. False if that would not pay."""
    work, copies = [], 0
    for ours, theirs in zip(source.boxes, target.boxes, strict=True):
        bases = (
            source.bases[source.entries, ours.tensor],
            target.bases[target.entries, theirs.tensor],
        )
        for layers, read, written in _sheets(*bases):
            boxes = _merged(ours, theirs, _MOST_RUN_BYTES // ours.box.nbytes)
            src, dst = _Sheets(read, layers, ours), _Sheets(written, layers, theirs)
            copies += len(boxes)
            if src.meets(dst) or copies * _LEAST_COPY_BYTES > max(source.nbytes, 1 << 20):
                return False  # numpy would make a whole temporary of arrays that interleave
            work.append((src, dst, boxes))
    for src, dst, boxes in work:
        run = min(src.box.run, dst.box.run)
        src.flatten(run)
        dst.flatten(run)
        for read_at, written_at, count in boxes:
            check()
            dst.at(written_at, count)[...] = src.at(read_at, count)
    return True


def _sheets(read: Ints, written: Ints) -> Iterator[tuple[int, _Sheet, _Sheet]]:
    a, b = read.tolist(), written.tolist()
    steps = {(q - p, s - r) for (p, r), (q, s) in itertools.pairwise(zip(a, b, strict=True))}
    if len(steps) == 1:
        a_step, b_step = steps.pop()
        yield len(a), (a[0], a_step), (b[0], b_step)
    else:
        for ours, theirs in zip(a, b, strict=True):
            yield 1, (ours, 0), (theirs, 0)


def _merged(ours: Boxes, theirs: Boxes, most: int) -> list[tuple[int, int, int]]:
    """Boxes as (source offset, target offset, count): those adjacent on both sides are one."""
    size, a, b = ours.box.nbytes, ours.offsets, theirs.offsets
    opens = np.ones(len(a) + 1, bool)
    opens[1:-1] = (a[1:] - a[:-1] != size) | (b[1:] - b[:-1] != size)
    opens[:: max(1, most)] = True
    edges = opens.nonzero()[0]
    firsts = edges[:-1]
    counts = edges[1:] - firsts
    return list(zip(a[firsts].tolist(), b[firsts].tolist(), counts.tolist(), strict=True))


class _Sheets:
    """Boxes in evenly spaced layers, as arrays of [layer, box, ...]."""

    def __init__(self, sheet: _Sheet, layers: int, group: Boxes) -> None:
        self._base, self._step = sheet
        self._layers, self.box = layers, group.box
        last = self._base + (layers - 1) * self._step
        self._start = min(self._base, last) + int(group.offsets.min())
        self._stop = max(self._base, last) + int(group.offsets.max()) + _reach(group.box)

    def meets(self, other: "_Sheets") -> bool:
        return self._start < other._stop and other._start < self._stop

    def flatten(self, run: int) -> None:
        """Fold the innermost axes into one of `run` bytes."""
        shape, inner = list(self.box.shape), 1
        while inner < run:
            inner *= shape.pop()
        self._flat = view(self._start, (self._stop - self._start,))
        strides = (self._step, self.box.nbytes, *self.box.strides[: len(shape)])
        # numpy has a fast loop for small elements, but keeps the GIL when elements are few.
        if run <= 16:
            self._dtype, self._shape, self._strides = np.dtype(f"V{run}"), shape, strides
        else:
            self._dtype, self._shape, self._strides = np.dtype("u1"), [*shape, run], (*strides, 1)

    def at(self, offset: int, count: int) -> Buffer:
        shape = (self._layers, count, *self._shape)
        start = self._base + offset - self._start
        return np.ndarray(shape, self._dtype, self._flat, start, self._strides)


def _reach(box: Box) -> int:
    return int(box.starts.max()) + box.run
