"""Offers: runs of one daemon's memory, described so that another can read them."""

import math

from kvlink.cache import layout as layouts
from kvlink.cache.memory import Memory, Storage, base_table
from kvlink.cache.region import block_table, check_blocks
from kvlink.cache.runs import Runs
from kvlink.errors import InvalidRequestError
from kvlink.types import Ints
from kvlink.wire.peer import Layout, Mapping, Offer, Slice, Ticket

_MAX_BLOCKS = 1 << 19  # a push by id carries two tables in one message


def fits_a_message(source: Runs) -> bool:
    return len(source.table) <= _MAX_BLOCKS


def offer(source: Runs, mapping: Mapping | None = None, ticket: Ticket | None = None) -> Offer:
    table, bases = source.table.tobytes(), source.bases.tobytes()
    return Offer(source.layout, source.slice, table, bases, mapping, ticket)


class _Offered(Memory):
    def __init__(self, bases: Ints) -> None:
        self._bases = bases

    @property
    def bases(self) -> Ints:
        return self._bases

    def storages(self) -> list[Storage]:
        return []


def offered_runs(offered: Offer, target: Runs, shift: int = 0) -> Runs:
    """The other side of `target`, at the sender's addresses plus `shift`."""
    layout, cut = offered.layout, offered.cut
    layouts.require_sound(layout)
    if _slice_bytes(layout, cut) != target.nbytes:  # first, as runs take memory in proportion
        raise InvalidRequestError("the offer does not match what was planned")
    if len(offered.bases) != 8 * len(layout.layer_ids) * len(layout.parts):
        raise InvalidRequestError("the offer does not give an address for each tensor")
    table = block_table(offered.blocks, len(offered.blocks))
    check_blocks(0, layout, table, (cut.start, cut.start + cut.tokens), written=False)
    source = Runs.of(layout, _Offered(base_table(layout, offered.bases) + shift), table, cut)
    if _form(source) != _form(target):
        raise InvalidRequestError("the offer does not match what was planned")
    return source


def _form(runs: Runs) -> object:
    return len(runs.entries), [(len(group.offsets), group.box.shape) for group in runs.boxes]


def _slice_bytes(layout: Layout, cut: Slice) -> int:
    size = layout.block_size or 1
    blocks = -(-(cut.start + cut.tokens) // size) - cut.start // size
    taken = {"block": 1, "token": cut.tokens}
    if not layouts.has_axis(layout, "token"):
        taken = {"block": blocks}
    if layouts.has_axis(layout, "head"):
        taken["head"] = cut.heads
    return len(cut.layers) * sum(
        part.itemsize * math.prod(map(taken.get, part.axes, part.shape)) for part in layout.parts
    )
