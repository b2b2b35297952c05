"""A pull: gather our regions from one peer or a group, then tell them all."""

from collections.abc import Sequence

from kvlink.cache import plan as plans
from kvlink.cache.overlaps import require_apart
from kvlink.entity import flow
from kvlink.entity.entity import Entity
from kvlink.entity.link import Job, Link
from kvlink.entity.operation import FindLinks
from kvlink.entity.peer import Peer
from kvlink.entity.remote import Leg, Remote
from kvlink.entity.transfer import require_pairs
from kvlink.errors import DeadlineError, KVLinkError, LinkError, NotFoundError
from kvlink.fsm import Event
from kvlink.types import Region
from kvlink.wire.peer import Consume, Data, Describe, Described, Done, Read

_WHY_S = 0.5


class Pull(Remote):
    kind, what = "pull", "the pull"
    writes = False

    def begin(
        self, find: FindLinks, sources: Sequence[Region], targets: Sequence[Region], consume: bool
    ) -> None:
        require_pairs(sources, targets)
        self._consume = consume
        self.connect(find, targets, sources)

    def plan(self) -> None:
        for index, side in enumerate(self.sides):
            sources = tuple(self.extent(leg, index) for leg in self.legs)
            plan = plans.gather(sources, side.extent)
            side.check(plan.dst_tokens, written=True)
            self.check_theirs(self.legs[0], index, plan.src_tokens)
            self.coverage.need(side.cache.layout, plan.dst_layers, plan.dst_tokens)
            for move in plan.moves:
                self.assign(self.legs[move.peer], index, move)
            if index == 0:
                self.count_tokens(side, plan.dst_tokens)
        require_apart(
            [(i, self.sides[i], move.dst) for leg in self.legs for i, move in leg.waiting]
        )
        self.coverage.seal()
        for leg in reversed(self.legs):
            self.meta = (leg.described and leg.described.meta) or self.meta

    def ready(self, leg: Leg) -> set[int] | None:
        assert leg.described is not None
        if self.gate.layers is not None:  # our own device is still using the destination
            return set()
        return None if leg.described.ready is None else set(leg.described.ready)

    def talk(
        self, leg: Leg, index: int, move: plans.Move, bulk: bool, entity: Entity, peer: Peer
    ) -> str:
        entity.step(Event.request)
        paths = peer.route.readable(self.sides[index].cache.memory) if bulk else ()
        entity.send(Read(self.stripe(leg, index, move.src), paths))
        entity.step(Event.wait)
        side = self.sides[index]
        walk = side.runs(move.dst)  # while the peer works out its own
        path = flow.take(entity, peer, walk, entity.receive(Data), entity.channel.check)
        entity.step(Event.done)
        return path

    def broke(self, leg: Leg, error: KVLinkError) -> None:
        """A source cuts its readers when their key ends. Ask whether that is what happened."""
        first = not self.outcome
        self.fail(error)
        if not (first and self.key and isinstance(error, LinkError) and leg.link.peer is leg.peer):
            return
        assert leg.described is not None
        request = Describe(self.places, self.tags, False, leg.described.serial, leg.ticket, 0)

        def refused(cause: KVLinkError) -> None:
            if isinstance(cause, NotFoundError | DeadlineError):
                self.outcome = [cause]

        def talk(entity: Entity, peer: Peer) -> None:
            entity.ask(request, Described)

        def give_up() -> None:
            self.spared = None
            self.fail(error)

        self.spared = Job(leg.link, "control", talk, lambda _: None, refused)
        self.submit(self.spared)
        self.context.after(_WHY_S, give_up)

    def complete(self) -> None:
        """Tell every source, read or not. One that does not hear it lets its lease expire."""
        if self.key is None or not self._consume:
            return
        shards = [shard for side in self.sides if (shard := side.cache.layout.shard)]
        shard = max(shards, key=lambda s: s.tp_size * s.pp_size, default=None)
        group = (shard.tp_size, shard.pp_size) if shard else (1, 1)
        rank = (shard.tp_rank, shard.pp_rank) if shard else (0, 0)
        for leg in self.legs:
            assert leg.described is not None
            if leg.link.peer is leg.peer:
                self._tell(leg.link, Consume(self.key, leg.described.serial, group, rank))

    def _tell(self, link: Link, notice: Consume) -> None:
        def talk(entity: Entity, peer: Peer) -> None:
            entity.ask(notice, Done)

        self.submit(Job(link, "control", talk, lambda _: None, lambda _: None))
