"""The scratch cache that a daemon lends to a peer's `kvlink bench`: one at a time, for a while."""

import secrets

from kvlink.cache import scratch
from kvlink.cache.layout import require_sound
from kvlink.cache.manager import Cache
from kvlink.cache.memory import pack
from kvlink.entity.context import Context
from kvlink.entity.entity import Entity
from kvlink.entity.peer import Peer
from kvlink.errors import BusyError, InvalidRequestError, NotFoundError
from kvlink.wire.peer import Borrow, Lent

FILL_S = 60.0
LIFE_S = 600.0
TAG = "kvlink bench"
_LOOK_S = 0.1


def lend(entity: Entity, peer: Peer, request: Borrow) -> Lent:
    """Blocks, outside the lock."""
    context, name = entity.context, entity.context.identity.name
    if not (limit := context.settings.max_bench_bytes):
        raise InvalidRequestError(f"{name} serves no bench: its max_bench_bytes is 0")
    require_sound(request.layout)
    if (nbytes := pack(request.layout)[1]) > limit:
        raise InvalidRequestError(
            f"the bench needs {nbytes} bytes at {name}, over its max_bench_bytes ({limit}): "
            "raise that, or move fewer tokens"
        )
    with context.lock:
        context.admission.require_open()
        if context.lending:
            raise BusyError(f"{name} is serving another bench: try again when that has ended")
        context.lending, entity.deadline = True, context.now() + FILL_S
    # Above the ids of clients' caches, which count up: this one tells nothing of theirs.
    cache_id = (3 << 51) + secrets.randbits(51)
    try:
        memory = scratch.allocate(cache_id, request.layout)
        with context.lock:
            cache = context.caches.add(Cache(cache_id, request.layout, memory, TAG, owner=True))
            _watch(context, peer, cache, context.now() + LIFE_S)
    except BaseException:
        with context.lock:
            context.lending = False
        raise
    return Lent(cache_id)


def _watch(context: Context, peer: Peer, cache: Cache, until: float) -> None:
    def gone() -> None:
        context.lending = False

    if peer.error is None and context.now() < until:
        context.after(_LOOK_S, lambda: _watch(context, peer, cache, until))
    else:
        context.caches.free(cache)
        cache.gone.then(gone)
        cache.revoke_all(NotFoundError("the bench's scratch cache has expired"))
