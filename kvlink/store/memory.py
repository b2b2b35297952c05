"""The memory tier: one mapped segment, in which chunks of any size take turns.

A chunk's slot starts at a multiple of its own size, so that slots are a layout's blocks.
"""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvlink.cache.memory import Memory
from kvlink.cache.memory.host import Segment
from kvlink.errors import BusyError
from kvlink.store.chunks import Chunk
from kvlink.store.geometry import Geometry
from kvlink.types import Shard
from kvlink.wire.peer import Layout

_MOST_GRANULES = 1 << 21
_MAX_VIEWS = 1024
_FREE, _INNER, _FIRST = 0, 1, 2  # of a granule
# Slots start this far into the segment. On AMD's Zen, memcpy has half its speed if the target is 1
# to 31 bytes further into its page than the source, and what malloc maps starts 16 bytes in.
_LEAD_BYTES = 128


class Registrar(Protocol):
    def prepare(self, memory: Memory) -> None: ...

    def forget(self, memory: Memory) -> None: ...


class MemoryTier:
    def __init__(self, nbytes: int, paths: Registrar) -> None:
        self.nbytes, self.used_bytes, self._paths = nbytes, 0, paths
        self.granule = max(64, 1 << (nbytes // _MOST_GRANULES).bit_length())
        self._segment = Segment("kvlink-store", _LEAD_BYTES + nbytes)
        self._bytes = self._segment.mapped.array()[_LEAD_BYTES:]
        self._granules = bytearray(nbytes // self.granule)
        self._owners: list[Chunk | None] = [None] * len(self._granules)  # at their first granule
        self._lowest_free = 0
        self.chunks: OrderedDict[Chunk, None] = OrderedDict()  # the least recently used first
        self._views: dict[tuple[Layout, Shard | None], tuple[Layout, Memory]] = {}
        self._viewing = threading.Lock()

    def view(self, geometry: Geometry, rank: Shard | None = None) -> tuple[Layout, Memory]:
        """The segment as a rank's cache, ready for every path. Blocks."""
        if found := self._views.get(name := (geometry.block, rank)):
            return found
        with self._viewing:
            if name not in self._views:
                if len(self._views) >= _MAX_VIEWS:
                    raise BusyError(f"the store has seen {_MAX_VIEWS} shapes of rank: restart it")
                layout, offsets = geometry.placed(self.nbytes, rank)
                self._paths.prepare(memory := self._segment.memory(_LEAD_BYTES + offsets))
                self._views[name] = layout, memory
            return self._views[name]

    def blocks(self, chunk: Chunk) -> list[NDArray[np.uint8]]:
        """The bytes of a pinned chunk."""
        geometry = chunk.tag.geometry
        start = chunk.slot * geometry.slot_bytes
        starts = range(start, start + geometry.slot_bytes, geometry.stride)
        return [self._bytes[at : at + geometry.block_bytes] for at in starts]

    def close(self) -> None:
        for _, memory in self._views.values():
            self._paths.forget(memory)
        self._views.clear()
        del self._segment, self._bytes

    # The rest runs under the lock.

    def touch(self, chunks: Sequence[Chunk]) -> None:
        """They run from a chain's head to its tail, and the tail is to be evicted first."""
        for chunk in reversed(chunks):
            if chunk.slot >= 0:
                self.chunks.move_to_end(chunk)

    def place(self, chunks: Sequence[Chunk], evict: Callable[[Chunk], None]) -> int:
        """Give pinned chunks of one tag a slot each, while there is room. Returns how many."""
        placed = 0
        if chunks:
            size = self._size(chunks[0])
            slots = itertools.chain(self._free(size), self._freed(size, len(chunks), evict))
            for placed, (chunk, slot) in enumerate(zip(chunks, slots, strict=False), 1):  # noqa: B007
                self._granules[slot * size : (slot + 1) * size] = bytes([_INNER]) * size
                self._granules[slot * size], self._owners[slot * size] = _FIRST, chunk
                chunk.slot, self.chunks[chunk] = slot, None
                self.used_bytes += size * self.granule
        return placed

    def remove(self, chunk: Chunk) -> None:
        size = self._size(chunk)
        start, chunk.slot = chunk.slot * size, -1
        self._granules[start : start + size], self._owners[start] = bytes(size), None
        self._lowest_free = min(self._lowest_free, start)
        self.used_bytes -= size * self.granule
        del self.chunks[chunk]

    def _size(self, chunk: Chunk) -> int:
        return chunk.tag.geometry.slot_bytes // self.granule

    def _free(self, size: int) -> Iterator[int]:
        granules, hole = self._granules, bytes(size)
        at = self._lowest_free = granules.find(_FREE, self._lowest_free) % (len(granules) + 1)
        while (at := granules.find(hole, at)) >= 0:
            if at % size == 0:
                yield at // size
            at += size - at % size

    def _freed(self, size: int, count: int, evict: Callable[[Chunk], None]) -> Iterator[int]:
        """The slot at the least recently used chunk. Smaller neighbours have to go with it."""
        slots = len(self._granules) // size
        while slots and (oldest := list(itertools.islice(self._unpinned(), count))):
            for victim in oldest:
                if victim.slot < 0:
                    continue
                start = victim.slot * self._size(victim)
                under = range(start // size, min(slots, -(-(start + self._size(victim)) // size)))
                evict(victim)
                for slot in under:
                    if not any(chunk.pins for chunk in self._at(slot * size, size)):
                        for chunk in list(self._at(slot * size, size)):
                            evict(chunk)
                        yield slot

    def _unpinned(self) -> Iterator[Chunk]:
        return (chunk for chunk in self.chunks if not chunk.pins)

    def _at(self, start: int, size: int) -> Iterator[Chunk]:
        granules = self._granules
        at = granules.rfind(_FIRST, 0, start) if granules[start] == _INNER else start
        while (at := granules.find(_FIRST, at, start + size)) >= 0:
            yield self._owners[at]  # type: ignore[misc]
            at += 1
