"""Regions resolved against a cache: which blocks, tokens and layers they may touch."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from kvlink.cache.layout import has_axis, is_stage
from kvlink.cache.manager import Cache, CacheManager
from kvlink.cache.runs import Runs
from kvlink.errors import InvalidRequestError
from kvlink.types import Ints, Region, TokenRange
from kvlink.wire.peer import Extent, Layout, Slice

_FEW = 32  # up to here, Python checks a block table sooner than numpy


class LocalRegion(NamedTuple):
    """A region of one of this daemon's caches."""

    cache: Cache
    extent: Extent
    table: Ints

    def runs(self, slice: Slice) -> Runs:
        """The table's entries must have been checked."""
        self.cache.memory.require_unmoved()
        return Runs.of(self.cache.layout, self.cache.memory, self.table, slice)

    def admit(self, slice: Slice, *, written: bool) -> Runs:
        """The runs of a peer's slice, if it lies inside this region."""
        extent = self.extent
        (first, last), stop = extent.held_tokens, slice.start + slice.tokens
        if not first <= slice.start < stop <= last:
            raise InvalidRequestError(f"tokens {slice.start}..{stop} are outside {first}..{last}")
        if extent.held_layers != slice.layers and not set(extent.held_layers) >= set(slice.layers):
            raise InvalidRequestError(f"layers {slice.layers!s:.200} are outside the region")
        self.check((slice.start, stop), written=written)
        return self.runs(slice)

    def check(self, tokens: TokenRange, *, written: bool) -> None:
        cache, extent = self.cache, self.extent
        check_blocks(cache.id, cache.layout, self.table, tokens, written=written)
        for twins in cache.twins if written else ():
            named = set(extent.held_layers if extent.layers is None else extent.layers)
            if len(both := [layer for layer in twins if layer in named]) > 1:
                raise InvalidRequestError(
                    f"layers {both} of cache {cache.id} are the same tensor, "
                    "so a destination can name only one of them"
                )


