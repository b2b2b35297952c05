"""The cache manager: ids, tags, and when a cache's memory may go."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kvlink.cache import layout as layouts
from kvlink.cache.holds import Held
from kvlink.cache.memory import Memory
from kvlink.cache.walk import Walk, walk
from kvlink.cache.window import Window, by_id
from kvlink.errors import BusyError, IncompatibleError, InvalidRequestError, NotFoundError
from kvlink.protocol import Cut, Layout
from kvlink.settings import Settings
from kvlink.values import Place, Span

_MAX_CACHES = 1 << 16


class Cache(Held):
    def __init__(self, id: int, layout: Layout, memory: Memory, tag: str) -> None:
        super().__init__()
        self.id, self.layout, self.memory, self.tag = id, layout, memory, tag
        self.on_gone: list[Callable[[], None]] | None = None  # a list once it has been freed
        self.unpin: Callable[[], None] | None = None  # run before the memory goes; takes a hold
        self.asleep = False
        self.epoch = 0  # counts the sleeps and new tags, after which old content is worthless
        self.turning = False  # its memory is on its way out, or back
        starts: dict[int, list[int]] = {}
        for layer, bases in zip(layout.layer_ids, memory.bases.tolist(), strict=True):
            for base in bases:
                starts.setdefault(base, []).append(layer)
        self.twins = [layers for layers in starts.values() if len(layers) > 1]

    def settle(self) -> None:
        if self.on_gone and not self.holds and self.unpin:
            unpin, self.unpin = self.unpin, None
            unpin()
        elif self.on_gone and not self.holds:
            waiting, self.on_gone = self.on_gone, []
            self.memory = Memory(np.empty((0, 0), np.int64), [], self.memory.device)
            for tell in waiting:
                tell()

    def require_tag(self, tag: str) -> None:
        if tag != self.tag:
            raise IncompatibleError(
                f"tag differs: cache {self.id} has {self.tag!r:.200}, the other side {tag!r:.200}"
            )


class Side(NamedTuple):
    """One end of a transfer: a window onto one of our caches."""

    cache: Cache
    window: Window

    def walk(self, cut: Cut) -> Walk:
        self.cache.memory.require_unmoved()
        return walk(self.cache.layout, self.cache.memory.bases, self.window.table, cut)

    def admit(self, cut: Cut, *, written: bool) -> Walk:
        """The walk of a peer's cut, if it lies inside this window."""
        extent = self.window.extent
        (first, last), stop = extent.held_tokens, cut.start + cut.tokens
        if not first <= cut.start < stop <= last:
            raise InvalidRequestError(f"tokens {cut.start}..{stop} are outside {first}..{last}")
        if extent.held_layers != cut.layers and not set(extent.held_layers) >= set(cut.layers):
            raise InvalidRequestError(f"layers {cut.layers!s:.200} are outside the region")
        self.check((cut.start, stop), written=written)
        return self.walk(cut)

    def check(self, tokens: Span, *, written: bool) -> None:
        self.window.check(tokens, written=written)
        if written and self.cache.twins:
            extent = self.window.extent
            named = set(extent.held_layers if extent.layers is None else extent.layers)
            for twins in self.cache.twins:
                if len(both := [layer for layer in twins if layer in named]) > 1:
                    raise InvalidRequestError(
                        f"layers {both} of cache {self.cache.id} are the same tensor, "
                        "so a destination can name only one of them"
                    )


class CacheManager:
    def __init__(self, settings: Settings, first_id: int) -> None:
        """`first_id` is random, so that no id of an earlier life of the daemon comes again."""
        self._settings = settings
        self._ids = itertools.count(first_id)
        self.caches: dict[int, Cache] = {}  # freed ones too, until their last hold drops

    def new_id(self) -> int:
        return next(self._ids)

    def add(self, id: int, layout: Layout, memory: Memory, tag: str) -> Cache:
        if len(self.caches) >= _MAX_CACHES:
            raise BusyError(f"the daemon already has {_MAX_CACHES} caches: free some")
        self.caches[id] = cache = Cache(id, layout, memory, tag)
        return cache

    def get(self, id: int) -> Cache:
        cache = self.find(id)
        if cache.asleep:
            raise BusyError(f"cache {id} is asleep: wake it first")
        return cache

    def find(self, id: int) -> Cache:
        """Awake or asleep."""
        cache = self.caches.get(id)
        if cache is None or cache.on_gone is not None:
            raise NotFoundError(f"no cache {id}: it was freed, or belongs to another daemon")
        return cache

    def free(self, id: int, on_gone: Callable[[], None]) -> None:
        """Refuse the id from now on. The memory goes when its last key and transfer have ended."""
        cache = self.caches.get(id)
        if cache is None:
            on_gone()
            return
        if cache.on_gone is None:
            cache.on_gone = [lambda: self.caches.__delitem__(id)]
        cache.on_gone.append(on_gone)
        cache.settle()

    def side(self, place: Place) -> Side:
        if not isinstance(place.target, int):
            raise InvalidRequestError(
                f"{place.target!r:.200} is a key, but a region of a local cache is needed here: "
                "use cache.region()"
            )
        cache = self.get(place.target)
        return Side(cache, by_id(cache.layout, place, self._settings.max_region_blocks))

    def status(self) -> list[dict[str, Any]]:
        return [
            {
                "id": cache.id,
                "tag": cache.tag,
                "device": cache.memory.device,
                "bytes": layouts.nbytes(cache.layout),
                "holds": len(cache.holds),
                "freed": cache.on_gone is not None,
                "asleep": cache.asleep,
                **layouts.summary(cache.layout),
            }
            for cache in self.caches.values()
        ]
