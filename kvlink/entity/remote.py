"""A transfer with peers: ask each what it holds, plan, and send the plan's stripes as jobs."""

import functools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvlink.cache import region as regions
from kvlink.cache.overlaps import require_apart
from kvlink.cache.plan import Move
from kvlink.cache.region import by_id
from kvlink.entity.entity import Entity
from kvlink.entity.link import Job, Lane, Link
from kvlink.entity.operation import FindLinks
from kvlink.entity.peer import Peer, Word
from kvlink.entity.transfer import Task, Transfer
from kvlink.errors import BusyError, InvalidRequestError, KVLinkError, LinkError
from kvlink.types import MAX_BLOCKS, Region, TokenRange
from kvlink.wire.peer import Describe, Described, Extent, Slice, Stripe

_REMEMBERED_LAYOUTS = 1024


@dataclass(slots=True, eq=False)
class Leg:
    """A transfer's dealings with one peer."""

    link: Link
    peer: Peer | None = None  # the life of the link that answered; no other will do
    described: Described | None = None
    ticket: int = 0
    asking: bool = False
    stale: bool = False  # the key changed while we were asking
    waiting: list[Task] = field(default_factory=list)  # for their layers to be ready
    stripes: deque[tuple[int, Move, Lane]] = field(default_factory=deque)
    running: int = 0
    told: bool = False  # that we have given up
    total_bytes: int = 0
    landed_bytes: int = 0


