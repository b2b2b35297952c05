"""What a serving entity does with each request. It starts in Receive, and ends Idle or raises."""

from collections.abc import Sequence

from kvlink import errors
from kvlink.cache.holds import Held, Hold
from kvlink.cache.keys import Expect, Key, Lease
from kvlink.cache.overlaps import require_apart
from kvlink.cache.region import LocalRegion, by_id
from kvlink.cache.runs import Runs
from kvlink.entity import choice, flow, lending
from kvlink.entity.context import Context
from kvlink.entity.entity import Entity
from kvlink.entity.guest import Guest, Tally
from kvlink.entity.peer import Peer, Word
from kvlink.errors import BusyError, InvalidRequestError, KVLinkError, NoBuffersError, typed
from kvlink.fsm import Event
from kvlink.wire.peer import (
    Abandon,
    Borrow,
    Choose,
    Claim,
    Confirm,
    Consume,
    Describe,
    Described,
    Done,
    Extent,
    Fence,
    Landed,
    Message,
    Ping,
    Pong,
    Read,
    Refusal,
    Release,
    Renew,
    Stat,
    Stated,
    Stripe,
    Write,
)

_WATCH_S = 10.0  # then an asker that still waits asks again, so one that has gone costs nothing
_MAX_WATCHED = 1 << 16  # by one peer
_ASKER_FIRST_S = 0.5  # we outwait the asker's deadline, so that its own error names the cause


def serve(entity: Entity, guest: Guest, request: Message) -> None:
    if isinstance(request, Read):
        _Access(entity, guest, request.stripe).read(request)
    elif isinstance(request, Write):
        _Access(entity, guest, request.stripe).write(request)
    else:
        try:
            if isinstance(request, Choose):
                reply: Message = choice.answer(entity, guest.peer, request)
            elif isinstance(request, Borrow):
                reply = lending.lend(entity, guest.peer, request)
            else:
                with entity.context.lock:
                    reply = _answer(entity.context, guest, request)
        except KVLinkError as error:
            if isinstance(request, Describe):
                kind = "served_push" if request.write else "served_pull"
                with entity.context.lock:
                    entity.context.observer.refused(
                        kind, request.places[0].target, request.traceparent, error
                    )
            _refuse(entity, error)
        else:
            entity.answer(Event.reply, reply)


def _refuse(entity: Entity, error: KVLinkError) -> None:
    with entity.context.lock:
        entity.context.count(error)
    entity.answer(Event.refuse, Refusal.of(error))


def _answer(context: Context, guest: Guest, request: Message) -> Message:
    keys, peer = context.keys, guest.peer
    match request:
        case Describe():
            return _describe(context, peer, request)
        case Ping():
            return Pong(context.identity)
        case Stat():
            return Stated(keys.info(request.key, context.now()))
        case Consume():
            keys.consume(request)
        case Renew():
            keys.renew(request.key, context.now())
        case Release():
            keys.release_named(request.key)
        case Fence():
            if not guest.fence(request.transfer):
                return Refusal.of(BusyError("it is still stopping"))
        case Abandon():
            key = keys.live.get(request.key)
            if isinstance(key, Expect) and key.serial == request.serial:
                text = f"the push from {peer.address} failed: {request.cause.text}"
                keys.close(key, errors.from_peer(request.cause.kind, text))
        case _:
            raise InvalidRequestError(f"{type(request).__name__} is not a request")
    return Done()


def _describe(context: Context, peer: Peer, request: Describe) -> Described:
    if len(request.tags) != len(request.places):
        raise InvalidRequestError("a description needs one tag for each region")
    name, pairs = request.places[0].target, list(zip(request.places, request.tags, strict=True))
    if isinstance(name, int):
        caches = [
            context.caches.get(p.target if isinstance(p.target, int) else 0) for p, _ in pairs
        ]
        for cache, tag in zip(caches, request.tags, strict=True):
            cache.require_tag(tag)
        return Described(tuple(Extent(cache.layout, None, None, (0, 0), ()) for cache in caches))

    keys = context.keys
    key: Key | None = keys.live.get(name)
    # A transfer by key begins here. A push to an expect belongs to work that we have taken.
    if request.write and key is None:
        context.admission.require_open()
    elif not request.write and not request.serial:
        context.admission.require_unpaused()
    if request.write and (key is None or (isinstance(key, Expect) and key.gate.layers is not None)):
        keys.check_name(name)
        _watch(context, peer, name, request.ticket)
        last = keys.last_expected(name)
        return Described(last if len(last) == len(pairs) else (), live=False)
    key = (keys.expect if request.write else keys.lease)(name, request.serial)
    if len(key.sides) != len(pairs):
        raise InvalidRequestError(
            f"key {name!r} has {len(key.sides)} regions, but the transfer has {len(pairs)}"
        )
    sides = [keys.side(key, index, place) for index, place in enumerate(request.places)]
    for side, tag in zip(sides, request.tags, strict=True):
        side.cache.require_tag(tag)
    ready = None
    if isinstance(key, Lease) and key.unready():
        ready = tuple(key.gate.layers or ())
        _watch(context, peer, name, request.ticket)
    meta = b"" if request.write else key.meta
    extents = tuple(side.extent for side in sides)
    return Described(extents, key.serial, meta, ready, True, key.traceparent)


def _watch(context: Context, peer: Peer, name: str, ticket: int) -> None:
    def tell() -> None:
        peer.watched.discard((name, ticket))
        peer.say(Word.ticket, ticket)

    if len(peer.watched) >= _MAX_WATCHED and (name, ticket) not in peer.watched:
        raise BusyError(f"{_MAX_WATCHED} transfers of this link already wait for their keys")
    peer.watched.add((name, ticket))
    context.keys.watch(name, (peer.session, ticket), tell, context.now() + _WATCH_S)


