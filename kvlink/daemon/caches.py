"""A client's calls about caches. The memory itself changes hands off the lock."""

import itertools
import time
from collections.abc import Sequence

from kvlink.cache import layout as layouts
from kvlink.cache import memory as memories
from kvlink.cache.holds import Hold
from kvlink.cache.manager import Cache
from kvlink.cache.memory import Allocation, Memory
from kvlink.cache.memory.host import Segment
from kvlink.daemon.core import Core
from kvlink.errors import BusyError, InvalidRequestError, KVLinkError
from kvlink.transfer.operation import Operation
from kvlink.wire import control

_ADD_S = 600.0


class AddCache(Operation[control.Allocated]):
    def __init__(
        self,
        core: Core,
        call: control.Allocate | control.Register | control.Alias,
        owned: dict[int, Cache],
    ) -> None:
        """`owned` has the caches of the client that asks."""
        super().__init__(core.runtime, _ADD_S)
        self._core, self._call, self._owned, self._id = core, call, owned, core.caches.new_id()
        self._memory: Memory | None = call.memory if isinstance(call, control.Register) else None

    def begin(self) -> None:
        if isinstance(self._call, control.Alias):
            self._memory = _view(self._core.caches.get(self._call.cache_id), self._call)
        self.pending += 1
        self.runtime.spawn(lambda: self.off_the_lock(self._work, self.advance))

    def _work(self) -> None:
        call = self._call
        if isinstance(call, control.Allocate):
            layouts.require_sound(call.layout)
            offsets, nbytes = memories.pack(call.layout)
            self._memory = _allocate(self._id, nbytes, call).memory(offsets)
        assert self._memory is not None
        owner = isinstance(call, control.Allocate)
        self._cache = Cache(self._id, call.layout, self._memory, call.tag, owner=owner)
        self._core.paths.prepare(self._memory)

    def advance(self) -> None:
        if (allocation := self._cache.memory.allocation) is not None and allocation.given_back:
            raise BusyError("the tensors are views of a cache that is asleep: wake it first")
        self._owned[self._id] = self._core.caches.add(self._cache)
        self.decide(control.Allocated(self._id, allocation if self._cache.owner else None))

    def finish(self, error: KVLinkError | None) -> None:
        if error is not None and (memory := self._memory) is not None:
            self.runtime.spawn(lambda: self._core.paths.forget(memory))


def _allocate(cache_id: int, nbytes: int, call: control.Allocate) -> Allocation:
    if call.device == "cpu":
        return Segment(f"kvlink-{cache_id}", nbytes)
    from kvlink.cache.memory.device import DeviceAllocation, resolve  # which imports torch

    return DeviceAllocation(nbytes, resolve(call.device, call.uuid), shared=call.export)


def _view(parent: Cache, call: control.Alias) -> Memory:
    allocation, layout = parent.memory.allocation, call.layout
    layouts.require_sound(layout)
    if allocation is None or len(call.offsets) != 8 * len(layout.layer_ids) * len(layout.parts):
        raise InvalidRequestError(f"the tensors are not views of cache {parent.id}")
    offsets = memories.base_table(layout, call.offsets)
    if not offsets.size or not memories.fits(layout, offsets, allocation.nbytes):
        raise InvalidRequestError(f"the tensors reach outside cache {parent.id}")
    return allocation.memory(offsets)


def _served(core: Core) -> set[Cache | None]:
    """A peer's transfer holds nothing between two stripes, but it is running all the same."""
    transfers = (each for link in core.links.inbound.values() for each in link.transfers())
    return {core.caches.caches.get(id) for each in transfers for id in each.caches}


def _require_unused(
    core: Core, caches: Sequence[Cache], served: set[Cache | None], advice: str
) -> None:
    for cache in caches:
        if len(cache.holds) > len(core.keys.of(cache)) or cache in served:
            raise BusyError(f"cache {cache.id} has transfers running: {advice} when they end")


class SetTag(Operation[None]):
    """A new tag ends the cache's keys."""

    def __init__(self, core: Core, call: control.SetTag) -> None:
        super().__init__(core.runtime, _ADD_S)
        self._core, self._call = core, call

    def begin(self) -> None:
        cache, keys = self._core.caches.find(self._call.cache_id), self._core.keys
        if changed := self._call.tag != cache.tag:
            _require_unused(self._core, [cache], _served(self._core), "set its tag")
            cache.tag, cache.epoch = self._call.tag, cache.epoch + 1
        ended = keys.of(cache) if changed else ()
        self.runtime.walk(iter(ended), keys.release, lambda: self.decide(None))


class Sleep(Operation[None]):
    """Puts a cache to sleep, or wakes it. An allocation takes its views with it.

    Registered tensors keep their memory.
    """

    def __init__(self, core: Core, call: control.Sleep) -> None:
        super().__init__(core.runtime, call.timeout_s)
        self._core, self._id, self._asleep = core, call.cache_id, call.asleep
        self._caches: list[Cache] = []
        self._holds: list[Hold] = []  # on those that are freed, and wait only for their keys
        self._allocation: Allocation | None = None  # if it is given back, or taken back

    def begin(self) -> None:
        core, cache = self._core, self._core.caches.find(self._id)
        allocation = cache.memory.allocation
        sharers, served = core.caches.sharing(cache), _served(core)
        in_use = [it for it in sharers if it.holds or not it.settled.fired or it in served]
        if not all(each.settled.fired for each in in_use):
            raise BusyError(f"cache {cache.id} is going to sleep or waking: try again after that")
        if allocation is None or not (cache.owner if self._asleep else allocation.given_back):
            allocation, sharers = None, [cache] if cache.asleep != self._asleep else []
            in_use = sharers
        if not self._asleep:
            cache.memory.require_unmoved()
        else:
            if allocation is not None:
                allocation.require_returnable()
            _require_unused(core, in_use, served, "put it to sleep")
        self._allocation, self._caches = allocation, sharers
        self._holds = [each.hold(lambda _: None) for each in in_use if each.freed]
        for each in sharers:
            each.settled, each.asleep = self.ended, True
            each.epoch += self._asleep
        if self._asleep and allocation is not None:
            allocation.given_back = True
        keys = itertools.chain.from_iterable(map(core.keys.of, in_use))
        self.pending += 1
        self.runtime.walk(keys, core.keys.release, self._spawn)

    def _spawn(self) -> None:
        if going := self._core.caches.last_going(self._allocation):  # a path may still map it
            going.gone.then(self._spawn)
        else:
            self.runtime.spawn(lambda: self.off_the_lock(self._work, self.advance))

    def _work(self) -> None:
        if not self._asleep and self._allocation is not None:
            self._allocation.take_back()
        for count, each in enumerate(self._caches, 1):
            # A path would keep the old pages, and go on serving them.
            (self._core.paths.forget if self._asleep else self._core.paths.prepare)(each.memory)
            if count % self.runtime.batch == 0:
                time.sleep(0)  # or each other thread waits a whole switch interval for the GIL
        if self._asleep and self._allocation is not None:
            self._allocation.give_back()

    def advance(self) -> None:
        if self._allocation is not None:
            self._allocation.given_back = self._asleep
        self.pending += 1
        self.runtime.walk(iter(self._caches), self._mark, self._marked)

    def _mark(self, cache: Cache) -> None:
        cache.asleep = self._asleep

    def _marked(self) -> None:
        self.pending -= 1
        self.decide(None)

    def finish(self, error: KVLinkError | None) -> None:
        self.runtime.for_each(self._holds, Hold.drop)
