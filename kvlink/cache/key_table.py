"""A daemon's keys by name: their deadlines, their readers, and who waits for them."""

import functools
import itertools
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from sortedcontainers import SortedKeyList

from kvlink.cache import layout as layouts
from kvlink.cache.keys import Expect, Key, Lease, Outcome
from kvlink.cache.manager import Cache
from kvlink.cache.overlaps import require_apart
from kvlink.cache.plan import gather
from kvlink.cache.region import LocalRegion, within
from kvlink.errors import (
    BusyError,
    CancelledError,
    DeadlineError,
    InvalidRequestError,
    KVLinkError,
    NotFoundError,
)
from kvlink.runtime.base import Action, Runtime
from kvlink.runtime.timers import Timer
from kvlink.settings import Settings
from kvlink.types import KeyInfo, Region
from kvlink.wire.peer import Consume, Extent, Layout

_REMEMBERED = 8192  # ended expects, whose layouts late ranks with nothing to send still ask for
_LISTED = 1000
_FATES = 1024  # ended leases, whose late readers are told what became of them
_MAX_GROUPS = 64  # sizes of group that read one lease
_MAX_RANKS = 1 << 16  # of one group


def _require_apart(regions: Sequence[LocalRegion]) -> None:
    wholes = [
        (index, region, move.dst)
        for index, region in enumerate(regions)
        for move in gather((region.extent,), region.extent).moves
    ]
    require_apart(wholes)


@functools.lru_cache(maxsize=256)
def _outline(regions: tuple[tuple[Layout, bool], ...]) -> tuple[Extent, ...]:
    """Each region's layout, and whether it took no layers. Like expects share one outline."""
    return tuple(Extent(layout, None, () if none else None, (0, 0), ()) for layout, none in regions)


class KeySet:
    """Keys in order of age. A dict would stall the daemon whenever it grew, or had to be copied."""

    def __init__(self) -> None:
        self._keys: SortedKeyList[Key, int] = SortedKeyList(key=operator.attrgetter("serial"))
        self.add, self.remove = self._keys.add, self._keys.remove

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Key]:
        """Those that are here now, and still are when their turn comes."""
        return self._between(0, self._keys[-1].serial if self._keys else 0)

    def _between(self, after: int, last: int) -> Iterator[Key]:
        while key := next(self._keys.irange_key(after + 1, last), None):
            after = key.serial
            yield key


_NO_KEYS = KeySet()


class KeyObserver(Protocol):
    def key_added(self, key: Key) -> None: ...

    def key_ended(self, key: Key) -> None: ...