def check_blocks(
    cache_id: int, layout: Layout, table: Ints, tokens: TokenRange, *, written: bool
) -> None:
    """Refuse tokens that the table does not reach, and table entries that are not blocks."""
    start, stop = tokens
    if start == stop:
        return
    size = layout.block_size or 1
    if stop > len(table) * size:
        raise InvalidRequestError(
            f"tokens {start}..{stop} run past a table of {len(table)} blocks "
            f"of {size} in cache {cache_id}"
        )
    if start % size and not has_axis(layout, "token"):
        raise InvalidRequestError(
            f"cache {cache_id} has no token axis, so a range must start on a block: "
            f"{start} is not a multiple of {size}"
        )
    used = table[start // size : -(-stop // size)]
    ordered = sorted(used.tolist()) if len(used) <= _FEW else np.sort(used)
    for block in (ordered[0], ordered[-1]):
        if not 0 <= block < layout.blocks:
            raise InvalidRequestError(
                f"block {block} is outside cache {cache_id}, which has {layout.blocks} blocks"
            )
    if written and len(used) > 1:
        twice = np.flatnonzero(np.diff(ordered) == 0)
        if len(twice):
            raise InvalidRequestError(f"block {ordered[twice[0]]} is in a destination twice")


def block_table(blocks: bytes, max_blocks: int) -> Ints:
    if len(blocks) % 8:
        raise InvalidRequestError(f"a block table of {len(blocks)} bytes is not int64")
    if len(blocks) // 8 > max_blocks:
        raise InvalidRequestError(
            f"a region has {len(blocks) // 8} blocks, over max_region_blocks ({max_blocks})"
        )
    return np.frombuffer(blocks, "<i8")


def extent_of(layout: Layout, region: Region) -> Extent:
    """Of a region that names its cache by id."""
    if region._table is None:
        raise InvalidRequestError(f"a region of cache {region._target} needs its blocks")
    _check_asked(layout, region)
    whole = 0, len(region._table) // 8 * (layout.block_size or 1)
    return Extent(layout, region._tokens, region._layers, whole, layout.layer_ids)


def by_id(caches: CacheManager, region: Region) -> LocalRegion:
    if not isinstance(region._target, int):
        raise InvalidRequestError(
            f"{region._target!r:.200} is a key, but a region of a local cache is needed here: "
            "use cache.region()"
        )
    cache, table = caches.get(region._target), block_table(region._table or b"", caches.max_blocks)
    return LocalRegion(cache, extent_of(cache.layout, region), table)


def narrowed(region: LocalRegion) -> LocalRegion:
    """A region that holds only what it asked for, as a key's does."""
    extent, layers = region.extent, region.extent.held_layers
    if extent.layers is not None:
        layers = tuple(filter(set(layers).__contains__, extent.layers))
    tokens = extent.tokens or extent.held_tokens
    return region._replace(extent=replace(extent, held_tokens=tokens, held_layers=layers))


def within(held: LocalRegion, region: Region, max_blocks: int, *, written: bool) -> LocalRegion:
    """Of a region that names a key, which holds `held`.

    Tokens that a push leaves unset are its expect's; those that a pull leaves unset stay open.
    Unset layers stay unset, since naming them on both sides would map them in order.
    """
    extent, table, held_tokens = held.extent, held.table, held.extent.held_tokens
    _check_asked(extent.layout, region)
    tokens, layers = region._tokens, region._layers
    if written:
        if region._table is not None:
            raise InvalidRequestError(
                f"a push to key {region._target!r} lands in the blocks of its expect: give none"
            )
        tokens = tokens or extent.tokens
        layers = () if layers is None and extent.layers == () else layers
    elif region._table is not None:
        table = block_table(region._table, max_blocks)
        held_tokens = _tokens_of(table, held, region)
    extent = Extent(extent.layout, tokens, layers, held_tokens, extent.held_layers)
    return LocalRegion(held.cache, extent, table)


def _tokens_of(table: Ints, held: LocalRegion, region: Region) -> TokenRange:
    """The published tokens in a reader's own table of a key's blocks."""
    size = held.extent.layout.block_size or 1
    start, stop = held.extent.held_tokens
    published = held.table[start // size : -(-stop // size)]
    first, last = (0, len(table))
    if region._tokens is not None:
        first, last = region._tokens[0] // size, min(last, -(-region._tokens[1] // size))
    used = table[first:last]
    outside = used[~np.isin(used, published)]
    if len(outside):
        raise InvalidRequestError(f"block {outside[0]} is outside key {region._target!r}")
    if not len(used):
        return 0, 0
    # A block that was published in part can only stand at that same end of the table.
    skipped, unused = start % size, -stop % size
    if (skipped and published[0] in used[1:]) or (unused and published[-1] in used[:-1]):
        raise InvalidRequestError(f"key {region._target!r} holds only part of an inner block")
    return (
        first * size + (skipped if used[0] == published[0] else 0),
        last * size - (unused if used[-1] == published[-1] else 0),
    )


def _check_asked(layout: Layout, region: Region) -> None:
    if region._tokens is not None:
        start, stop = region._tokens
        if not 0 <= start <= stop:
            raise InvalidRequestError(f"tokens {start}..{stop} do not run upward from 0 or more")
        if layout.block_size is None and start != stop:
            raise InvalidRequestError(
                f"tokens were given for {region._target!r}, whose cache has neither a token axis "
                "nor a block_size"
            )
    if region._layers is not None:
        if len(set(region._layers)) != len(region._layers):
            raise InvalidRequestError(f"a region of {region._target!r} names a layer twice")
        # A pipeline stage takes its share of the layers named.
        known = range(layout.shard.layers) if layout.shard and is_stage(layout) else None
        for layer in region._layers:
            if layer not in (layout.layer_ids if known is None else known):
                raise InvalidRequestError(
                    f"layer {layer} is not in {region._target!r}, "
                    f"whose cache has layers {list(layout.layer_ids)!s:.200}"
                )