class _Access:
    """A peer's use of our blocks for one stripe, under a hold that can be revoked."""

    def __init__(self, entity: Entity, guest: Guest, stripe: Stripe) -> None:
        self._entity, self._guest, self._stripe = entity, guest, stripe
        self._context = entity.context
        self._hold: Hold | None = None
        self._tally: Tally | None = None
        self._key: Key | None = None

    def _open(self, *, written: bool) -> tuple[LocalRegion, Runs]:
        context, stripe, name = self._context, self._stripe, self._stripe.place.target
        held: Held
        with context.lock:
            self._entity.deadline = context.now() + stripe.timeout_s + _ASKER_FIRST_S
            self._tally = self._guest.tally(stripe, writes=written)
            self._tally.channels.append(self._entity.channel)
            if isinstance(name, int):
                if not self._tally.caches:  # a transfer by id begins with its first stripe
                    context.admission.require_open()
                side = by_id(context.caches, stripe.place)
                held = side.cache
            else:
                find = context.keys.expect if written else context.keys.lease
                held = self._key = find(name, stripe.serial)
                self._tally.key_traceparent = held.traceparent
                side = context.keys.side(held, stripe.index, stripe.place)
                ready = held.gate.layers
                if ready is not None and not ready.issuperset(stripe.cut.layers):
                    raise InvalidRequestError(f"key {name!r} has layers that are not ready")
            side.cache.require_tag(stripe.tag)
            self._tally.caches.add(side.cache.id)
            self._hold = held.hold(self._entity.channel.interrupt)
        return side, side.admit(stripe.cut, written=written)

    def _failed(self, error: KVLinkError) -> None:
        with self._context.lock:
            if self._hold is not None:  # first, or the expect's end would cut off our refusal
                self._hold.drop()
            if self._tally is not None:
                self._tally.channels.remove(self._entity.channel)
                self._guest.fail(self._tally, error)

    def _moved(self, nbytes: int) -> None:
        assert self._hold is not None and self._tally is not None
        self._tally.channels.remove(self._entity.channel)
        self._guest.moved(self._tally, nbytes)
        self._hold.drop()

    def read(self, request: Read) -> None:
        entity = self._entity
        try:
            _, walk = self._open(written=False)
        except Exception as error:
            self._failed(typed(error))
            _refuse(entity, typed(error))
            return
        try:
            entity.step(Event.accept)
            confirm = flow.give(entity, self._guest.peer, walk, request.paths, lambda data: data)
        except Exception as error:
            self._failed(typed(error))
            if not isinstance(error, NoBuffersError):
                raise
            with self._context.lock:
                self._context.count(typed(error))
            entity.send(Refusal.of(typed(error)))  # in place of the header
            entity.step(Event.done)
            return
        with self._context.lock:
            self._moved(walk.nbytes)
        entity.send(confirm)
        entity.step(Event.done)

    def write(self, request: Write) -> None:
        entity, stripe = self._entity, self._stripe
        try:
            _, walk = self._open(written=True)
            self._claim(request, walk)
        except Exception as error:
            self._refuse_write(request, typed(error))
            return
        try:
            check = entity.channel.check_peer  # a push that was given up must not go on landing
            check()
            with entity.channel.landing():
                path = flow.take(entity, self._guest.peer, walk, request.data, check)
        except Exception as error:
            if isinstance(error, NoBuffersError):
                self._refuse_write(request, typed(error))
                return
            self._failed(typed(error))
            if not isinstance(error, flow.DamagedError):
                raise
            _refuse(entity, typed(error))
            return
        with self._context.lock:
            if isinstance(key := self._key, Expect) and key.outcome is None:
                key.meta, key.transport = request.meta or key.meta, self._guest.peer.transport
                key.nbytes += walk.nbytes
                key.paths.add(path)
                key.stopwatch.change(self._context.now(), 0, -1)
                key.coverage.land(stripe.cut)
                self._context.keys.changed(key)
            self._moved(walk.nbytes)
        entity.answer(Event.landed, Landed(path))

    def _refuse_write(self, request: Write, error: KVLinkError) -> None:
        self._failed(error)
        if request.data.offer is None:
            with self._guest.draining(self._stripe.transfer, self._entity.channel):
                self._entity.channel.skip(request.data.nbytes)
                self._entity.receive(Confirm)
        _refuse(self._entity, error)

    def _claim(self, request: Write, walk: Runs) -> None:
        if request.data.nbytes != walk.nbytes:
            raise InvalidRequestError(
                f"sizes differ: {request.data.nbytes} bytes pushed, {walk.nbytes} planned"
            )
        context, stripe, tally = self._context, self._stripe, self._tally
        assert tally is not None
        with context.lock:
            own = Claim(None, stripe.index, stripe.cut)
            share = () if tally.admitted else request.share or (own,)
            if isinstance(key := self._key, Expect):
                context.keys.check_meta(request.meta)
                key.claim(stripe.index, stripe.cut, request.tokens, share)
                tally.expect = key
                key.stopwatch.change(context.now(), 0, 1)
            elif len(share) > 1:
                self._require_apart(share)
            tally.admitted = True

    def _require_apart(self, share: Sequence[Claim]) -> None:
        """Only we can tell, because two of our caches may alias each other."""
        caches, own = self._context.caches, self._stripe.place
        uses = [(piece.index, by_id(caches, piece.place or own), piece.cut) for piece in share]
        for _, side, cut in uses:
            side.admit(cut, written=True)
        require_apart(uses)