class Keys:
    def __init__(self, settings: Settings, runtime: Runtime, observer: KeyObserver) -> None:
        self._settings, self._runtime, self._observer = settings, runtime, observer
        self._timers, self._serials = runtime.timers, itertools.count(1)
        self._watchers: dict[str, dict[object, tuple[Action, Timer]]] = {}
        self._ended: OrderedDict[str, tuple[Extent, ...]] = OrderedDict()
        self._unfinished: deque[int] = deque(maxlen=_REMEMBERED)  # serials that expired unready
        self._fates: OrderedDict[int, str] = OrderedDict()  # by the hash of a name
        self._of: defaultdict[Cache, KeySet] = defaultdict(KeySet)
        self.live: dict[str, Key] = {}
        self.unended = KeySet()  # the live ones, and closed ones that are still held

    def check_name(self, name: str) -> None:
        try:
            size, limit = len(name.encode()), self._settings.max_key_bytes
        except UnicodeEncodeError:
            raise InvalidRequestError(f"key {name!r:.200} is not valid Unicode") from None
        if size > limit:
            raise InvalidRequestError(f"a key of {size} bytes is over max_key_bytes ({limit})")
        if not name:
            raise InvalidRequestError("the key is empty")

    def check_meta(self, meta: bytes) -> None:
        if len(meta) > (limit := self._settings.max_meta_bytes):
            raise InvalidRequestError(f"meta of {len(meta)} bytes is over max_meta_bytes ({limit})")

    def add(self, key: Key) -> None:
        self.check_name(key.name)
        self.check_meta(key.account.meta)
        if self.find(key.name) is not None:
            raise InvalidRequestError(f"key {key.name!r} is already live: release it first")
        if len(self.unended) >= self._settings.max_keys:
            raise BusyError(f"the daemon is at max_keys ({self._settings.max_keys})")
        for region in key.regions:
            region.check(region.extent.held_tokens, written=isinstance(key, Expect))
        if isinstance(key, Expect) and len(key.regions) > 1:
            _require_apart(key.regions)
        key.serial = next(self._serials)
        for cache in key.caches:
            key.cache_holds.append(cache.hold(functools.partial(self.close, key)))
            self._of[cache].add(key)
        self.live[key.name] = key
        self.unended.add(key)
        self._ended.pop(key.name, None)
        self._fates.pop(hash(key.name), None)
        self._arm(key)
        self._observer.key_added(key)
        self.changed(key)

    def _end(self, key: Key) -> None:
        self.unended.remove(key)
        if key.timer is not None:
            self._timers.cancel(key.timer)
        key.account.change(self._runtime.now())
        key.account.tokens = key.tokens()
        self._observer.key_ended(key)
        if isinstance(key, Expect) and isinstance(key.outcome, KVLinkError):
            key.coverage.end(key.outcome)
        key.ended.fire()
        for cache in key.caches:
            self._of[cache].remove(key)
            if not self._of[cache]:
                del self._of[cache]
        while key.cache_holds:
            key.cache_holds.pop().drop()

    def changed(self, key: Key) -> None:
        """Its gate has opened further, or more has landed."""
        if isinstance(key, Expect) and key.coverage.complete and key.gate.is_open:
            self.close(key, "landed", revoke=False)
        for tell, timer in self._watchers.pop(key.name, {}).values():
            self._timers.cancel(timer)
            tell()

    def watch(self, name: str, who: object, tell: Action, until: float) -> None:
        """Call `tell` once: when the key next changes, or else at `until`."""

        def lapse() -> None:
            self._unwatch(name, who)
            tell()

        self._unwatch(name, who)
        timer = self._timers.at(until, lapse)
        self._watchers.setdefault(name, {})[who] = tell, timer

    def _unwatch(self, name: str, who: object) -> None:
        watchers = self._watchers.get(name, {})
        if who in watchers:
            self._timers.cancel(watchers.pop(who)[1])
            if not watchers:
                del self._watchers[name]

    def find(self, name: str) -> Key | None:
        """A sleep or a new tag ends keys a few at a time, and at once those that are asked for."""
        key = self.live.get(name)
        if key is not None and any(cache.epoch != then for cache, then in key.caches.items()):
            self.release(key)
            return None
        return key

    def get(self, name: str, serial: int = 0) -> Key:
        key = self.find(name)
        if key is None or serial not in (0, key.serial):
            self.check_name(name)
            if serial and serial in self._unfinished:
                raise DeadlineError(f"key {name!r} expired with layers that never became ready")
            if not serial and (fate := self._fates.get(hash(name))):
                raise NotFoundError(f"no key {name!r}: it has {fate}")
            raise NotFoundError(
                f"key {name!r} has ended since this transfer began"
                if serial
                else f"no key {name!r}: it was never published, or was pulled, released or expired"
            )
        return key

    def lease(self, name: str, serial: int) -> Lease:
        key = self.get(name, serial)
        if not isinstance(key, Lease):
            raise NotFoundError(f"key {name!r} is not published: it expects a push")
        return key

    def expect(self, name: str, serial: int) -> Expect:
        key = self.get(name, serial)
        if not isinstance(key, Expect):
            raise InvalidRequestError(f"key {name!r} is published, and expects no push")
        return key

    def last_expected(self, name: str) -> tuple[Extent, ...]:
        return self._ended.get(name, ())

    def region(self, key: Key, index: int, named: Region) -> LocalRegion:
        if index >= len(key.regions):
            raise InvalidRequestError(f"key {key.name!r} has only {len(key.regions)} regions")
        limit, written = self._settings.max_region_blocks, isinstance(key, Expect)
        return within(key.regions[index], named, limit, written=written)

    def renew(self, name: str) -> None:
        self._arm(self.get(name))

    def _arm(self, key: Key) -> None:
        if key.timer is not None:
            self._timers.cancel(key.timer)
        key.deadline = self._runtime.now() + key.life_s
        key.timer = self._timers.at(key.deadline, lambda: self._expire(key))

    def _expire(self, key: Key) -> None:
        late = DeadlineError(f"key {key.name!r} was not fully pushed within {key.life_s:g} s")
        if isinstance(key, Lease) and key.outcome is None and key.unready():
            self._unfinished.append(key.serial)
        self.close(key, "expired" if isinstance(key, Lease) else late)

    def release_named(self, name: str) -> None:
        """One that has already ended is no error."""
        self.check_name(name)
        if key := self.live.get(name):
            self.release(key)

    def release(self, key: Key) -> None:
        cancelled = CancelledError(f"the expect of key {key.name!r} was cancelled")
        self.close(key, "released" if isinstance(key, Lease) else cancelled)

    def consume(self, notice: Consume) -> None:
        key = self.live.get(notice.key)
        if not isinstance(key, Lease) or key.serial != notice.serial or key.kind == "prefix":
            return
        if any(rank >= size for rank, size in zip(notice.rank, notice.group, strict=True)):
            raise InvalidRequestError(f"rank {notice.rank} is outside the group {notice.group}")
        if notice.group[0] * notice.group[1] > _MAX_RANKS:
            raise InvalidRequestError(f"a group of {notice.group} is over {_MAX_RANKS} ranks")
        if len(key.readers) >= _MAX_GROUPS and notice.group not in key.readers:
            raise BusyError(f"groups of {_MAX_GROUPS} sizes already read key {key.name!r}")
        ranks = key.readers.setdefault(notice.group, set())
        ranks.add(notice.rank)
        if len(ranks) == notice.group[0] * notice.group[1]:
            self.close(key, "pulled", revoke=False)

    def close(self, key: Key, outcome: Outcome, *, revoke: bool = True) -> None:
        """Take the key out of use. With `revoke`, transfers that hold it are stopped.

        The first outcome stands. The timer runs on while there are holds, and revokes them.
        """
        if key.outcome is None:
            key.outcome = outcome
            del self.live[key.name]
            if isinstance(key, Expect):
                self._remember(key)
            elif isinstance(outcome, str):
                self._fates[hash(key.name)] = outcome if outcome == "expired" else f"been {outcome}"
                if len(self._fates) > _FATES:
                    self._fates.popitem(last=False)
            self.changed(key)
            key.when_unheld(functools.partial(self._end, key))
        if revoke:
            ended = NotFoundError(f"key {key.name!r} was {outcome} during the transfer")
            key.revoke_all(outcome if isinstance(outcome, KVLinkError) else ended)

    def _remember(self, key: Expect) -> None:
        self._ended[key.name] = _outline(
            tuple((each.extent.layout, each.extent.layers == ()) for each in key.regions)
        )
        if len(self._ended) > _REMEMBERED:
            self._ended.popitem(last=False)

    def of(self, cache: Cache) -> KeySet:
        """Each has one hold on the cache."""
        return self._of.get(cache, _NO_KEYS)

    def info(self, name: str) -> KeyInfo:
        key = self.get(name)
        described = tuple(
            layouts.summary(cache.layout)
            | {"tag": cache.tag, "tokens": list(extent.held_tokens)}
            | {"layers": list(extent.held_layers)}
            for cache, extent, _ in key.regions
        )
        left_s = max(0.0, key.deadline - self._runtime.now())
        return KeyInfo(name, key.tokens(), described, key.account.meta, left_s)

    def status(self) -> list[dict[str, Any]]:
        """The oldest keys. Listing them all would hold up the daemon."""
        return [
            {
                "key": key.name,
                "kind": key.kind,
                "caches": [region.cache.id for region in key.regions],
                "tokens": key.tokens(),
                "holds": len(key.holds),
                "expires_s": round(max(0.0, key.deadline - self._runtime.now()), 3),
            }
            for key in itertools.islice(self.live.values(), _LISTED)
        ]
