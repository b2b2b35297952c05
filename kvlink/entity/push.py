"""A push: send each peer our share of its regions."""

from collections.abc import Sequence
from typing import Any

from kvlink.cache import plan as plans
from kvlink.entity import flow
from kvlink.entity.entity import Entity
from kvlink.entity.link import Job, Link
from kvlink.entity.operation import Ask, FindLinks, Reply
from kvlink.entity.peer import Peer
from kvlink.entity.remote import Leg, Remote
from kvlink.entity.transfer import require_pairs
from kvlink.errors import BusyError, IncompatibleError, InvalidRequestError, KVLinkError, LinkError
from kvlink.fsm import Event
from kvlink.types import Region, TokenRange
from kvlink.wire.peer import Abandon, Claim, Described, Done, Fence, Landed, Refusal, Write

_FENCE_AGAIN_S = 0.005
_HANG_UP_S = 1.25  # longer than a server outwaits our deadline


class Push(Remote):
    kind, what = "push", "the push"
    writes = True
    _fenced = _fencing = False
    _stopped_by: float | None = None

    def begin(
        self, find: FindLinks, sources: Sequence[Region], targets: Sequence[Region], meta: bytes
    ) -> None:
        require_pairs(sources, targets)
        self.context.keys.check_meta(meta)
        self.meta = meta
        self._spans: dict[tuple[Leg, int], TokenRange] = {}
        self._shares: dict[Leg, list[Claim]] = {}
        self.connect(find, sources, targets)

    def known(self, leg: Leg) -> bool:
        """A rank with nothing to send need not wait: the others may have ended the expect."""
        described = leg.described
        if described is None or described.live:
            return described is not None
        return all(self._idle(described, index) for index in range(len(self.sides)))

    def _idle(self, last: Described, index: int) -> bool:
        """Of an expect that has ended, only the layout says anything about this request."""
        source, remapped = self.sides[index].extent, self.places[index].layers is not None
        if plans.is_empty(source):
            return True
        try:
            return bool(last.extents) and plans.never_shares(
                source.layout, last.extents[index].layout, remapped=remapped
            )
        except IncompatibleError:
            return False

    def _share(self, leg: Leg, index: int) -> plans.Plan:
        source = self.sides[index].extent
        return plans.share(source, self.extent(leg, index), self.key is not None)

    def plan(self) -> None:
        legs = [leg for leg in self.legs if leg.described and leg.described.live]
        for index, side in enumerate(self.sides):
            self.coverage.need(side.cache.layout, side.extent.held_layers, (0, 0))
            for leg in legs:
                plan = self._share(leg, index)
                side.check(plan.src_tokens, written=False)
                self.check_theirs(leg, index, plan.dst_tokens)
                self._spans[leg, index] = plan.dst_tokens
                for move in plan.moves:
                    self.assign(leg, index, move)
                    self.coverage.need_cut(move.src)
                    piece = Claim(None if self.key else self.places[index], index, move.dst)
                    self._shares.setdefault(leg, []).append(piece)
                if index == 0:
                    self.count_tokens(side, plan.src_tokens)
            told = [leg for leg in self.legs if leg.described and leg.described.extents]
            if not plans.is_empty(side.extent):
                plans.require_a_taker(side.extent, [self.extent(at, index) for at in told])
        self.coverage.seal()

    def ready(self, leg: Leg) -> set[int] | None:
        return self.gate.layers

    def talk(
        self, leg: Leg, index: int, move: plans.Move, bulk: bool, entity: Entity, peer: Peer
    ) -> str:
        side, stripe = self.sides[index], self.stripe(leg, index, move.dst)
        tokens = self._spans[leg, index] if stripe.place.tokens is None else None
        walk, ways = side.runs(move.src), peer.route.theirs if bulk else ()
        told = leg.landed_bytes or move.nbytes == leg.total_bytes
        pieces = () if told else self._shares[leg]
        share = tuple(Claim(None, index, p.cut) if p.index == index else p for p in pieces)
        entity.step(Event.request)
        try:
            confirm = flow.give(
                entity,
                peer,
                walk,
                ways,
                lambda data: Write(stripe, data, tokens, self.meta, share),
            )
            entity.send(confirm)
        except LinkError as error:
            raise entity.parting_refusal() or error from None
        entity.step(Event.wait)
        path = entity.receive(Landed).path
        entity.step(Event.done)
        return path

    def interrupt(self, job: Job, error: KVLinkError) -> None:
        """Close our half only, and hear the peer close its own: then it has stopped writing.

        An expect guards its own blocks. By id nothing else does, so we wait until a peer that
        cannot be heard must have stopped by its own clock.
        """
        assert job.entity is not None
        channel = job.entity.channel
        if job.writes and channel.error is None:
            self.context.after(
                self._patience_s(), lambda: channel.interrupt(error) if job.entity else None
            )
            self.give_up()
        channel.interrupt(error, listen=job.writes)

    def _patience_s(self) -> float:
        """What is left of the wait for a peer to stop writing."""
        if self._stopped_by is None:
            by_id_s = min(self.left_s(), self.context.settings.peer_timeout_s)
            self._stopped_by = self.context.now() + _HANG_UP_S + (0 if self.key else by_id_s)
        return self._stopped_by - self.context.now()

    def job_ended(self, job: Job, result: Any, error: KVLinkError | None) -> None:
        """A connection can end on the way, while the peer still writes. So by id, ask it."""
        broke = error is not None and job.entity is not None and not job.entity.reusable
        if broke and job.writes and self.key is None and not self._fenced:
            self._fenced = True
            self._fence(self.legs[0])
        super().job_ended(job, result, error)

    def _fence(self, leg: Leg) -> None:
        self._fencing = leg.link.peer is leg.peer and self._patience_s() > 0
        if not self._fencing:
            return

        def answered(outcome: object) -> None:
            if isinstance(outcome, BusyError | LinkError):
                self.context.after(_FENCE_AGAIN_S, lambda: self.guarded(self._fence, leg))
            else:
                self._fencing = False
                self.settle()

        self._notify(leg.link, Fence(self.id), self._patience_s(), answered)

    def busy(self) -> bool:
        return self._fencing or super().busy()

    def finish(self, error: KVLinkError | None) -> None:
        super().finish(error)
        # A push that was refused as wrong leaves the expect as it was, for a right one.
        refused = isinstance(error, IncompatibleError | InvalidRequestError) and not self.nbytes
        if error is None or refused:
            return
        for leg in self.legs:
            described = leg.described
            if self.key and described and described.serial and leg.link.peer is leg.peer:
                notice = Abandon(self.key, described.serial, Refusal.of(error))
                self._notify(leg.link, notice, self.context.settings.peer_timeout_s, lambda _: None)

    def _notify(self, link: Link, notice: Abandon | Fence, timeout_s: float, reply: Reply) -> None:
        """As an operation of its own, which this one's failure does not stop."""
        ask = Ask(self.context, timeout_s, reply)
        ask.use(link)
        ask.guarded(ask.each, lambda entity, _: entity.ask(notice, Done), lambda _: None)
