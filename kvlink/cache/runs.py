"""One side of a move as memory: where each byte of the stream lives. numpy only, no loop a run.

The stream goes layer by layer, then plane by plane, then box by box. A box is the tokens that
share a block on both sides. Within a plane, boxes of the same shape go together.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvlink.cache import layout as layouts
from kvlink.cache.memory import Addresses, Memory
from kvlink.errors import InvalidRequestError
from kvlink.types import MAX_BLOCKS, Ints
from kvlink.wire.peer import Layout, Slice

_BOX_TOKENS = 1024  # long batch rows are cut here, to bound the runs in a box
_BATCH_RUNS = 1 << 15  # runs whose addresses exist at one time
_REMEMBERED_BOXES = 512


class Box(NamedTuple):
    """The last axis is an element's bytes. `starts` are the offsets of its runs of `run` bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    run: int
    starts: Ints

    @classmethod
    def of(cls, shape: tuple[int, ...], strides: tuple[int, ...], longest: float) -> "Box":
        outer, run = len(shape), 1
        while outer and (shape[outer - 1] == 1 or strides[outer - 1] == run):
            if run * shape[outer - 1] > longest:
                break
            outer -= 1
            run *= shape[outer]
        starts = np.zeros(1, np.int64)
        for size, stride in zip(shape[:outer], strides[:outer], strict=True):
            starts = (starts[:, None] + np.arange(size) * stride).ravel()
        return cls(shape, strides, run, starts)

    @property
    def nbytes(self) -> int:
        return self.run * len(self.starts)


class Boxes(NamedTuple):
    tensor: int  # which of a layer's tensors
    offsets: Ints  # of each box, from that tensor's start
    box: Box


class Batch(NamedTuple):
    """Runs of one length in one tensor."""

    entry: int  # the layer's index in its cache
    tensor: int
    offsets: Ints
    run: int


