"""How a model's chunks lie in the store: as blocks of an ordinary layout, which any rank can read.

A block holds every layer, one after the other. A chunk is one block, or, where a cache has no token
axis and so its blocks cannot be joined, a few that lie side by side.
"""

import functools
import itertools
import math

import numpy as np
from msgspec.structs import replace

from kvlink.cache import layout as layouts
from kvlink.cache import plan as plans
from kvlink.errors import IncompatibleError, InvalidRequestError
from kvlink.types import Ints, Shard
from kvlink.wire.peer import Extent, Layout, Part

_ALIGN = 64


@functools.lru_cache(maxsize=256)
def whole_block(rank: Layout, chunk_tokens: int) -> Layout:
    """One dense block of the whole model, of which `rank` holds a share."""
    layouts.require_sound(rank)
    if (size := rank.block_size) is None:
        raise InvalidRequestError("a store needs a cache with a token axis or a block_size")
    sizes, shard, layers = {"block": 1}, rank.shard, rank.layer_ids
    if layouts.has_axis(rank, "token"):
        sizes["token"] = size = chunk_tokens
    elif chunk_tokens % size:
        raise IncompatibleError(
            f"store_chunk_tokens is {chunk_tokens}, which is not a multiple of the block_size "
            f"{size} of a cache with no token axis"
        )
    if shard is not None:
        if layouts.has_axis(rank, "head"):
            sizes["head"] = shard.heads
        elif len(layouts.held_heads(rank, shard.heads)) < shard.heads:
            raise IncompatibleError("a store cannot join the heads of caches with no head axis")
        layers = tuple(range(shard.layers)) if layouts.is_stage(rank) else layers
        shard = Shard(shard.layers, shard.heads, layer_ids=layers)
    return Layout(tuple(_dense(part, sizes) for part in rank.parts), layers, 1, size, shard)


def _dense(part: Part, sizes: dict[str, int]) -> Part:
    """Axes keep the saver's order, for long runs. Ranks of one head each get it outermost."""
    order = sorted(part.axes, key=lambda axis: (axis == "block", part.stride(axis)), reverse=True)
    if part.size("head") == 1:
        order.insert(1, order.pop(order.index("head")))
    size = {axis: sizes.get(axis, n) for axis, n in zip(part.axes, part.shape, strict=True)}
    inner = {
        axis: math.prod(map(size.__getitem__, order[at + 1 :])) for at, axis in enumerate(order)
    }
    strides = tuple(inner[axis] * part.itemsize for axis in part.axes)
    return replace(part, shape=tuple(size.values()), strides=strides)


class Geometry:
    def __init__(self, block: Layout, chunk_tokens: int, granule: int) -> None:
        """`block` is from `whole_block`. Blocks start at multiples of `granule` bytes."""
        layouts.require_sound(block)
        self.block, self.blocks = block, chunk_tokens // (block.block_size or 1)
        sizes = [layouts.reach(part) + -layouts.reach(part) % _ALIGN for part in block.parts]
        self._starts = [0, *itertools.accumulate(sizes)]
        self.block_bytes = self._starts[-1] * len(block.layer_ids)
        self.stride = self.block_bytes + -self.block_bytes % granule
        self.slot_bytes = self.stride * self.blocks

    def require_same(self, other: Layout) -> None:
        """`other` is from `whole_block` too. Only the order of its axes may differ."""
        ours, theirs = (
            Extent(each, None, None, (0, each.block_size or 1), each.layer_ids)
            for each in (self.block, other)
        )
        plans.gather((theirs,), ours), plans.gather((ours,), theirs)

    def placed(self, nbytes: int, rank: Shard | None) -> tuple[Layout, Ints]:
        """The layout and offsets of a rank's share of as many chunks as fit in `nbytes`."""
        block, count = self.block, nbytes // self.slot_bytes * self.blocks
        shard = rank or block.shard
        layers = tuple(shard.layer_ids or range(shard.layers)) if shard else block.layer_ids
        heads = layouts.held_heads(replace(block, shard=shard), layouts.model_heads(block) or 1)
        sliced, parts = layouts.has_axis(block, "head"), []
        for part in block.parts:
            sizes = {"block": count} | ({"head": len(heads)} if sliced else {})
            shape = tuple(map(sizes.get, part.axes, part.shape))
            strides = tuple(map({"block": self.stride}.get, part.axes, part.strides))
            parts.append(replace(part, shape=shape, strides=strides))
        rows = np.array([block.layer_ids.index(layer) for layer in layers])
        first = [heads.start * part.stride("head") if sliced else 0 for part in block.parts]
        offsets = rows[:, None] * self._starts[-1] + self._starts[:-1] + first
        return Layout(tuple(parts), layers, count, block.block_size, shard), offsets

    def share(self, rank: Layout) -> tuple[int, int]:
        """A bit for each layer of each head: those that `rank` holds, and all of them."""
        layers, total = self.block.layer_ids, layouts.model_heads(self.block) or 1
        held = set(rank.layer_ids)
        of_a_head = sum(1 << at for at, layer in enumerate(layers) if layer in held)
        bits = sum(of_a_head << head * len(layers) for head in layouts.held_heads(rank, total))
        return bits, (1 << total * len(layers)) - 1
