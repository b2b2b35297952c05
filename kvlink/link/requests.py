"""The answers to a peer's requests that move no KV."""

from kvlink import errors
from kvlink.cache.key_table import Keys
from kvlink.cache.keys import Expect, Key, Lease
from kvlink.cache.manager import CacheManager
from kvlink.cache.region import LocalRegion
from kvlink.entity.entity import Entity
from kvlink.errors import BusyError, IncompatibleError, InvalidRequestError, KVLinkError
from kvlink.link.admission import Admission
from kvlink.link.heartbeat import Word
from kvlink.link.inbound import Inbound
from kvlink.link.scratch import Lender
from kvlink.store.service import Store
from kvlink.wire import peer as wire

_WATCH_S = 10.0  # then an asker that still waits asks again, so one that has gone costs nothing
_MAX_WATCHED = 1 << 16  # by one peer


class Requests:
    def __init__(
        self, caches: CacheManager, keys: Keys, admission: Admission, store: Store | None
    ) -> None:
        self.caches, self.keys, self.admission, self._store = caches, keys, admission, store
        self.lender = Lender(caches, admission)

    def ask_store(
        self, entity: Entity, link: Inbound, request: wire.Reserve | wire.MatchPrefix
    ) -> wire.Message:
        """Blocks."""
        if self._store is None:
            raise IncompatibleError("the peer has no store: start it with store_bytes")

        def admit() -> None:
            self.admission.require_open()
            entity.channel.check_peer()  # or what it has given up would be held for nobody

        if isinstance(request, wire.MatchPrefix):
            return self._store.match(request, admit)
        reserved = self._store.reserve(request, admit)
        with link.runtime.lock:
            if reserved.lacking and (key := self.keys.find(request.key)):
                link.adopt(key)
        return reserved

    def answer(self, link: Inbound, request: wire.Message) -> wire.Message:
        match request:
            case wire.Fetch(describe=describe) | (wire.Describe() as describe):
                try:
                    return self._describe(link, describe)
                except KVLinkError as error:
                    kind = "served_push" if describe.write else "served_pull"
                    key = describe.regions[0]._target
                    link.observer.refused(kind, key, describe.traceparent, error)
                    raise
            case wire.Ping():
                return wire.Pong(link.entity_table.identity)
            case wire.Stat():
                return wire.Stated(self.keys.info(request.key))
            case wire.Consume():
                self.keys.consume(request)
            case wire.Renew():
                self.keys.renew(request.key)
            case wire.Release():
                self.keys.release_named(request.key)
            case wire.Fence() if not link.given_up(request.transfer):
                return wire.Refusal.of(BusyError("it is still stopping"))
            case wire.Abandon():
                expect = self.keys.find(request.key)
                if isinstance(expect, Expect) and expect.serial == request.serial:
                    text = f"the push from {link.address} failed: {request.cause.text}"
                    self.keys.close(expect, errors.from_peer(request.cause.kind, text))
        return wire.Done()

    def _describe(self, link: Inbound, request: wire.Describe) -> wire.Described:
        if len(request.tags) != len(request.regions):
            raise InvalidRequestError("a description needs one tag for each region")
        name = request.regions[0]._target
        if isinstance(name, int):
            ids = [r._target if isinstance(r._target, int) else 0 for r in request.regions]
            caches = list(map(self.caches.get, ids))
            for cache, tag in zip(caches, request.tags, strict=True):
                cache.require_tag(tag)
            extents = tuple(wire.Extent(c.layout, None, None, (0, 0), ()) for c in caches)
            return wire.Described(extents, devices=tuple(c.memory.device for c in caches))
        key = self.keys.find(name)
        if key is None and (request.write or (request.wait and not request.serial)):
            self.admission.require_open()  # it waits for work that we have not taken yet
        elif not (request.write and isinstance(key, Expect) and not key.gate.is_open):
            key, regions = self.look_up(name, request)
            described = description(key, regions)
            if described.ready is not None:
                self._watch(link, name, request.transfer)
            return described
        self.keys.check_name(name)
        self._watch(link, name, request.transfer)
        last = self.keys.last_expected(name) if request.write else ()
        return wire.Described(last if len(last) == len(request.regions) else (), live=False)

    def look_up(self, name: str, request: wire.Describe) -> tuple[Key, list[LocalRegion]]:
        """A transfer by key begins here. A push to an expect belongs to work that we have taken."""
        if not request.write and not request.serial:
            self.admission.require_unpaused()
        key = (self.keys.expect if request.write else self.keys.lease)(name, request.serial)
        if len(key.regions) != (count := len(request.regions)):
            raise InvalidRequestError(
                f"key {name!r} has {len(key.regions)} regions, but the transfer has {count}"
            )
        regions = [self.keys.region(key, *named) for named in enumerate(request.regions)]
        for region, tag in zip(regions, request.tags, strict=True):
            region.cache.require_tag(tag)
        return key, regions

    def _watch(self, link: Inbound, name: str, transfer: int) -> None:
        def tell() -> None:
            link.watched.discard((name, transfer))
            link.say(Word.changed, transfer)

        if len(link.watched) >= _MAX_WATCHED and (name, transfer) not in link.watched:
            raise BusyError(f"{_MAX_WATCHED} transfers of this link already wait for their keys")
        link.watched.add((name, transfer))
        self.keys.watch(name, (link, transfer), tell, link.runtime.now() + _WATCH_S)


def description(key: Key, regions: list[LocalRegion]) -> wire.Described:
    ready, meta = None, b""
    if isinstance(key, Lease):
        ready, meta = tuple(key.gate.layers or ()) if key.unready() else None, key.account.meta
    extents = tuple(region.extent for region in regions)
    devices = tuple(region.cache.memory.device for region in regions)
    return wire.Described(extents, key.serial, meta, ready, True, key.account.traceparent, devices)
