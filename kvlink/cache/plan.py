"""The planner: which source gives which layers, heads and tokens to which destination.

It compares meanings, never byte counts, and refuses what it cannot map. It sees no block ids,
so plans can be remembered.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kvlink.cache import layout as layouts
from kvlink.errors import IncompatibleError, InvalidRequestError
from kvlink.types import TokenRange
from kvlink.wire.peer import Extent, Layout, Part, Slice

LayerPairs = list[tuple[int, int]]  # source id, destination id


class Move(NamedTuple):
    """Some layers, heads and tokens that go from one cache to another."""

    peer: int  # which of the sources of a gather
    src: Slice
    dst: Slice
    layer_bytes: int
    grain: int  # the tokens can be split at multiples of this
    region: int = 0  # which of its transfer's, once that has taken it from the plan
    bulk: bool = False  # it is one stripe of a large move

    @property
    def nbytes(self) -> int:
        return self.layer_bytes * len(self.src.layers)

    def of_layers(self, positions: Sequence[int]) -> "Move":
        src, dst = (
            replace(slice, layers=tuple(slice.layers[at] for at in positions))
            for slice in (self.src, self.dst)
        )
        return self._replace(src=src, dst=dst)

    def split(self, count: int) -> list["Move"]:
        """About `count` moves of like size: by layers, and by tokens where layers are few."""
        layers = len(self.src.layers)
        if count <= 1:
            return [self]
        if layers > 1 and (layers % count == 0 or layers >= 4 * count):
            return [self.of_layers(range(a, b)) for a, b in _shares(layers, count)]
        grains = -(-self.src.tokens // self.grain)
        if grains < count and grains < layers:
            return [self.of_layers(range(a, b)) for a, b in _shares(layers, count)]
        moves = []
        for a, b in _shares(grains, count):
            skip = a * self.grain
            tokens = min(b * self.grain, self.src.tokens) - skip
            src, dst = (
                replace(s, start=s.start + skip, other_start=s.other_start + skip, tokens=tokens)
                for s in (self.src, self.dst)
            )
            layer_bytes = self.layer_bytes // grains * (b - a)
            moves.append(self._replace(src=src, dst=dst, layer_bytes=layer_bytes))
        return moves

    def split_under(self, max_bytes: int) -> list["Move"]:
        """Moves of at most `max_bytes`, or else of one grain of one layer, in the layers' order."""
        layers, grains = len(self.src.layers), -(-self.src.tokens // self.grain)
        shares = _shares(layers, -(-layers // max(1, max_bytes // self.layer_bytes)))
        count = -(-grains // max(1, max_bytes // (self.layer_bytes // grains)))
        return [move for a, b in shares for move in self.of_layers(range(a, b)).split(count)]


def _shares(total: int, count: int) -> list[TokenRange]:
    count = min(count, total)
    return [(total * i // count, total * (i + 1) // count) for i in range(count)]


class Plan(NamedTuple):
    moves: tuple[Move, ...]
    src_tokens: TokenRange
    dst_tokens: TokenRange
    dst_layers: tuple[int, ...]


_NOTHING = Plan((), (0, 0), (0, 0), ())


def _declines(source: Extent, into: Extent) -> bool:
    """A region of no layers stands in for a cache that its rank lacks, so any layout will do."""
    return into.layers == () and not source.layers


@functools.lru_cache(maxsize=512)
def gather(sources: tuple[Extent, ...], into: Extent) -> Plan:
    """Cover `into` exactly. Heads that several sources hold move once."""
    if _declines(sources[0], into):
        return _NOTHING
    pairs = _layer_pairs(sources[0], into, partly=False)
    present = {i: source for i, source in enumerate(sources) if source.held_layers}
    if not present:
        if pairs:
            raise _lacks(pairs[0][0], ())
        return _NOTHING
    for source in present.values():
        _require_alike(source.layout, into.layout)
    ranges = {_token_ranges(source, into) for source in present.values()}
    if len(ranges) > 1:
        raise IncompatibleError(
            f"the sources hold different tokens: {sorted(a for a, _ in ranges)}"
        )
    src_tokens, dst_tokens = ranges.pop()
    total = _model_heads([extent.layout for extent in (into, *present.values())])
    wanted = layouts.held_heads(into.layout, total)
    heads = {i: layouts.held_heads(source.layout, total) for i, source in present.items()}
    held = [set(source.held_layers) for source in sources]
    rank = into.layout.shard.tp_rank if into.layout.shard else 0
    shares: dict[tuple[int, range], LayerPairs] = {}
    for pair in pairs if dst_tokens[0] < dst_tokens[1] else ():
        holders = [i for i in range(len(sources)) if pair[0] in held[i]]
        if not holders:
            raise _lacks(pair[0], set().union(*held))
        head = wanted.start
        while head < wanted.stop:
            able = [i for i in holders if head in heads[i]]
            if not able:
                there = {h for i in holders for h in heads[i]}
                raise IncompatibleError(
                    f"heads {_brief(set(wanted) - there)} of layer {pair[0]} are missing: the "
                    f"destination holds heads {_brief(wanted)} and the given peers {_brief(there)}"
                )
            chosen = able[rank % len(able)]  # readers spread over the replicas
            taken = range(head, min(wanted.stop, heads[chosen].stop))
            shares.setdefault((chosen, taken), []).append(pair)
            head = taken.stop
    moves = tuple(
        _move(i, sources[i].layout, into.layout, layers, taken, total, src_tokens, dst_tokens)
        for (i, taken), layers in shares.items()
    )
    return Plan(moves, src_tokens, dst_tokens, tuple(layer for _, layer in pairs))


@functools.lru_cache(maxsize=512)
def share(source: Extent, to: Extent, keyed: bool) -> Plan:
    """One source rank's part of `to`. Of ranks that repeat a head, one sends it to a key."""
    if _declines(source, to) or (keyed and () in (source.layers, to.layers)):
        return _NOTHING
    _require_alike(source.layout, to.layout)
    src_tokens, dst_tokens = _token_ranges(source, to)
    total = _model_heads([source.layout, to.layout])
    pairs = _layer_pairs(source, to, partly=keyed or layouts.is_stage(source.layout))
    shard = source.layout.shard
    elsewhere = range(shard.layers if shard and shard.pp_size > 1 else 0)
    for layer, _ in pairs:
        if layer not in source.held_layers and layer not in elsewhere:
            raise _lacks(layer, source.held_layers)
    pairs = [pair for pair in pairs if pair[0] in source.held_layers]
    # By id no expect would notice that the chosen replica never pushed.
    taken = (_shared_heads if keyed else _common_heads)(source.layout, to.layout, total)
    moves = []
    if pairs and taken and dst_tokens[0] < dst_tokens[1]:
        moves = [_move(0, source.layout, to.layout, pairs, taken, total, src_tokens, dst_tokens)]
    return Plan(tuple(moves), src_tokens, dst_tokens, tuple(layer for _, layer in pairs))


def _shared_heads(source: Layout, to: Layout, total: int) -> range:
    shard, taken = source.shard, _common_heads(source, to, total)
    if shard is None or shard.tp_size <= total:
        return taken
    replicas, rank = shard.tp_size // total, to.shard.tp_rank if to.shard else 0
    return taken if shard.tp_rank % replicas == rank % replicas else range(0)


def is_empty(source: Extent) -> bool:
    start, stop = source.tokens or source.held_tokens
    named = source.held_layers if source.layers is None else source.layers
    return start == stop or set(named).isdisjoint(source.held_layers)


def never_shares(source: Layout, to: Layout, *, remapped: bool) -> bool:
    """Whether the two ranks' places in the model leave nothing to send, whatever the request."""
    staged = layouts.is_stage(source) or layouts.is_stage(to)
    if staged and not remapped and set(source.layer_ids).isdisjoint(to.layer_ids):
        return True
    return not _shared_heads(source, to, _model_heads([source, to]))


def require_a_taker(source: Extent, destinations: Sequence[Extent]) -> None:
    """Refuse to push opaque pages to ranks that all hold other heads: the ranks are crossed."""
    destinations = [to for to in destinations if to.layers != ()]
    if not destinations or layouts.has_axis(source.layout, "head"):
        return
    total = _model_heads([extent.layout for extent in (source, *destinations)])
    if not any(_common_heads(source.layout, to.layout, total) for to in destinations):
        there = {h for to in destinations for h in layouts.held_heads(to.layout, total)}
        raise _opaque(layouts.held_heads(source.layout, total), there)


def _common_heads(a: Layout, b: Layout, total: int) -> range:
    ours, theirs = layouts.held_heads(a, total), layouts.held_heads(b, total)
    return range(max(ours.start, theirs.start), min(ours.stop, theirs.stop))


def _opaque(source: Iterable[int], destination: Iterable[int]) -> IncompatibleError:
    return IncompatibleError(
        f"heads differ: the source holds heads {_brief(source)} and the destination "
        f"{_brief(destination)}, and a cache with no head axis moves whole"
    )


def _lacks(layer: int, held: Iterable[int]) -> IncompatibleError:
    return IncompatibleError(
        f"layers differ: the destination needs layer {layer}, "
        f"but the source holds layers {_brief(held)}"
    )


def _brief(ids: Iterable[int]) -> str:
    ordered = sorted(ids)
    if len(ordered) > 4 and ordered[-1] - ordered[0] == len(ordered) - 1:
        return f"[{ordered[0]} to {ordered[-1]}]"
    return f"{ordered!s:.200}"


def _differ(field: str, source: object, destination: object) -> IncompatibleError:
    return IncompatibleError(
        f"{field} differs: {source} at the source, {destination} at the destination"
    )


def _model_heads(every: Sequence[Layout]) -> int:
    known = {total for layout in every if (total := layouts.model_heads(layout)) is not None}
    if len(known) > 1:
        counts = " and ".join(map(str, sorted(known)))
        raise IncompatibleError(f"heads differ: the two sides' models have {counts} KV heads")
    return known.pop() if known else 1


def _inner_shape(part: Part) -> tuple[int, ...]:
    return tuple(n for axis, n in zip(part.axes, part.shape, strict=True) if axis.isdigit())


def _require_alike(src: Layout, dst: Layout) -> None:
    layouts.require_sound(src)
    layouts.require_sound(dst)
    ours, theirs = layouts.planes(src, fused=False), layouts.planes(dst, fused=False)
    if len(ours) != len(theirs):
        raise _differ("the number of tensors a layer (kv)", len(ours), len(theirs))
    for (_, _, a), (_, _, b) in zip(ours, theirs, strict=True):
        if (a.dtype, a.itemsize) != (b.dtype, b.itemsize):
            raise _differ("dtype", a.dtype, b.dtype)
        if any((axis in a.axes) != (axis in b.axes) for axis in ("token", "head")):
            raise _differ("axes", repr(layouts.axes_text(a)), repr(layouts.axes_text(b)))
        if _inner_shape(a) != _inner_shape(b):
            field = "head size (dim)" if "head" in a.axes else "the shape of the opaque axes"
            raise _differ(field, _inner_shape(a), _inner_shape(b))
    if src.block_size != dst.block_size and not layouts.has_axis(src, "token"):
        raise _differ("block_size, with no token axis,", src.block_size, dst.block_size)


def _token_ranges(source: Extent, into: Extent) -> tuple[TokenRange, TokenRange]:
    src = source.tokens or into.tokens or source.held_tokens
    dst = into.tokens or src
    unit = "blocks" if into.layout.block_size is None else "tokens"
    if not (0 <= src[0] <= src[1] < 1 << 62 and 0 <= dst[0] <= dst[1] < 1 << 62):
        raise InvalidRequestError(f"{unit} {src} and {dst} must both run upward from 0 or more")
    if src[1] - src[0] != dst[1] - dst[0]:
        raise InvalidRequestError(
            f"sizes differ: {src[1] - src[0]} {unit} at the source, "
            f"{dst[1] - dst[0]} at the destination"
        )
    if into.tokens is None:
        size, room = into.layout.block_size or 1, into.held_tokens[1]
        if not room - size < dst[1] <= room and (dst[0], into.held_tokens) != (dst[1], (0, 0)):
            raise InvalidRequestError(
                f"sizes differ: the source's {unit} {dst[0]}..{dst[1]} do not end in the last "
                f"of the destination's {room // size} blocks"
                + (f" of {size}; give the destination's tokens" if unit == "tokens" else "")
            )
    for end, (start, stop), extent in (("source", src, source), ("destination", dst, into)):
        first, last = extent.held_tokens
        if start < stop and not first <= start < stop <= last:
            raise InvalidRequestError(
                f"{unit} {start}..{stop} are outside the {end}, which holds {first}..{last}"
            )
    return src, dst


def _layer_pairs(source: Extent, into: Extent, *, partly: bool) -> LayerPairs:
    """The destination's layers, each with the layer it takes. `partly`: others bring the rest."""
    ours, theirs = source.layers, into.layers
    staged = layouts.is_stage(source.layout) or layouts.is_stage(into.layout)
    if theirs is None:
        theirs = into.held_layers
        # Between stages, mapping in order would give every stage the same layers.
        if ours is not None and (staged or (partly and set(ours) < set(theirs))):
            if not partly and not set(theirs) <= set(ours):
                raise InvalidRequestError(
                    f"layers differ: {_brief(ours)} at the source, {_brief(theirs)} at the "
                    "destination; to map one to the other, name them on both sides"
                )
            return [(layer, layer) for layer in theirs if layer in ours]
    if ours is None:
        ours = theirs
    if len(ours) != len(theirs):
        raise InvalidRequestError(
            f"layers differ: {len(ours)} at the source, {len(theirs)} at the destination"
        )
    held = set(into.held_layers)
    for layer in theirs:
        if layer not in held and layer in into.layout.layer_ids:
            raise InvalidRequestError(f"layer {layer} is outside the key's {_brief(held)}")
    return [pair for pair in zip(ours, theirs, strict=True) if pair[1] in held]


def _fuses(src: Layout, dst: Layout) -> bool:
    """Whether K and V lie inside each block on both sides, so that one run can hold both."""
    return len(src.parts) == len(dst.parts) and all(
        "kv" in a.axes
        and a.size("kv") == b.size("kv")
        and a.stride("kv") < a.stride("block")
        and b.stride("kv") < b.stride("block")
        for a, b in zip(src.parts, dst.parts, strict=True)
    )


def _move(
    peer: int,
    src: Layout,
    dst: Layout,
    layers: LayerPairs,
    heads: range,
    total_heads: int,
    src_tokens: TokenRange,
    dst_tokens: TokenRange,
) -> Move:
    src_heads, dst_heads = (layouts.held_heads(each, total_heads) for each in (src, dst))
    sliced = layouts.has_axis(src, "head")
    if not sliced and src_heads != dst_heads:
        raise _opaque(src_heads, dst_heads)
    fused = _fuses(src, dst)
    parts = [plane.part for plane in layouts.planes(src, fused=fused)]
    # Bytes go in the source's order, which gives the sender the longest runs.
    orders = tuple(
        tuple(sorted((a for a in p.axes if a != "block"), key=p.stride, reverse=True))
        for p in parts
    )
    count, tokens = len(heads) if sliced else 1, src_tokens[1] - src_tokens[0]

    def slice_at(end: int, first_head: int, start: int, other: Layout, other_start: int) -> Slice:
        ids = tuple(pair[end] for pair in layers)
        size = other.block_size or 1
        head = heads.start - first_head
        return Slice(ids, head, count, start, tokens, other_start, size, fused, orders)

    size = src.block_size or 1
    grain = 1 if layouts.has_axis(src, "token") else size
    block_bytes = sum(p.itemsize * math.prod(p.shape) for p in parts) // src.blocks
    grain_bytes = block_bytes * grain // size * count // layouts.width(src)
    return Move(
        peer,
        slice_at(0, src_heads.start, src_tokens[0], dst, dst_tokens[0]),
        slice_at(1, dst_heads.start, dst_tokens[0], src, src_tokens[0]),
        grain_bytes * -(-tokens // grain),
        grain,
    )
