"""A pull: gather our regions from one peer or a group, and then tell them all.

A pull by key from one peer asks with a Fetch, which brings small KV back in the same round trip.
Any other asks each peer for a description, plans, and reads the plan's stripes side by side.
"""

from collections.abc import Sequence

from kvlink.cache import plan as plans
from kvlink.cache.overlaps import require_apart
from kvlink.cache.plan import Move
from kvlink.cache.runs import Runs
from kvlink.errors import DeadlineError, KVLinkError, LinkError, NotFoundError
from kvlink.link.heartbeat import Word
from kvlink.runtime.channel import Channel
from kvlink.transfer.leg import Leg
from kvlink.transfer.operation import OperationJob, Phase, Tell
from kvlink.transfer.transfer import StripeJob, Transfer
from kvlink.transport import Route
from kvlink.wire import control
from kvlink.wire.peer import Consume, Described, Fetch, Fetched, Message, Read

_WHY_S = 0.5
_FETCH_VERSION = 2
_MOST_FETCHED_REGIONS = 64  # the peer plans them under its lock


class Pull(Transfer):
    kind = "pull"
    call: control.Pull

    def begin(self) -> None:
        self.ours = self.hold(self.call.targets)
        self.connect(self.call.peers, self.call.sources, write=False, wait=self.call.wait)
        alone = len(self.legs) == 1 and len(self.ours) <= _MOST_FETCHED_REGIONS
        if alone and self.account.key is not None and self.gate.is_open:
            self.legs[0].ask(FetchJob(self.legs[0]))
        else:
            self.describe()

    def plan(self) -> None:
        described = [leg.described for leg in self.legs if leg.described]
        for index, region in enumerate(self.ours):
            plan = plans.gather(tuple(said.extents[index] for said in described), region.extent)
            region.check(plan.dst_tokens, written=True)
            self.check_theirs(self.legs[0], index, plan.src_tokens)
            self.coverage.need(region.cache.layout, plan.dst_layers, plan.dst_tokens)
            for move in plan.moves:
                self.assign(self.legs[move.peer], index, move)
            if index == 0:
                self.count_tokens(region, plan.dst_tokens)
        if len(self.ours) > 1:
            moves = [move for leg in self.legs for move in leg.waiting]
            require_apart([(move.region, self.ours[move.region], move.dst) for move in moves])
        self.coverage.seal()
        self.account.meta = next((said.meta for said in described if said.meta), b"")
        self.planned = True

    def ready(self, leg: Leg) -> set[int] | None:
        assert leg.described is not None
        if not self.gate.is_open:  # our own device is still using the destination
            return set()
        return None if leg.described.ready is None else set(leg.described.ready)

    def stripe_job(self, leg: Leg, move: Move) -> StripeJob:
        return ReadJob(leg, move)

    def notice(self, serial: int) -> Consume | None:
        """What tells a source that our rank has all that it needs."""
        if self.account.key is None or not self.call.consume:
            return None
        shards = [shard for region in self.ours if (shard := region.cache.layout.shard)]
        shard = max(shards, key=lambda s: s.tp_size * s.pp_size, default=None)
        group = (shard.tp_size, shard.pp_size) if shard else (1, 1)
        rank = (shard.tp_rank, shard.pp_rank) if shard else (0, 0)
        return Consume(self.account.key, serial, group, rank)

    def complete(self) -> None:
        """Tell every source, read or not. One that does not hear it lets its lease expire."""
        for leg in self.legs:
            if leg.linked and leg.described and (notice := self.notice(leg.described.serial)):
                self.submit(ConsumeJob(self, leg, notice))
        self.succeed()

    def broke(self, leg: Leg, error: KVLinkError) -> None:
        """A source cuts its readers off when their key ends. Ask whether that is what happened."""
        if self.phase is not Phase.running or not isinstance(error, LinkError):
            return
        if self.account.key is None or leg.described is None or not leg.linked:
            return
        ask = _Why.on(self.link_table, leg.link, leg.question_now(), _WHY_S)

        def answered() -> None:
            if isinstance(ask.outcome, NotFoundError | DeadlineError) and ask.left_s():
                self.outcome = ask.outcome
            self.pending -= 1
            self.review()

        self.pending += 1
        ask.ended.then(answered)
        ask.start()


class _Why(Tell):
    expects = Described


class FetchJob(OperationJob):
    """Its answer is the KV, or else a description of the key."""

    operation: Pull
    expects, priority = Described, "small"

    def __init__(self, leg: Leg) -> None:
        super().__init__(leg.transfer, leg.link)
        self.leg, self._fetched = leg, False

    def started(self, route: Route, channel: Channel) -> None:
        super().started(route, channel)
        self.leg.asked(route)
        self.leg.engaged = True

    def request(self, route: Route, channel: Channel) -> Message:
        pull, question = self.operation, self.leg.question_now()
        if channel.version < _FETCH_VERSION:
            return question
        into = tuple(region.extent for region in pull.ours)
        return Fetch(question, into, pull.settings.small_bytes, question.transfer, pull.notice(0))

    def runs(self, header: Message | None) -> Sequence[Runs]:
        assert isinstance(header, Fetched) and self.channel is not None
        pull, leg, self._fetched = self.operation, self.leg, True
        with pull.runtime.lock:
            self.channel.check()
            if not header.described.live or header.described.ready is not None:
                raise LinkError(f"{leg.link.address} sent KV that it says is not ready")
            leg.learn(header.described)
            pull.plan()
            self._moves, leg.waiting, leg.running = leg.waiting, [], 1
            leg.account.change(pull.runtime.now(), moving=1)
        return [pull.ours[move.region].runs(move.dst) for move in self._moves]

    def done(self, reply: Message, path: str) -> None:
        pull, leg = self.operation, self.leg
        leg.engaged = False
        if isinstance(reply, Described):
            leg.learn(reply)
            pull.advance()
            return
        for move in self._moves:
            pull.landed(leg, move, path)
        if pull.call.consume and leg.linked:
            leg.link.say(Word.consumed, leg.question.transfer)
        pull.succeed()

    def failed(self, error: KVLinkError, *, broken: bool) -> None:
        self.leg.engaged = broken or self._fetched
        self.operation.broke(self.leg, error)
        super().failed(error, broken=broken)


class ReadJob(StripeJob):
    operation: Pull
    _runs: Sequence[Runs] = ()

    def request(self, route: Route, channel: Channel) -> Message:
        return Read(self.leg.stripe(self.move), route.ours if self.move.bulk else ())

    def runs(self, header: Message | None) -> Sequence[Runs]:
        self._runs = self._runs or [self.operation.ours[self.move.region].runs(self.move.dst)]
        return self._runs

    def failed(self, error: KVLinkError, *, broken: bool) -> None:
        self.operation.broke(self.leg, error)
        super().failed(error, broken=broken)


class ConsumeJob(OperationJob):
    """The pull has succeeded, whatever comes of this."""

    def __init__(self, pull: Pull, leg: Leg, notice: Consume) -> None:
        super().__init__(pull, leg.link)
        self._notice = notice

    def request(self, route: Route, channel: Channel) -> Message:
        return self._notice

    def failed(self, error: KVLinkError, *, broken: bool) -> None:
        self._leave()
