"""Offers: runs of one daemon's memory, described so that another can read them."""

import contextlib
import math
from collections.abc import Callable

import numpy as np

from kvlink.cache import layout as layouts
from kvlink.cache.memory import Addresses, Memory, base_table
from kvlink.cache.region import block_table, check_blocks
from kvlink.cache.runs import Runs
from kvlink.errors import InvalidRequestError
from kvlink.transport.base import CancelCheck, Sending
from kvlink.transport.copy.staging import Staging
from kvlink.types import Ints
from kvlink.wire.peer import Layout, Mapping, Offer, Slice

_MAX_BLOCKS = 1 << 19  # a push by id carries two tables in one message


def fits_a_message(source: Runs) -> bool:
    return len(source.table) <= _MAX_BLOCKS


def offer(source: Runs, mapping: Mapping | None = None) -> Offer:
    table, bases = source.table.tobytes(), source.bases.tobytes()
    return Offer(source.layout, source.slice, table, bases, mapping)


def path_name(offered: Offer) -> str:
    """As a result names it. Host memory is "mapped", whichever path has mapped it."""
    if offered.ticket:
        return offered.ticket.fabric
    return "mapped" if offered.mapping else offered.path or "readv"


class Packed(Sending):
    """A device's stripe of at most a chunk, gathered end to end in a staging slot."""

    def __init__(
        self,
        source: Runs,
        staging: Staging,
        check: CancelCheck,
        reaches: Callable[[Memory], bool] = lambda _: False,
        mapping: Mapping | None = None,
    ) -> None:
        """It stays on the device if the receiver `reaches` the scratch there."""
        with contextlib.ExitStack() as taken:
            slot = taken.enter_context(staging.slot("send", check))
            lane = slot.lanes[source.memory.device]
            if source.nbytes <= len(lane.scratch) and reaches(lane.memory):
                lane.end(source, write=False).cross_now(source.nbytes)
                self.memory: Memory = lane.memory
                address = lane.address
            else:
                lane.end(source, write=False).fill_now(slot.buffer[: source.nbytes])
                self.memory, address = slot.memory, slot.buffer.ctypes.data
            self._taken = taken.pop_all()
        bases = address.to_bytes(8, "little")
        super().__init__(Offer(source.layout, source.slice, b"", bases, mapping, packed=True))

    def close(self, *, abandoned: bool) -> None:
        """A late reader may find other bytes, but gets no Confirm."""
        self._taken.close()


def offered_runs(offered: Offer, target: Runs) -> Runs:
    """The other side of `target`, at the sender's addresses."""
    layout, slice = offered.layout, offered.slice
    layouts.require_sound(layout)
    if _slice_bytes(layout, slice) != target.nbytes:  # first, as runs take memory in proportion
        raise InvalidRequestError("the offer does not match what was planned")
    tensors = 1 if offered.packed else len(layout.layer_ids) * len(layout.parts)
    if len(offered.bases) != 8 * tensors:
        raise InvalidRequestError("the offer does not give an address for each tensor")
    if offered.packed:
        return target.packed(int.from_bytes(offered.bases, "little", signed=True))
    table = block_table(offered.blocks, len(offered.blocks))
    check_blocks(0, layout, table, (slice.start, slice.start + slice.tokens), written=False)
    source = Runs.of(layout, Addresses(base_table(layout, offered.bases)), table, slice)
    if _form(source) != _form(target):
        raise InvalidRequestError("the offer does not match what was planned")
    return source


def offsets_within(offered: Offer, source: Runs, starts: Ints | int, sizes: Ints | int) -> Ints:
    """Of each tensor of `source` in its storage, which must hold all of it."""
    reaches = [layouts.reach(part) for part in offered.layout.parts]
    if offered.packed:
        reaches = [source.nbytes // len(source.entries)]
    offsets = source.bases - starts
    if (offsets < 0).any() or (offsets > sizes - np.array(reaches)).any():
        raise InvalidRequestError("the offered tensors lie outside their memory")
    return offsets


def _form(runs: Runs) -> object:
    return len(runs.entries), [(len(group.offsets), group.box.shape) for group in runs.boxes]


def _slice_bytes(layout: Layout, slice: Slice) -> int:
    size = layout.block_size or 1
    blocks = -(-(slice.start + slice.tokens) // size) - slice.start // size
    taken = {"block": 1, "token": slice.tokens}
    if not layouts.has_axis(layout, "token"):
        taken = {"block": blocks}
    if layouts.has_axis(layout, "head"):
        taken["head"] = slice.heads
    return len(slice.layers) * sum(
        part.itemsize * math.prod(map(taken.get, part.axes, part.shape)) for part in layout.parts
    )
