"""Putting a cache to sleep, and waking it. The memory itself changes hands off the lock."""

from collections.abc import Callable, Sequence

from kvlink.cache.manager import Cache
from kvlink.cache.memory import Memory
from kvlink.daemon.core import Core
from kvlink.errors import BusyError, InvalidRequestError, KVLinkError, typed

Then = Callable[[KVLinkError | None], None]


def require_unused(core: Core, cache: Cache, advice: str) -> None:
    """A peer's transfer holds nothing between two stripes, but it is running all the same."""
    served = (tally for guest in core.server.guests.values() for tally in guest.running())
    if core.context.keys.in_use(cache) or any(cache.id in tally.caches for tally in served):
        raise BusyError(f"cache {cache.id} has transfers running: {advice} when they end")


def sleep(core: Core, cache: Cache, then: Then) -> None:
    """An allocation takes its views with it. Registered tensors keep their memory."""
    memory, sharers = cache.memory, _sharers(core, cache)
    if memory.exported is not None:
        raise InvalidRequestError(
            f"cache {cache.id} is on {memory.device} and mapped by another process, so its memory "
            "cannot be given back: free it, or embed the daemon with kvlink.start()"
        )
    sleepers = sharers if memory.owned else [cache]
    for each in sleepers:
        require_unused(core, each, "put it to sleep")
    for each in sleepers:
        each.asleep = True
        each.epoch += 1
        each.memory.given_back |= memory.owned
    memories = [each.memory for each in sleepers]

    def work() -> None:
        for each in memories:  # a fabric would keep the old pages, and go on serving them
            core.context.fabrics.unpin(each)
        if memory.owned:
            _give_back(memory)

    _off_the_lock(core, sleepers, work, then)
    for each in sleepers:
        core.context.keys.release_all(each)


def wake(core: Core, cache: Cache, then: Then) -> None:
    """Memory that was given back returns for all the caches that share it."""
    memory, sharers = cache.memory, _sharers(core, cache)
    if not memory.given_back:
        memory.require_unmoved()
        cache.asleep = False
        then(None)
        return
    memories = [each.memory for each in sharers]

    def woken(error: KVLinkError | None) -> None:
        for each in sharers if error is None else ():
            each.asleep = each.memory.given_back = False
        then(error)

    _off_the_lock(core, sharers, lambda: _take_back(memory, memories), woken)


def _sharers(core: Core, cache: Cache) -> list[Cache]:
    """The caches in the same allocation, which must all be at rest."""
    found = [c for c in core.context.caches.caches.values() if c.memory.shares(cache.memory)]
    if any(each.turning for each in found):
        raise BusyError(f"cache {cache.id} is going to sleep or waking: try again after that")
    return found


def _off_the_lock(
    core: Core, caches: Sequence[Cache], work: Callable[[], None], then: Then
) -> None:
    holds = [cache.hold(lambda _: None) for cache in caches]
    for cache in caches:
        cache.turning = True

    def run() -> None:
        error = None
        try:
            work()
        except Exception as raised:
            error = typed(raised)
        with core.context.lock:
            for cache in caches:
                cache.turning = False
            then(error)
            for hold in holds:
                hold.drop()

    core.context.runtime.spawn(run)


def _give_back(memory: Memory) -> None:
    if memory.segment is not None:
        memory.segment.empty()
        return
    from kvlink.cache import devices  # a daemon with only host caches never imports torch

    devices.give_back(memory.whole)


def _take_back(memory: Memory, sharers: Sequence[Memory]) -> None:
    if memory.segment is not None:
        memory.segment.refill()
        return
    from kvlink.cache import devices

    devices.take_back(memory.whole)
    for each in sharers:
        assert each.offsets is not None
        each.bases = each.offsets + devices.origin(memory.whole)