class Remote(Transfer):
    writes: bool
    legs: Sequence[Leg] = ()
    planned = False

    def connect(self, find: FindLinks, ours: Sequence[Region], theirs: Sequence[Region]) -> None:
        context, target = self.context, theirs[0].target
        self.id, self.places = context.new_id(), tuple(theirs)
        self.key = target if isinstance(target, str) else None
        self.sides = self.hold(ours)
        self.tags = tuple(side.cache.tag for side in self.sides)
        find(self)
        self._validate(self.links)
        self.legs = [Leg(link) for link in self.links]
        for link in self.links:
            link.transfers += 1
        for leg in self.legs:
            if not self._recall(leg):
                self._describe(leg)
        self.advance()

    def _validate(self, links: Sequence[Link]) -> None:
        settings = self.context.settings
        keys = {p.target if isinstance(p.target, str) else None for p in self.places}
        if len(keys) > 1:
            raise InvalidRequestError("a list of a peer's regions names one key, or only cache ids")
        if self.key is not None:
            self.context.keys.check_name(self.key)
        elif len(links) > 1:
            raise InvalidRequestError("a cache id names one peer's cache: use a key for a group")
        for place in self.places:
            regions.block_table(place.table or b"", settings.max_region_blocks)
        for link in links:
            if link.transfers >= settings.max_queued_transfers:
                raise BusyError(
                    f"the link to {link.address} is at max_queued_transfers "
                    f"({settings.max_queued_transfers})"
                )

    def _recall(self, leg: Leg) -> bool:
        """Cache ids never repeat and layouts never change, so a peer is asked only once."""
        peer = leg.link.peer
        if self.key is not None or peer is None:
            return False
        found = []
        for place, tag in zip(self.places, self.tags, strict=True):
            layout = peer.layouts.get((int(place.target), tag))
            if layout is None:
                return False
            found.append(regions.extent_of(layout, place))
        leg.peer = peer
        leg.described = Described(tuple(found))
        return True

    def _describe(self, leg: Leg) -> None:
        leg.asking, leg.stale, leg.ticket = True, False, leg.ticket or self.context.new_id()
        places = self.places if self.key else tuple(Region(p.target) for p in self.places)
        serial = leg.described.serial if leg.described else 0
        request = Describe(
            places, self.tags, self.writes, serial, leg.ticket, self.left_s(), self.traceparent
        )

        def talk(entity: Entity, peer: Peer) -> Described:
            with self.context.lock:
                leg.peer = peer
                if self.key is not None:
                    peer.tickets[leg.ticket] = lambda: self.guarded(self._changed, leg)
            return entity.ask(request, Described)

        self.submit(Job(leg.link, "control", talk, functools.partial(self._described, leg)))

    def _changed(self, leg: Leg) -> None:
        if leg.asking:
            leg.stale = True
        elif not self.outcome:
            self._describe(leg)

    def _described(self, leg: Leg, described: Described) -> None:
        peer = leg.peer
        assert peer is not None
        if peer.error is not None:
            raise peer.error
        if not described.live and not (self.writes and self.key):
            raise LinkError(f"{peer.address} described an expect, which was not asked for")
        if len(described.extents) != len(self.places) and (described.live or described.extents):
            raise LinkError(f"{peer.address} described other regions than were asked for")
        leg.asking, leg.described = False, described
        self.key_traceparent = self.key_traceparent or described.traceparent
        if self.key is None:
            if len(peer.layouts) > _REMEMBERED_LAYOUTS:
                peer.layouts.clear()
            for place, tag, extent in zip(self.places, self.tags, described.extents, strict=True):
                peer.layouts[int(place.target), tag] = extent.layout
            self._recall(leg)
        elif described.live and described.ready is None:
            peer.tickets.pop(leg.ticket, None)
        elif leg.stale:
            self._describe(leg)
        else:
            peer.listen()
        self.advance()

    def left_s(self) -> float:
        return max(0.0, self.started + self.timeout_s - self.context.now())

    def extent(self, leg: Leg, index: int) -> Extent:
        assert leg.described is not None
        return leg.described.extents[index]

    def assign(self, leg: Leg, index: int, move: Move) -> None:
        ours = self.context.identity.incarnation
        if leg.peer is not None and leg.peer.identity.incarnation == ours:
            self._require_apart_from_self(index, move)
        leg.waiting.append((index, move))
        leg.total_bytes += move.nbytes

    def _require_apart_from_self(self, index: int, move: Move) -> None:
        context, place = self.context, self.places[index]
        if self.key is None:
            theirs = by_id(context.caches, place)
        else:
            theirs = context.keys.side(context.keys.get(self.key), index, place)
        ours = self.sides[index]
        source, target = (ours, theirs) if self.writes else (theirs, ours)
        require_apart([(index, target, move.dst)], [(index, source, move.src)])

    def broke(self, leg: Leg, error: KVLinkError) -> None:
        self.fail(error)

    def check_theirs(self, leg: Leg, index: int, tokens: TokenRange) -> None:
        """Each stripe is checked by the peer too, but none may move if another would be refused."""
        if isinstance(cache_id := self.places[index].target, int):
            table = regions.block_table(self.places[index].table or b"", MAX_BLOCKS)
            layout = self.extent(leg, index).layout
            regions.check_blocks(cache_id, layout, table, tokens, written=self.writes)

    def advance(self) -> None:
        if not self.planned:
            if not all(self.known(leg) for leg in self.legs):
                return
            self.plan()
            self.planned = True
        for leg in self.legs:
            if leg.waiting:
                self._release(leg)
            while leg.stripes and leg.running < self.context.settings.stripes:
                index, move, lane = leg.stripes.popleft()
                leg.running += 1
                talk = functools.partial(self.talk, leg, index, move, lane == "bulk")
                then = functools.partial(self._landed, leg, move)
                broke = functools.partial(self.broke, leg)
                self.submit(Job(leg.link, lane, talk, then, broke, self.writes))
        if not any(leg.waiting or leg.running for leg in self.legs):
            self.complete()
            self.succeed(self.result())

    def transport(self) -> str:
        return "+".join(sorted({leg.peer.transport for leg in self.legs if leg.peer}))

    def submit(self, job: Job) -> None:
        self.stopwatch.change(self.context.now(), 1, 0)
        super().submit(job)

    def job_started(self, job: Job) -> None:
        self.stopwatch.change(self.context.now(), -1, job.lane != "control")

    def _release(self, leg: Leg) -> None:
        """Cut the moves whose layers are ready into stripes."""
        ready, tasks, leg.waiting = self.ready(leg), leg.waiting, []
        for index, move in tasks:
            if ready is not None:
                now = [at for at, layer in enumerate(move.src.layers) if layer in ready]
                later = [at for at, layer in enumerate(move.src.layers) if layer not in ready]
                if later:
                    leg.waiting.append((index, move.of_layers(later)))
                if not now:
                    continue
                move = move.of_layers(now)
            if move.nbytes <= self.context.settings.small_bytes:
                leg.stripes.append((index, move, "small"))
                continue
            assert leg.peer is not None
            memory = self.sides[index].cache.memory
            count = leg.peer.route.stripes(move.nbytes, memory, sending=self.writes)
            leg.stripes += [(index, stripe, "bulk") for stripe in move.split(count)]

    def stripe(self, leg: Leg, index: int, cut: Slice) -> Stripe:
        assert leg.described is not None
        place, serial, tag = self.places[index], leg.described.serial, self.tags[index]
        return Stripe(
            place,
            index,
            serial,
            tag,
            cut,
            self.id,
            leg.total_bytes,
            self.left_s(),
            self.traceparent,
        )

    def _landed(self, leg: Leg, move: Move, path: str) -> None:
        leg.running -= 1
        self.stopwatch.change(self.context.now(), 0, -1)
        leg.landed_bytes += move.nbytes
        self.nbytes += move.nbytes
        self.paths.add(path)
        self.coverage.land(move.src if self.writes else move.dst)
        self.advance()

    def peer_lost(self, peer: Peer, error: KVLinkError) -> None:
        if not self.outcome and any(leg.peer is peer and self.needs(leg) for leg in self.legs):
            self.fail(error)

    def needs(self, leg: Leg) -> bool:
        return not self.planned or leg.landed_bytes < leg.total_bytes

    def waiting_for(self) -> str:
        layers = {
            layer for leg in self.legs for _, move in leg.waiting for layer in move.src.layers
        }
        if layers and not any(leg.running for leg in self.legs):
            return f"layers {sorted(layers)!s:.200} never became ready"
        for leg in self.legs:
            if leg.described is not None and not self.known(leg):
                return f"{leg.link.address} does not expect key {self.key!r}"
        return super().waiting_for()

    def finish(self, error: KVLinkError | None) -> None:
        super().finish(error)
        for leg in self.legs:
            leg.link.transfers -= 1
            if error is None:
                leg.link.stats.add(leg.landed_bytes, self.outcome[0].seconds)
            else:
                leg.link.stats.failed += 1
            if leg.peer is not None:
                leg.peer.tickets.pop(leg.ticket, None)
        if error is not None:
            self.give_up()

    def give_up(self) -> None:
        """Tell the peers, so that they stop our stripes and wait for no more."""
        for leg in self.legs:
            if leg.peer is not None and leg.total_bytes and not leg.told:
                leg.told = True
                leg.peer.say(Word.ended, self.id)

    def known(self, leg: Leg) -> bool:
        """Whether the peer has said enough to plan with."""
        return leg.described is not None

    def plan(self) -> None:
        raise NotImplementedError

    def ready(self, leg: Leg) -> set[int] | None:
        """The source's layers that may move now. None: all."""
        raise NotImplementedError

    def talk(self, leg: Leg, index: int, move: Move, bulk: bool, entity: Entity, peer: Peer) -> str:
        """Move one stripe, and return its path. Blocks."""
        raise NotImplementedError

    def complete(self) -> None:
        """Everything has landed."""