class Runs(NamedTuple):
    """Where a slice of a cache lies in its memory."""

    layout: Layout
    memory: Memory
    table: Ints
    slice: Slice
    entries: Ints  # the slice's layers, by their index in the cache
    boxes: tuple[Boxes, ...]
    nbytes: int
    layer_runs: int  # before adjacent runs are merged

    @classmethod
    def of(cls, layout: Layout, memory: Memory, table: Ints, slice: Slice) -> "Runs":
        """The table's entries must have been checked."""
        count = slice.tokens // min(layout.block_size or 1, slice.other_block_size)
        form = _remembered_form if count <= _REMEMBERED_BOXES else _form
        entries, shapes, nbytes, runs = form(layout, slice)
        boxes = tuple(
            Boxes(tensor, table[positions] * block_stride + within, box)
            for tensor, positions, block_stride, within, box in shapes
        )
        return cls(layout, memory, table, slice, entries, boxes, nbytes, runs)

    @property
    def bases(self) -> Ints:
        return self.memory.bases

    @property
    def mean_run(self) -> int:
        return self.nbytes // (self.layer_runs * len(self.entries))

    @property
    def mean_merged_run(self) -> int:
        """With adjacent boxes as one run."""
        runs = sum(
            len(_merged(offsets, box.run)[0] if len(box.starts) == 1 else offsets) * len(box.starts)
            for _, offsets, box in self.boxes
        )
        return self.nbytes // (runs * len(self.entries))

    def vectors(self) -> Iterator[Ints]:
        """The stream as arrays of (address, length), with adjacent runs merged."""
        if self.layer_runs > _BATCH_RUNS:
            for batch in self.batches():
                starts, lengths = _merged(batch.offsets, batch.run)
                yield np.stack([starts + self.bases[batch.entry, batch.tensor], lengths], axis=1)
            return
        runs = [(p.tensor, *_merged(_starts(p.offsets, p.box), p.box.run)) for p in self.boxes]
        count = sum(len(starts) for _, starts, _ in runs)
        step = _BATCH_RUNS // count
        for first in range(0, len(self.entries), step):
            bases = self.bases.take(self.entries[first : first + step], 0)
            vectors, at = np.empty((len(bases), count, 2), np.int64), 0
            for tensor, starts, lengths in runs:
                np.add(bases[:, tensor, None], starts, out=vectors[:, at : at + len(starts), 0])
                vectors[:, at : at + len(starts), 1] = lengths
                at += len(starts)
            yield vectors.reshape(-1, 2)

    def batches(self) -> Iterator[Batch]:
        """The stream in batches."""
        for entry in self.entries.tolist():
            for tensor, offsets, box in self.boxes:
                step = max(1, _BATCH_RUNS // len(box.starts))
                for first in range(0, len(offsets), step):
                    starts = _starts(offsets[first : first + step], box)
                    for at in range(0, len(starts), _BATCH_RUNS):
                        yield Batch(entry, tensor, starts[at : at + _BATCH_RUNS], box.run)

    def packed(self, address: int, device: str = "cpu") -> "Runs":
        """The same stream, lying end to end from `address`."""
        boxes, at = [], 0
        for _, offsets, box in self.boxes:
            strides = tuple(math.prod(box.shape[axis + 1 :]) for axis in range(len(box.shape)))
            dense = Box(box.shape, strides, box.nbytes, np.zeros(1, np.int64))
            boxes.append(Boxes(0, at + np.arange(len(offsets)) * dense.run, dense))
            at += len(offsets) * dense.run
        entries = np.arange(len(self.entries))
        memory, runs = Addresses(address + entries[:, None] * at, device), _count_runs(boxes)
        return self._replace(memory=memory, entries=entries, boxes=tuple(boxes), layer_runs=runs)

    def in_step_with(self, other: "Runs") -> "Runs":
        """The same bytes in runs no longer than `other`'s, so that both have the same runs."""
        boxes = tuple(
            ours._replace(box=Box.of(ours.box.shape, ours.box.strides, theirs.box.run))
            if ours.box.run > theirs.box.run
            else ours
            for ours, theirs in zip(self.boxes, other.boxes, strict=True)
        )
        return self._replace(boxes=boxes, layer_runs=_count_runs(boxes))


class BatchCursor:
    """A stream's batches, a chunk at a time."""

    def __init__(self, runs: Runs) -> None:
        self._batches, self._left = runs.batches(), list[Batch]()

    def take(self, nbytes: int) -> Iterator[Batch]:
        """The next `nbytes`. A run that straddles their end is cut."""
        while nbytes:
            batch = self._left.pop() if self._left else next(self._batches)
            entry, tensor, offsets, run = batch
            count = max(1, nbytes // run)
            if count < len(offsets):
                self._left.append(Batch(entry, tensor, offsets[count:], run))
                batch = Batch(entry, tensor, offsets[:count], run)
            if run > nbytes:
                self._left.append(Batch(entry, tensor, batch.offsets + nbytes, run - nbytes))
                batch = batch._replace(run=nbytes)
            nbytes -= batch.run * len(batch.offsets)
            yield batch


def _count_runs(boxes: Sequence[Boxes]) -> int:
    return sum(len(group.offsets) * len(group.box.starts) for group in boxes)


def _starts(offsets: Ints, box: Box) -> Ints:
    return offsets if len(box.starts) == 1 else (offsets[:, None] + box.starts).ravel()


def _merged(starts: Ints, run: int) -> tuple[Ints, Ints]:
    if len(starts) == 1:
        return starts, np.array([run])
    opens = np.ones(len(starts) + 1, bool)
    np.not_equal(starts[1:] - starts[:-1], run, out=opens[1:-1])
    edges = opens.nonzero()[0]
    return starts[edges[:-1]], (edges[1:] - edges[:-1]) * run


_Shapes = list[tuple[int, Ints, int, Ints, Box]]


def _form(layout: Layout, slice: Slice) -> tuple[Ints, _Shapes, int, int]:
    """All that does not depend on block ids. A peer may have sent the slice: check it."""
    planes = layouts.planes(layout, fused=slice.fused)
    index = {layer: entry for entry, layer in enumerate(layout.layer_ids)}
    if (
        not slice.layers
        or len(index.keys() & slice.layers) != len(slice.layers)
        or slice.head + slice.heads > layouts.width(layout)
        or [sorted((*order, "block")) for order in slice.orders]
        != [sorted(plane.part.axes) for plane in planes]
    ):
        raise InvalidRequestError(f"{slice!s:.300} does not fit the cache's layout")
    sliced = layouts.has_axis(layout, "head")
    groups = _token_groups(layout, slice)
    shapes: _Shapes = []
    for (tensor, offset, part), order in zip(planes, slice.orders, strict=True):
        sizes = dict(zip(part.axes, part.shape, strict=True))
        if sliced:
            sizes["head"], offset = slice.heads, offset + slice.head * part.stride("head")
        token_stride = part.stride("token") if "token" in sizes else 0
        for sizes["token"], positions, slots in groups:
            shape = (*(sizes[axis] for axis in order), part.itemsize)
            box = Box.of(shape, (*map(part.stride, order), 1), math.inf)
            within = slots * token_stride + offset
            shapes.append((tensor, positions, part.stride("block"), within, box))
    layer_bytes = sum(len(shape[1]) * shape[4].nbytes for shape in shapes)
    runs = sum(len(shape[1]) * len(shape[4].starts) for shape in shapes)
    entries = np.array([index[layer] for layer in slice.layers])
    return entries, shapes, layer_bytes * len(entries), runs


_remembered_form = functools.lru_cache(maxsize=256)(_form)


def _token_groups(layout: Layout, slice: Slice) -> list[tuple[int, Ints, Ints]]:
    """The boxes by length: each length, with its boxes' table positions and slots in the block."""
    size = layout.block_size or 1
    if not layouts.has_axis(layout, "token"):
        positions = np.arange(slice.start // size, -(-(slice.start + slice.tokens) // size))
        return [(size, positions, np.zeros_like(positions))]
    if slice.tokens // min(size, slice.other_block_size, _BOX_TOKENS) > MAX_BLOCKS:
        raise InvalidRequestError(f"{slice.tokens} tokens span over {MAX_BLOCKS} blocks, the limit")
    grids = {(-slice.start % size, size)}
    grids.add((-slice.other_start % slice.other_block_size, slice.other_block_size))
    if min(size, slice.other_block_size) > _BOX_TOKENS:
        grids.add((0, _BOX_TOKENS))
    marks = [np.arange(first, slice.tokens, step) for first, step in grids]
    edges = np.unique(np.concatenate([*marks, [0, slice.tokens]]))
    positions, slots = np.divmod(edges[:-1] + slice.start, size)
    lengths = np.diff(edges)
    return [
        (length, positions[lengths == length], slots[lengths == length])
        for length in np.unique(lengths).tolist()
    ]
