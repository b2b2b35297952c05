"""Keys: leases on published regions, and regions that expect a push.

A key is closed first (nobody new can use it), and ends when its last hold has dropped.
"""

import functools
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from kvlink.cache import layout as layouts
from kvlink.cache.holds import Held
from kvlink.cache.manager import Cache
from kvlink.cache.overlaps import require_apart
from kvlink.cache.plan import gather
from kvlink.cache.progress import Claims, Coverage, Gate, Stopwatch
from kvlink.cache.region import LocalRegion, narrowed, within
from kvlink.errors import (
    BusyError,
    CancelledError,
    DeadlineError,
    InvalidRequestError,
    KVLinkError,
    NotFoundError,
)
from kvlink.runtime.timers import Timer, Timers
from kvlink.settings import Settings
from kvlink.types import KeyInfo, Region, TokenRange
from kvlink.wire.peer import Claim, Consume, Extent, Layout, Slice

_REMEMBERED = 8192  # ended expects, whose layouts late ranks with nothing to send still ask for
_LISTED = 1000
_MAX_GROUPS = 64  # sizes of group that read one lease
_MAX_RANKS = 1 << 16  # of one group

Tell = Callable[[], None]


class Key(Held):
    kind = ""
    started = 0.0
    traceparent: str | None = None

    def __init__(
        self, name: str, sides: Sequence[LocalRegion], life_s: float, *, shut: bool
    ) -> None:
        super().__init__()
        self.name, self.life_s, self.gate = name, life_s, Gate(shut=shut)
        self.sides = list(map(narrowed, sides))
        self.serial, self.deadline, self.meta = 0, 0.0, b""
        self.timer: Timer | None = None
        self.outcome: str | KVLinkError | None = None  # set once it is closed
        self.on_end: Tell = lambda: None

    def tokens(self) -> int | None:
        extent = self.sides[0].extent
        start, stop = extent.held_tokens
        return None if extent.layout.block_size is None else stop - start


class Lease(Key):
    kind = "lease"
    keep = False

    def __init__(
        self, name: str, sides: Sequence[LocalRegion], life_s: float, *, shut: bool
    ) -> None:
        super().__init__(name, sides, life_s, shut=shut)
        self.readers: dict[tuple[int, int], set[tuple[int, int]]] = {}

    def unready(self) -> bool:
        ready = self.gate.layers
        return ready is not None and not all(
            ready.issuperset(side.extent.held_layers) for side in self.sides
        )


class Expect(Key):
    kind = "expect"

    def __init__(
        self, name: str, sides: Sequence[LocalRegion], life_s: float, *, shut: bool
    ) -> None:
        super().__init__(name, sides, life_s, shut=shut)
        self.coverage, self.stopwatch = Coverage(), Stopwatch()
        self._stripes = Claims()  # so that no byte counts twice
        self._shares = Claims()  # so that two pushes cannot each land a part of the same share
        self.nbytes, self.transport = 0, ""
        self.paths: set[str] = set()
        self._open = set(range(len(sides)))  # regions whose tokens the first push will tell
        for index, (_, extent, table) in enumerate(self.sides):
            self.coverage.await_need(extent.held_layers)
            if extent.tokens is not None or not len(table) or not extent.held_layers:
                self._fix(index, extent.held_tokens)
        self.coverage.seal()

    def claim(
        self, index: int, cut: Slice, tokens: TokenRange | None, share: Sequence[Claim] = ()
    ) -> None:
        """Let one push write `cut`. `tokens` is its whole range, unless it named a part of ours.

        Its first stripe claims its whole `share` too. A refusal claims nothing.
        """
        start, stop = held = self.sides[index].extent.held_tokens
        first, last = span = tokens or held
        if index in self._open:
            size = self.sides[index].cache.layout.block_size or 1
            if first != start or not stop - size < last <= stop:
                raise InvalidRequestError(
                    f"sizes differ: tokens {first}..{last} do not run from the first expected "
                    "token into the last expected block; for an offset, give the expect's tokens"
                )
        elif span != held:
            raise InvalidRequestError(
                f"sizes differ: tokens {first}..{last} pushed, {start}..{stop} expected"
            )
        if cut.start < first or cut.start + cut.tokens > last:
            raise InvalidRequestError(f"a stripe runs outside its push's tokens {first}..{last}")
        if len({piece.index for piece in share if piece.index < len(self.sides)}) < len(share):
            raise InvalidRequestError("a push's share names a region twice, or one too many")
        self._stripes.require_free(index, cut)
        for piece in share:
            self._shares.require_free(piece.index, piece.cut)
        self._stripes.add(index, cut)
        for piece in share:
            self._shares.add(piece.index, piece.cut)
        if index in self._open:
            self._fix(index, span)

    def _fix(self, index: int, tokens: TokenRange) -> None:
        # The range asked for stays unset, or a later push of other tokens would be shifted onto it.
        extent = replace(self.sides[index].extent, held_tokens=tokens)
        self.sides[index] = self.sides[index]._replace(extent=extent)
        self.coverage.need(extent.layout, extent.held_layers, tokens)
        self.coverage.need_came(extent.held_layers)
        self._open.discard(index)


