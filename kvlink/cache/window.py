"""Regions resolved against a cache: which blocks, tokens and layers they may touch."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvlink.cache.layout import has_axis, is_stage
from kvlink.errors import InvalidRequestError
from kvlink.protocol import Extent, Layout
from kvlink.values import Place, Span

Ints = NDArray[np.int64]

_FEW = 32  # up to here, Python checks a block table sooner than numpy


class Window(NamedTuple):
    extent: Extent
    table: Ints
    cache_id: int

    def check(self, tokens: Span, *, written: bool) -> None:
        """Refuse tokens that the table does not reach, and table entries that are not blocks."""
        layout, (start, stop) = self.extent.layout, tokens
        if start == stop:
            return
        size = layout.block_size or 1
        if stop > len(self.table) * size:
            raise InvalidRequestError(
                f"tokens {start}..{stop} run past a table of {len(self.table)} blocks "
                f"of {size} in cache {self.cache_id}"
            )
        if start % size and not has_axis(layout, "token"):
            raise InvalidRequestError(
                f"cache {self.cache_id} has no token axis, so a range must start on a block: "
                f"{start} is not a multiple of {size}"
            )
        used = self.table[start // size : -(-stop // size)]
        ordered = sorted(used.tolist()) if len(used) <= _FEW else np.sort(used)
        for block in (ordered[0], ordered[-1]):
            if not 0 <= block < layout.blocks:
                raise InvalidRequestError(
                    f"block {block} is outside cache {self.cache_id}, "
                    f"which has {layout.blocks} blocks"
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


def by_id(layout: Layout, place: Place, max_blocks: int) -> Window:
    """The window of a region that names its cache by id."""
    assert isinstance(place.target, int)
    if place.blocks is None:
        raise InvalidRequestError(f"a region of cache {place.target} needs its blocks")
    table = block_table(place.blocks, max_blocks)
    _check_asked(layout, place)
    whole = 0, len(table) * (layout.block_size or 1)
    return Window(
        Extent(layout, place.tokens, place.layers, whole, layout.layer_ids), table, place.target
    )


def narrowed(window: Window) -> Window:
    """A window that holds only what it asked for, as a key's does."""
    extent = window.extent
    layers = extent.held_layers
    if extent.layers is not None:
        layers = tuple(layer for layer in extent.layers if layer in set(extent.held_layers))
    tokens = extent.tokens or extent.held_tokens
    return window._replace(
        extent=Extent(extent.layout, extent.tokens, extent.layers, tokens, layers)
    )


def within(held: Window, place: Place, max_blocks: int, *, written: bool) -> Window:
    """The window of a region that names a key, which holds `held`.

    Tokens that a push leaves unset are its expect's; those that a pull leaves unset stay open.
    Unset layers stay unset, since naming them on both sides would map them in order.
    """
    extent, table, held_tokens = held.extent, held.table, held.extent.held_tokens
    _check_asked(extent.layout, place)
    tokens, layers = place.tokens, place.layers
    if written:
        if place.blocks is not None:
            raise InvalidRequestError(
                f"a push to key {place.target!r} lands in the blocks of its expect: give none"
            )
        tokens = tokens or extent.tokens
        layers = () if layers is None and extent.layers == () else layers
    elif place.blocks is not None:
        table = block_table(place.blocks, max_blocks)
        held_tokens = _tokens_of(table, held, place)
    return Window(
        Extent(extent.layout, tokens, layers, held_tokens, extent.held_layers), table, held.cache_id
    )


def _tokens_of(table: Ints, held: Window, place: Place) -> Span:
    """The published tokens in a reader's own table of a key's blocks."""
    size = held.extent.layout.block_size or 1
    start, stop = held.extent.held_tokens
    published = held.table[start // size : -(-stop // size)]
    first, last = (0, len(table))
    if place.tokens is not None:
        first, last = place.tokens[0] // size, min(last, -(-place.tokens[1] // size))
    used = table[first:last]
    outside = used[~np.isin(used, published)]
    if len(outside):
        raise InvalidRequestError(f"block {outside[0]} is outside key {place.target!r}")
    if not len(used):
        return 0, 0
    # A block that was published in part can only stand at that same end of the table.
    skipped, unused = start % size, -stop % size
    if (skipped and published[0] in used[1:]) or (unused and published[-1] in used[:-1]):
        raise InvalidRequestError(f"key {place.target!r} holds only part of an inner block")
    return (
        first * size + (skipped if used[0] == published[0] else 0),
        last * size - (unused if used[-1] == published[-1] else 0),
    )


def _check_asked(layout: Layout, place: Place) -> None:
    if place.tokens is not None:
        start, stop = place.tokens
        if not 0 <= start <= stop:
            raise InvalidRequestError(f"tokens {start}..{stop} do not run upward from 0 or more")
        if layout.block_size is None and start != stop:
            raise InvalidRequestError(
                f"tokens were given for {place.target!r}, whose cache has neither a token axis "
                "nor a block_size"
            )
    if place.layers is not None:
        if len(set(place.layers)) != len(place.layers):
            raise InvalidRequestError(f"a region of {place.target!r} names a layer twice")
        # A pipeline stage takes its share of the layers named.
        known = range(layout.shard.layers) if layout.shard and is_stage(layout) else None
        for layer in place.layers:
            if layer not in (layout.layer_ids if known is None else known):
                raise InvalidRequestError(
                    f"layer {layer} is not in {place.target!r}, "
                    f"whose cache has layers {list(layout.layer_ids)!s:.200}"
                )
