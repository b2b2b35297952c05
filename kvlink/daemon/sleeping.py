"""Putting a cache to sleep, and waking it. The memory itself changes hands off the lock."""

from collections.abc import Callable, Sequence

from kvlink.cache.manager import Cache
from kvlink.daemon.core import Core
from kvlink.errors import BusyError, KVLinkError, typed

Then = Callable[[KVLinkError | None], None]


def require_unused(core: Core, cache: Cache, advice: str) -> None:
    """A peer's transfer holds nothing between two stripes, but it is running all the same."""
    served = (tally for guest in core.server.guests.values() for tally in guest.running())
    if core.context.keys.in_use(cache) or any(cache.id in tally.caches for tally in served):
        raise BusyError(f"cache {cache.id} has transfers running: {advice} when they end")


def sleep(core: Core, cache: Cache, then: Then) -> None:
    """An allocation takes its views with it. Registered tensors keep their memory."""
    allocation, sharers = cache.memory.allocation, _sharers(core, cache)
    if not cache.owner:
        allocation, sharers = None, [cache]
    if allocation is not None:
        allocation.require_returnable()
    for each in sharers:
        require_unused(core, each, "put it to sleep")
    for each in sharers:
        each.asleep = True
        each.epoch += 1

    def work() -> None:
        for each in sharers:  # a path would keep the old pages, and go on serving them
            core.context.paths.forget(each.memory)
        if allocation is not None:
            allocation.given_back = True
            allocation.give_back()

    _off_the_lock(core, sharers, work, then)
    for each in sharers:
        core.context.keys.release_all(each)


def wake(core: Core, cache: Cache, then: Then) -> None:
    """Memory that was given back returns for all the caches that share it."""
    allocation, sharers = cache.memory.allocation, _sharers(core, cache)
    if allocation is None or not allocation.given_back:
        cache.memory.require_unmoved()
        allocation, sharers = None, [cache] if cache.asleep else []

    def work() -> None:
        if allocation is not None:
            allocation.take_back()
            allocation.given_back = False
        for each in sharers:
            core.context.paths.prepare(each.memory)

    def woken(error: KVLinkError | None) -> None:
        for each in sharers if error is None else ():
            each.asleep = False
        then(error)

    _off_the_lock(core, sharers, work, woken)


def _sharers(core: Core, cache: Cache) -> list[Cache]:
    """The caches in the same allocation, which must all be at rest."""
    allocation, caches = cache.memory.allocation, core.context.caches.caches.values()
    found = [cache]
    if allocation is not None:
        found = [
            c for c in caches if c.memory.allocation is allocation and (c.holds or not c.freed)
        ]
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
