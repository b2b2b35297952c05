"""The Triton kernel, which moves any part of a stream between two sets of runs in one launch.

Its table has ten words for each group of like boxes. The first four are counted in units: where
the group starts in a layer, and the sizes of the group, of a box and of a run. Then, for the
source and for the target, where in the table three lists start: the address of each layer, the
offset of each box, and the offset of each run in a box. This module imports triton.
"""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from kvlink.cache.runs import Runs
from kvlink.types import Ints

UNITS = (16, 4, 1)  # bytes that one thread moves at once; each is compiled on its own
TILE = 512  # units that a program has in flight
_NEAR_PROGRAMS = 1024
_FAR_PROGRAMS = 32  # enough to fill a bus, which leaves the other processors to the engine


def _move(  # type: ignore[no-untyped-def]
    table: tl.int64,
    layer: tl.int64,
    start: tl.int64,
    stop: tl.int64,
    read_shift: tl.int64,
    write_shift: tl.int64,
    UNIT: tl.constexpr,
    TILE: tl.constexpr,
):
    words = table.to(tl.int64).to(tl.pointer_type(tl.int64))
    head = words + tl.program_id(1) * 10
    at, group, box, run = tl.load(head), tl.load(head + 1), tl.load(head + 2), tl.load(head + 3)
    read_layers, read_boxes, read_runs = tl.load(head + 4), tl.load(head + 5), tl.load(head + 6)
    write_layers, write_boxes, write_runs = tl.load(head + 7), tl.load(head + 8), tl.load(head + 9)
    # This group's units are numbered through all layers.
    first = start // layer * group + tl.minimum(tl.maximum(start % layer - at, 0), group)
    last = stop // layer * group + tl.minimum(tl.maximum(stop % layer - at, 0), group)
    first += tl.program_id(0) * TILE
    while first < last:
        wanted = first + tl.arange(0, TILE)[:, None]
        unit = tl.minimum(wanted, last - 1)
        which_layer, in_group = unit // group, unit % group
        which_box, in_box = in_group // box, in_group % box
        which_run, in_run = in_box // run, in_box % run * UNIT
        read = tl.load(words + read_layers + which_layer) + tl.load(words + read_boxes + which_box)
        read += tl.load(words + read_runs + which_run) + in_run + read_shift
        write = tl.load(words + write_layers + which_layer) + in_run + write_shift
        write += tl.load(words + write_boxes + which_box) + tl.load(words + write_runs + which_run)
        if UNIT == 1:
            source, target = read.to(tl.pointer_type(tl.int8)), write.to(tl.pointer_type(tl.int8))
        else:
            across = tl.arange(0, UNIT // 4)[None, :]
            source = tl.multiple_of(read.to(tl.pointer_type(tl.int32)), (UNIT, UNIT)) + across
            target = tl.multiple_of(write.to(tl.pointer_type(tl.int32)), (UNIT, UNIT)) + across
        tl.store(target, tl.load(source, wanted < last), wanted < last)
        first += tl.num_programs(0) * TILE


# No value may call for another compilation, which would fall inside a transfer.
move: Any = triton.jit(_move, do_not_specialize=range(6))
# The interpreter would read a device's addresses on the host.
COMPILED = isinstance(move, triton.JITFunction)


class Launch:
    """What the kernel needs to move a stream from `source` to `target`."""

    def __init__(self, source: Runs, target: Runs) -> None:
        source, target = source.in_step_with(target), target.in_step_with(source)
        lists: list[Ints] = []
        sizes, at = [], 0
        for pair in zip(source.boxes, target.boxes, strict=True):
            for runs, (tensor, offsets, box) in zip((source, target), pair, strict=True):
                lists += runs.bases[runs.entries, tensor], offsets, box.starts
            sizes.append((at, len(offsets) * box.nbytes, box.nbytes, box.run))
            at += sizes[-1][1]
        addresses, nbytes = np.concatenate(lists), np.array(sizes)
        bits = int(np.bitwise_or.reduce(addresses) | np.bitwise_or.reduce(nbytes, None))
        self._unit = next(unit for unit in UNITS if bits % unit == 0)
        starts = np.cumsum([10 * len(sizes), *map(len, lists[:-1])]).reshape(-1, 6)
        self.table = np.concatenate([np.hstack([nbytes // self._unit, starts]).ravel(), addresses])
        self._layer_bytes, self._groups = at, len(sizes)

    def launch(
        self, table: int, start: int, stop: int, shifts: tuple[int, int] = (0, 0), far: bool = False
    ) -> None:
        """Bytes `start` to `stop` of the stream, on the current stream.

        `table` is where ours has been uploaded. `shifts` are added to each side's addresses, and
        like `start` are multiples of 16. `far`: one side lies across a bus.
        """
        unit = self._unit
        programs = min(
            -(-(stop - start) // (unit * TILE)), _FAR_PROGRAMS if far else _NEAR_PROGRAMS
        )
        move[programs, self._groups](
            table, self._layer_bytes // unit, start // unit, stop // unit, *shifts, unit, TILE
        )
