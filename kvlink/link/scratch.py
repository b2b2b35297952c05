"""The scratch cache that a daemon lends to a peer's `kvlink bench`: one at a time, for a while."""

import secrets
import threading

import numpy as np
from numpy.typing import NDArray

from kvlink.cache.layout import require_sound
from kvlink.cache.manager import Cache, CacheManager
from kvlink.cache.memory import Memory, pack
from kvlink.cache.memory.host import Segment
from kvlink.entity.entity import Entity
from kvlink.errors import BusyError, InvalidRequestError, NotFoundError
from kvlink.link.admission import Admission
from kvlink.link.inbound import Inbound
from kvlink.wire.peer import Borrow, Layout, Lent

FILL_S = 60.0
LIFE_S = 600.0
TAG = "kvlink bench"

_ODD = np.uint64(0x9E3779B97F4A7C15)  # so no two words are alike, and none is zero
_STEP = 1 << 20


def content(start: int, nbytes: int) -> NDArray[np.uint8]:
    """The bytes from `start`, a multiple of 8, of a scratch cache's segment."""
    words = np.arange(start // 8 + 1, (start + nbytes + 7) // 8 + 1, dtype=np.uint64) * _ODD
    return words.astype("<u8", copy=False).view(np.uint8)[:nbytes]


def allocate(cache_id: int, layout: Layout) -> Memory:
    """Blocks."""
    offsets, nbytes = pack(layout)
    segment = Segment(f"kvlink-{cache_id}", nbytes)
    segment.mapped.keep_from_forks()
    whole = segment.mapped.array()
    for start in range(0, nbytes, _STEP):
        whole[start : start + _STEP] = content(start, min(_STEP, nbytes - start))
    return segment.memory(offsets)


class Lender:
    def __init__(self, caches: CacheManager, admission: Admission) -> None:
        self._caches, self._admission = caches, admission
        self._turn = threading.Lock()  # taken for as long as a cache is lent

    def lend(self, entity: Entity, link: Inbound, request: Borrow) -> Lent:
        """Blocks."""
        runtime, name = link.runtime, link.entity_table.identity.name
        if not (limit := link.settings.max_bench_bytes):
            raise InvalidRequestError(f"{name} serves no bench: its max_bench_bytes is 0")
        require_sound(request.layout)
        if (nbytes := pack(request.layout)[1]) > limit:
            raise InvalidRequestError(
                f"the bench needs {nbytes} bytes at {name}, over its max_bench_bytes ({limit}): "
                "raise that, or move fewer tokens"
            )
        self._admission.require_open()
        if not self._turn.acquire(blocking=False):
            raise BusyError(f"{name} is serving another bench: try again when that has ended")
        entity.deadline = runtime.now() + FILL_S
        # Above the ids of clients' caches, which count up: this one tells nothing of theirs.
        cache_id = (3 << 51) + secrets.randbits(51)
        try:
            memory = allocate(cache_id, request.layout)
            with runtime.lock:
                cache = self._caches.add(Cache(cache_id, request.layout, memory, TAG, owner=True))
                cache.gone.then(self._turn.release)
                runtime.after(LIFE_S, lambda: self._take_back(cache))
                link.gone.then(lambda: self._take_back(cache))
        except BaseException:
            self._turn.release()
            raise
        return Lent(cache_id)

    def _take_back(self, cache: Cache) -> None:
        self._caches.free(cache)
        cache.revoke_all(NotFoundError("the bench's scratch cache has expired"))
