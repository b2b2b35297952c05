"""The cache manager: ids, tags, and when a cache's memory may go."""

import functools
import itertools
import secrets
from collections import deque
from collections.abc import Callable
from typing import Any

from kvlink.cache import layout as layouts
from kvlink.cache.holds import Held
from kvlink.cache.memory import Allocation, Memory
from kvlink.errors import BusyError, IncompatibleError, NotFoundError
from kvlink.runtime.base import Runtime, Signal
from kvlink.settings import Settings
from kvlink.wire.peer import Layout

_MAX_CACHES = 1 << 16
_MAX_REMOVING = 8  # each has a thread
_SETTLED = Signal()
_SETTLED.fire()


class Cache(Held):
    def __init__(self, id: int, layout: Layout, memory: Memory, tag: str, *, owner: bool) -> None:
        super().__init__()
        self.id, self.layout, self.memory, self.tag = id, layout, memory, tag
        self.device = memory.device
        self.owner = owner  # the memory was allocated for it: neither a view nor the engine's
        self.freed = self.asleep = False
        self.settled = _SETTLED  # the end of its last sleep or wake
        self.epoch = 0  # counts the sleeps and new tags, after which old content is worthless
        self.gone = Signal()
        starts: dict[int, list[int]] = {}
        for layer, bases in zip(layout.layer_ids, memory.bases.tolist(), strict=True):
            for base in bases:
                starts.setdefault(base, []).append(layer)
        self.twins = [layers for layers in starts.values() if len(layers) > 1]

    def require_tag(self, tag: str) -> None:
        if tag != self.tag:
            raise IncompatibleError(
                f"tag differs: cache {self.id} has {self.tag!r:.200}, the other side {tag!r:.200}"
            )

    def status(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "tag": self.tag,
            "device": self.device,
            "bytes": layouts.nbytes(self.layout),
            "holds": len(self.holds),
            "freed": self.freed,
            "asleep": self.asleep,
            **layouts.summary(self.layout),
        }


class CacheManager:
    def __init__(
        self, settings: Settings, runtime: Runtime, forget: Callable[[Memory], None]
    ) -> None:
        """`forget` has the paths let go of a freed cache's memory. It may block."""
        self._runtime, self._forget = runtime, forget
        self.max_blocks = settings.max_region_blocks
        # Ids start at random, far from any earlier life's, and stay exact in JSON.
        self.new_id = itertools.count(secrets.randbits(52)).__next__
        self.caches: dict[int, Cache] = {}  # freed ones too, until they are gone
        self._unheld, self._removing = deque[Cache](), set[Cache]()

    def add(self, cache: Cache) -> Cache:
        if len(self.caches) >= _MAX_CACHES:
            raise BusyError(f"the daemon already has {_MAX_CACHES} caches: free some")
        self.caches[cache.id] = cache
        return cache

    def get(self, id: int) -> Cache:
        cache = self.find(id)
        if cache.asleep:
            raise BusyError(f"cache {id} is asleep: wake it first")
        return cache

    def find(self, id: int) -> Cache:
        """Awake or asleep."""
        cache = self.caches.get(id)
        if cache is None or cache.freed:
            raise NotFoundError(f"no cache {id}: it was freed, or belongs to another daemon")
        return cache

    def sharing(self, cache: Cache) -> list[Cache]:
        """The caches in its allocation, itself included, but for those that are going."""
        if (allocation := cache.memory.allocation) is None:
            return [cache]
        return [
            each
            for each in self.caches.values()
            if each.memory.allocation is allocation and (not each.freed or each.holds)
        ]

    def last_going(self, allocation: Allocation | None) -> Cache | None:
        """Of the freed caches in `allocation` that the paths have yet to forget."""
        going = itertools.chain(reversed(self._unheld), self._removing) if allocation else ()
        return next((each for each in going if each.memory.allocation is allocation), None)

    def free(self, cache: Cache) -> None:
        """Refuse its id from now on. It goes when its last key and transfer have ended."""
        if not cache.freed:
            cache.freed = True
            if not cache.settled.fired:
                cache.settled.then(cache.hold(lambda _: None).drop)
            cache.when_unheld(lambda: self._queue(cache))

    def _queue(self, cache: Cache) -> None:
        self._unheld.append(cache)
        self._remove_next()

    def _remove_next(self) -> None:
        if self._unheld and len(self._removing) < _MAX_REMOVING:
            self._removing.add(cache := self._unheld.popleft())
            self._runtime.spawn(functools.partial(self._remove, cache))

    def _remove(self, cache: Cache) -> None:
        memory = cache.memory  # the last reference goes off the lock, as unmapping takes time
        try:
            self._forget(memory)
        finally:
            with self._runtime.lock:
                del self.caches[cache.id], cache.memory
                self._removing.remove(cache)
                self._remove_next()
                cache.gone.fire()
