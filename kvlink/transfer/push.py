"""A push: send each peer our share of its regions."""

from collections.abc import Sequence
from typing import ClassVar

from kvlink.cache import plan as plans
from kvlink.cache.key_table import Keys
from kvlink.cache.manager import CacheManager
from kvlink.cache.plan import Move
from kvlink.cache.progress import Kind
from kvlink.cache.runs import Runs
from kvlink.errors import BusyError, IncompatibleError, InvalidRequestError, KVLinkError, LinkError
from kvlink.link.table import LinkTable
from kvlink.runtime.channel import Channel
from kvlink.transfer.leg import Leg
from kvlink.transfer.operation import Tell
from kvlink.transfer.transfer import StripeJob, Transfer
from kvlink.transport import Route
from kvlink.types import TokenRange
from kvlink.wire import control
from kvlink.wire.peer import Abandon, Claim, Data, Described, Fence, Landed, Message, Refusal, Write

_FENCE_AGAIN_S = 0.005
_HANG_UP_S = 1.25  # longer than a server outwaits our deadline


class Push(Transfer):
    kind: ClassVar[Kind] = "push"
    call: control.Push

    def __init__(self, links: LinkTable, caches: CacheManager, keys: Keys, call: control.Push):
        super().__init__(links, caches, keys, call)
        self.account.meta = call.meta
        self.tokens: dict[tuple[str, int], TokenRange] = {}  # at each peer, by region
        self.shares: dict[str, list[Claim]] = {}
        self.fenced = False
        self._stopped_by: float | None = None

    def begin(self) -> None:
        self.keys.check_meta(self.call.meta)
        self.ours = self.hold(self.call.sources)
        self.connect(self.call.peers, self.call.targets, write=True)
        self.describe()

    def known(self, leg: Leg) -> bool:
        """A rank with nothing to send need not wait: the others may have ended the expect."""
        said = leg.described
        if said is None or said.live:
            return said is not None
        return all(self._idle(said, index) for index in range(len(self.ours)))

    def _idle(self, last: Described, index: int) -> bool:
        """Of an expect that has ended, only the layout says anything about this request."""
        source, remapped = self.ours[index].extent, self.call.targets[index]._layers is not None
        if plans.is_empty(source):
            return True
        try:
            return bool(last.extents) and plans.never_shares(
                source.layout, last.extents[index].layout, remapped=remapped
            )
        except IncompatibleError:
            return False

    def plan(self) -> None:
        told = [
            (leg, leg.described) for leg in self.legs if leg.described and leg.described.extents
        ]
        keyed = self.account.key is not None
        for index, region in enumerate(self.ours):
            self.coverage.need(region.cache.layout, region.extent.held_layers, (0, 0))
            for leg, said in (pair for pair in told if pair[1].live):
                plan = plans.share(region.extent, said.extents[index], keyed)
                region.check(plan.src_tokens, written=False)
                self.check_theirs(leg, index, plan.dst_tokens)
                self.tokens[leg.link.address, index] = plan.dst_tokens
                for move in plan.moves:
                    self.assign(leg, index, move)
                    self.coverage.need_slice(move.src)
                    claim = Claim(None if keyed else self.call.targets[index], index, move.dst)
                    self.shares.setdefault(leg.link.address, []).append(claim)
                if index == 0:
                    self.count_tokens(region, plan.src_tokens)
            if not plans.is_empty(region.extent):
                plans.require_a_taker(region.extent, [said.extents[index] for _, said in told])
        self.coverage.seal()
        self.planned = True

    def stripe_job(self, leg: Leg, move: Move) -> StripeJob:
        return WriteJob(leg, move)

    def patience_s(self) -> float:
        """What is left of the wait for a peer to stop writing.

        An expect guards its own blocks. By id nothing else does, so we wait until a peer that
        cannot be heard must have stopped by its own clock.
        """
        if self._stopped_by is None:
            by_id_s = 0 if self.account.key else min(self.left_s(), self.settings.peer_timeout_s)
            self._stopped_by = self.runtime.now() + _HANG_UP_S + by_id_s
        return self._stopped_by - self.runtime.now()

    def fence(self, leg: Leg) -> None:
        """Ask the peer until it says that it has stopped writing. It counts as `pending`."""
        if not leg.linked or self.patience_s() <= 0:
            self._fenced_off()
            return
        ask = Tell.on(self.link_table, leg.link, Fence(leg.question.transfer), self.patience_s())

        def answered() -> None:
            if isinstance(ask.outcome, BusyError | LinkError):
                self.runtime.after(_FENCE_AGAIN_S, lambda: self.fence(leg))
            else:
                self._fenced_off()

        ask.ended.then(answered)
        ask.start()

    def _fenced_off(self) -> None:
        self.pending -= 1
        self.review()

    def finish(self, error: KVLinkError | None) -> None:
        super().finish(error)
        key, wrong = self.account.key, isinstance(error, IncompatibleError | InvalidRequestError)
        # A push that was refused as wrong leaves the expect as it was, for a right one.
        if error is None or key is None or (wrong and not self.account.nbytes):
            return
        for leg in self.legs:
            if leg.described and leg.described.serial and leg.linked:
                notice = Abandon(key, leg.described.serial, Refusal.of(error))
                Tell.on(self.link_table, leg.link, notice, self.settings.peer_timeout_s).start()


class WriteJob(StripeJob):
    operation: Push
    expects, pushes = Landed, True

    def runs(self, header: Message | None) -> Sequence[Runs]:
        return [self.operation.ours[self.move.region].runs(self.move.src)]

    def paths(self, route: Route) -> Sequence[str]:
        return route.theirs if self.move.bulk else ()

    def header(self, data: Data) -> Message:
        push, leg, move, index = self.operation, self.leg, self.move, self.move.region
        stripe = leg.stripe(move)
        tokens = push.tokens[leg.link.address, index] if stripe.region._tokens is None else None
        told = leg.landed_bytes or move.nbytes == leg.total_bytes
        claims = () if told else push.shares[leg.link.address]
        share = tuple(Claim(None, index, c.slice) if c.index == index else c for c in claims)
        return Write(stripe, data, tokens, push.account.meta, share)

    def interrupt(self, channel: Channel, error: KVLinkError) -> None:
        """Close our half only, and hear the peer close its own: then it has stopped writing."""
        if channel.error is None:
            patience_s = self.operation.patience_s()
            self.link.runtime.after(patience_s, lambda: self._stop_listening(error))
            for leg in self.operation.legs:
                leg.give_up()
        channel.interrupt(error, listen=True)

    def _stop_listening(self, error: KVLinkError) -> None:
        if self.channel is not None:
            self.channel.interrupt(error)

    def failed(self, error: KVLinkError, *, broken: bool) -> None:
        """A connection can end on the way, while the peer still writes. So by id, ask it."""
        push = self.operation
        if broken and push.account.key is None and not push.fenced:
            push.fenced, push.pending = True, push.pending + 1
            push.fence(self.leg)
        super().failed(error, broken=broken)
