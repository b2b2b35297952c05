"""The store's answers to peers: an expect for what a save brings, and a lease for what matches."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kvlink.cache.key_table import Keys
from kvlink.cache.keys import Expect, Lease
from kvlink.cache.manager import Cache
from kvlink.cache.memory import Memory
from kvlink.cache.region import LocalRegion
from kvlink.errors import BusyError, CapacityError, IncompatibleError
from kvlink.runtime.base import Runtime
from kvlink.settings import Settings
from kvlink.store.chunks import Chunk, Tag, chunk_ids, store_key
from kvlink.store.claim import ChunkClaim
from kvlink.store.geometry import Geometry, whole_block
from kvlink.store.index import Index
from kvlink.types import TokenRange
from kvlink.wire import control
from kvlink.wire.peer import Extent, Layout, Matched, MatchPrefix, Reserve, Reserved

_LOOK_S = 0.005


class Store:
    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        index: Index,
        keys: Keys,
        emit: Callable[[str, dict[str, Any]], None],
    ) -> None:
        self.index, self._runtime, self._keys, self._emit = index, runtime, keys, emit
        self._size, self._patience_s = index.chunk_tokens, min(1.0, settings.peer_timeout_s / 4)

    def reserve(self, request: Reserve, admit: Callable[[], None]) -> Reserved:
        """Room for a rank's share of the chunks that lack it. Blocks."""
        index, name, rank = self.index, request.prefix.tag, request.layout
        start, stop = -(-request.tokens[0] // self._size), request.tokens[1] // self._size
        ids = chunk_ids(request.prefix, self._size)[:stop]
        geometry = self._geometry(name, whole_block(rank, self._size))
        view = index.memory.view(geometry, rank.shard)
        there = known.chunks if (known := index.tags.get(name)) else {}
        self._await_disk(sum(id not in there for id in ids[start:]) * geometry.slot_bytes)
        with self._runtime.lock:
            admit()
            if (tag := index.tag(name, geometry)).geometry.block != geometry.block:
                raise BusyError(f"tag {name!r:.200} has just got another layout: save again")
            return self._expect(request, view, ChunkClaim(index, tag, rank, ids, start))

    def _geometry(self, name: str, block: Layout) -> Geometry:
        if (tag := self.index.tags.get(name)) is None:
            geometry = self.index.geometry(block)
        else:
            try:
                (geometry := tag.geometry).require_same(block)
            except IncompatibleError as error:
                text = f"the store has tag {name!r:.200} in another shape: {error}"
                raise IncompatibleError(text) from None
        if geometry.slot_bytes > (most := self.index.memory.nbytes):
            raise CapacityError(
                f"a chunk has {geometry.slot_bytes} bytes, and store_bytes is {most}"
            )
        return geometry

    def _await_disk(self, nbytes: int) -> None:
        """Briefly, where making room would evict what has not been written yet."""
        disk, room = self.index.disk, max(0, self.index.memory.nbytes - nbytes)
        deadline = time.monotonic() + self._patience_s
        while disk and nbytes and disk.unwritten_bytes > room and time.monotonic() < deadline:
            time.sleep(_LOOK_S)

    def _expect(self, request: Reserve, view: tuple[Layout, Memory], claim: ChunkClaim) -> Reserved:
        if not claim.gaps:
            claim.end(landed=False)
            return Reserved(())

        def ended() -> None:
            claim.end(landed=key.outcome == "landed")
            if key.outcome == "landed":
                tokens = len(claim.places) * self._size
                self._emit("store.saved", {"tag": claim.tag.name, "tokens": tokens})

        call = control.Expect(request.key, (), request.timeout_s, False, request.traceparent)
        regions = self._regions(claim.tag, view, claim.chain, claim.gaps)
        self._add(key := Expect(regions, call, self._runtime.now()), ended)
        return Reserved(tuple((a * self._size, b * self._size) for a, b in claim.gaps))

    def match(self, request: MatchPrefix, admit: Callable[[], None]) -> Matched:
        """A lease on the longest run of chunks. Those on disk start to load. Blocks."""
        index, name = self.index, request.prefix.tag
        tag = index.tags.get(name)
        if tag is not None and tag.geometry.slot_bytes > index.memory.nbytes:
            tag = None
        ids = chunk_ids(request.prefix, self._size) if tag else []
        view = index.memory.view(tag.geometry) if tag else None
        with self._runtime.lock:
            admit()
            found, asked = Matched("", 0, self._size), request.prefix.length
            if tag is not None and view is not None and index.tags.get(name) is tag:
                found = self._lease(request, tag, view, ids)
            index.counts.update(matches=1, asked_tokens=asked, hit_tokens=found.tokens)
            self._emit("store.matched", {"tag": name, "asked": asked, "tokens": found.tokens})
            return found

    def _lease(
        self, request: MatchPrefix, tag: Tag, view: tuple[Layout, Memory], ids: list[bytes]
    ) -> Matched:
        index, window = self.index, -(-(request.window or 1 << 62) // self._size)
        start, stop = _longest([id in tag.chunks for id in ids], window)
        pinned = [tag.chunks[id] for id in ids[start:stop]]
        count = index.pin(pinned)
        if start and count < len(pinned):  # a part of a window is no use
            count = 0
        for chunk in pinned[count:]:
            index.unpin(chunk)
        if not (chunks := pinned[:count]):
            return Matched("", 0, self._size)

        def ended() -> None:
            index.used(chunks)
            for chunk in chunks:
                index.unpin(chunk)

        loading = index.disk.loading if index.disk else {}
        awaited = {chunk for chunk in chunks if chunk in loading}
        call = control.Publish(
            store_key(), (), request.ttl_s, False, b"", bool(awaited), request.traceparent
        )
        regions = self._regions(tag, view, dict(enumerate(chunks, start)), [(start, start + count)])
        self._add(key := Lease(regions, call, self._runtime.now()), ended)
        for chunk in awaited:
            loading[chunk].append(functools.partial(self._loaded, key, awaited, chunk))
        return Matched(key.name, (start + count) * self._size, self._size)

    def _loaded(self, key: Lease, awaited: set[Chunk], chunk: Chunk, whole: bool) -> None:
        awaited.remove(chunk)
        if not whole:
            self._keys.release(key)
        elif not awaited and key.outcome is None:
            key.gate.open(None)
            self._keys.changed(key)

    def _regions(
        self,
        tag: Tag,
        view: tuple[Layout, Memory],
        chain: dict[int, Chunk],
        runs: Sequence[TokenRange],
    ) -> list[LocalRegion]:
        """Of a cache that has no id, so that nobody reaches it but through the key."""
        (layout, memory), blocks = view, tag.geometry.blocks
        slots = np.zeros(max(chain) + 1, np.int64)
        slots[list(chain)] = [chunk.slot for chunk in chain.values()]
        table = (slots[:, None] * blocks + np.arange(blocks)).ravel()
        cache, layers = Cache(0, layout, memory, tag.name, owner=False), layout.layer_ids
        spans = [(start * self._size, stop * self._size) for start, stop in runs]
        return [LocalRegion(cache, Extent(layout, s, None, s, layers), table) for s in spans]

    def _add(self, key: Lease | Expect, ended: Callable[[], None]) -> None:
        try:
            self._keys.add(key)
        except BaseException:
            ended()
            raise
        key.ended.then(ended)

    def clear(self, name: str | None, then: Callable[[], None]) -> int:
        """Call under the lock. A match that has already been made can still be pulled."""
        count = self.index.clear(name, then)
        self._emit("store.cleared", {"tag": name, "chunks": count})
        return count


def _longest(present: Sequence[bool], window: int) -> TokenRange:
    """The last place that has `window` chunks before it, or all of them, and where those start."""
    best, run = 0, 0
    for stop, there in enumerate(present, 1):
        run = run + 1 if there else 0
        if run >= min(window, stop):
            best = stop
    return max(0, best - window), best