def _require_apart(sides: Sequence[LocalRegion]) -> None:
    wholes = [
        (index, side, move.dst)
        for index, side in enumerate(sides)
        for move in gather((side.extent,), side.extent).moves
    ]
    require_apart(wholes)


@functools.lru_cache(maxsize=256)
def _outline(regions: tuple[tuple[Layout, bool], ...]) -> tuple[Extent, ...]:
    """Each region's layout, and whether it took no layers. Like expects share one outline."""
    return tuple(Extent(layout, None, () if none else None, (0, 0), ()) for layout, none in regions)


class Keys:
    def __init__(self, settings: Settings, timers: Timers) -> None:
        self._settings, self._timers = settings, timers
        self._serials = itertools.count(1)
        self._watchers: dict[str, dict[object, tuple[Tell, Timer]]] = {}
        self._ended: OrderedDict[str, tuple[Extent, ...]] = OrderedDict()
        self._unfinished: deque[int] = deque(maxlen=_REMEMBERED)  # serials that expired unready
        self.live: dict[str, Key] = {}
        self.unended: dict[Key, None] = {}  # the live ones, and closed ones that are still held
        self.on_added: Callable[[Key], None] = lambda key: None
        self.on_ended: Callable[[Key], None] = lambda key: None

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

    def add(self, key: Key, now: float, on_end: Tell) -> None:
        self.check_name(key.name)
        self.check_meta(key.meta)
        if key.name in self.live:
            raise InvalidRequestError(f"key {key.name!r} is already live: release it first")
        if len(self.unended) >= self._settings.max_keys:
            raise BusyError(f"the daemon is at max_keys ({self._settings.max_keys})")
        for side in key.sides:
            side.check(side.extent.held_tokens, written=isinstance(key, Expect))
        if isinstance(key, Expect) and len(key.sides) > 1:
            _require_apart(key.sides)
        holds = [side.cache.hold(lambda error: self.close(key, error)) for side in key.sides]

        def end() -> None:
            del self.unended[key]
            if key.timer is not None:
                self._timers.cancel(key.timer)
            self.on_ended(key)
            on_end()
            for hold in holds:
                hold.drop()

        key.serial, key.on_end, key.started = next(self._serials), end, now
        self.live[key.name], self.unended[key] = key, None
        self._ended.pop(key.name, None)
        self._arm(key, now)
        self.on_added(key)
        self.changed(key)

    def changed(self, key: Key) -> None:
        """Its gate has opened further, or more has landed."""
        if isinstance(key, Expect) and key.coverage.complete and key.gate.layers is None:
            self.close(key, "landed", cut=False)
        for tell, timer in self._watchers.pop(key.name, {}).values():
            self._timers.cancel(timer)
            tell()

    def watch(self, name: str, who: object, tell: Tell, until: float) -> None:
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

    def get(self, name: str, serial: int = 0) -> Key:
        key = self.live.get(name)
        if key is None or serial not in (0, key.serial):
            self.check_name(name)
            if serial and serial in self._unfinished:
                raise DeadlineError(f"key {name!r} expired with layers that never became ready")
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

    def side(self, key: Key, index: int, place: Region) -> LocalRegion:
        if index >= len(key.sides):
            raise InvalidRequestError(f"key {key.name!r} has only {len(key.sides)} regions")
        limit, written = self._settings.max_region_blocks, isinstance(key, Expect)
        return within(key.sides[index], place, limit, written=written)

    def renew(self, name: str, now: float) -> None:
        self._arm(self.get(name), now)

    def _arm(self, key: Key, now: float) -> None:
        if key.timer is not None:
            self._timers.cancel(key.timer)
        key.deadline = now + key.life_s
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
        if not isinstance(key, Lease) or key.serial != notice.serial or key.keep:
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
            self.close(key, "pulled", cut=False)

    def close(self, key: Key, outcome: str | KVLinkError, *, cut: bool = True) -> None:
        """Take the key out of use. With `cut`, transfers that hold it are stopped.

        The first outcome stands. The timer runs on while there are holds, and cuts them.
        """
        if key.outcome is None:
            key.outcome = outcome
            del self.live[key.name]
            if isinstance(key, Expect):
                self._remember(key)
            self.changed(key)
            key.when_unheld(key.on_end)
        if cut:
            ended = NotFoundError(f"key {key.name!r} was {outcome} during the transfer")
            key.revoke_all(outcome if isinstance(outcome, KVLinkError) else ended)

    def _remember(self, key: Expect) -> None:
        self._ended[key.name] = _outline(
            tuple((w.extent.layout, w.extent.layers == ()) for w in key.sides)
        )
        if len(self._ended) > _REMEMBERED:
            self._ended.popitem(last=False)

    def retag(self, cache: Cache, tag: str) -> None:
        """Give the cache a new tag, which ends its keys."""
        if tag == cache.tag:
            return
        if self.in_use(cache):
            raise BusyError(f"cache {cache.id} has transfers running: set its tag when they end")
        cache.tag = tag
        self.release_all(cache)

    def _of(self, cache: Cache) -> list[Key]:
        """A key for each hold that it has on the cache."""
        return [key for key in self.unended for side in key.sides if side.cache is cache]

    def in_use(self, cache: Cache) -> bool:
        """Whether a transfer holds the cache, or one of its keys."""
        keys = self._of(cache)
        return len(cache.holds) > len(keys) or any(key.holds for key in keys)

    def release_all(self, cache: Cache) -> None:
        for key in self._of(cache):
            self.release(key)

    def info(self, name: str, now: float) -> KeyInfo:
        key = self.get(name)
        described = tuple(
            layouts.summary(cache.layout)
            | {"tag": cache.tag, "tokens": list(extent.held_tokens)}
            | {"layers": list(extent.held_layers)}
            for cache, extent, _ in key.sides
        )
        return KeyInfo(name, key.tokens(), described, key.meta, max(0.0, key.deadline - now))

    def status(self, now: float) -> list[dict[str, Any]]:
        """The oldest keys. Listing them all would hold up the daemon."""
        return [
            {
                "key": key.name,
                "kind": "prefix" if isinstance(key, Lease) and key.keep else key.kind,
                "caches": [side.cache.id for side in key.sides],
                "tokens": key.tokens(),
                "holds": len(key.holds),
                "expires_s": round(max(0.0, key.deadline - now), 3),
            }
            for key in itertools.islice(self.live.values(), _LISTED)
        ]
