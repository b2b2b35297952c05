"""What pulls, pushes and copies share: holds on our caches, a leg for each peer, and an account."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from kvlink.cache.holds import Hold
from kvlink.cache.key_table import Keys
from kvlink.cache.manager import CacheManager
from kvlink.cache.overlaps import require_apart
from kvlink.cache.plan import Move
from kvlink.cache.progress import Account, Coverage, Gate, Kind
from kvlink.cache.region import LocalRegion, block_table, by_id, check_blocks
from kvlink.errors import BusyError, InvalidRequestError, KVLinkError
from kvlink.link.table import LinkTable
from kvlink.runtime.channel import Channel
from kvlink.transfer.leg import DescribeJob, Leg
from kvlink.transfer.operation import Operation, OperationJob, Phase
from kvlink.transport import Route
from kvlink.types import MAX_BLOCKS, Region, TokenRange, TransferResult
from kvlink.wire import control
from kvlink.wire.peer import Describe, Message


class Transfer(Operation[TransferResult]):
    kind: ClassVar[Kind]

    def __init__(
        self, links: LinkTable, caches: CacheManager, keys: Keys, call: control.Transfer
    ) -> None:
        super().__init__(links.runtime, call.timeout_s)
        self.link_table, self.settings, self.caches, self.keys = links, links.settings, caches, keys
        self.call, self.what = call, f"the {self.kind}"
        self.account = Account(self.kind, self.started, traceparent=call.traceparent)
        self.gate, self.coverage = Gate(shut=call.gated), Coverage()
        self.ours: list[LocalRegion] = []
        self.legs: list[Leg] = []
        self.planned = False
        self._holds: list[Hold] = []

    def hold(self, regions: Sequence[Region]) -> list[LocalRegion]:
        sources, targets = len(self.call.sources), len(self.call.targets)
        if not sources == targets > 0:
            raise InvalidRequestError(
                f"regions pair by position, but there are {sources} sources "
                f"and {targets} destinations"
            )
        found = [by_id(self.caches, region) for region in regions]
        self._holds += [region.cache.hold(self.fail) for region in found]
        return found

    def connect(
        self, peers: control.PeerRefs, theirs: Sequence[Region], *, write: bool, wait: bool = False
    ) -> None:
        """Make a leg for each peer."""
        name = theirs[0]._target
        self.account.key = key = name if isinstance(name, str) else None
        for peer in peers:
            self.use(self.link_table.to(peer.address, on_demand=peer.on_demand))
        self.account.peers = [link.address for link in self.links]
        for region in theirs:
            if (region._target if isinstance(region._target, str) else None) != key:
                raise InvalidRequestError(
                    "a list of a peer's regions names one key, or only cache ids"
                )
            if region._table is not None:
                block_table(region._table, self.settings.max_region_blocks)
        if key is not None:
            self.keys.check_name(key)
        elif len(peers) > 1:
            raise InvalidRequestError("a cache id names one peer's cache: use a key for a group")
        for link in self.links:
            if link.running >= (most := self.settings.max_queued_transfers):
                raise BusyError(f"the link to {link.address} is at max_queued_transfers ({most})")
        tags, trace = tuple(region.cache.tag for region in self.ours), self.account.traceparent
        question = Describe(
            tuple(theirs), tags, write, 0, self.link_table.entities.new_id(), 0.0, trace, wait
        )
        for link in self.links:
            link.transfers += 1
            self.legs.append(Leg(self, self.account, link, question))

    def describe(self) -> None:
        for leg in self.legs:
            if not leg.recall():
                leg.ask(DescribeJob(leg))
        self.advance()

    def open(self, layers: Iterable[int] | None) -> None:
        """These of our layers, or all, may now be touched."""
        self.gate.open(layers)
        self.attempt(self.advance)

    def advance(self) -> None:
        if not self.planned:
            if not all(map(self.known, self.legs)):
                return
            self.plan()
        for leg in self.legs:
            if leg.waiting:
                leg.make_stripes(self.ready(leg), self.ours)
            while leg.stripes and leg.running < self.settings.stripes:
                leg.submit(self.stripe_job(leg, leg.stripes.popleft()))
        if not any(leg.waiting or leg.running for leg in self.legs):
            self.complete()

    def known(self, leg: Leg) -> bool:
        """Whether the peer has said enough to plan with."""
        return leg.described is not None and leg.described.live

    def plan(self) -> None:
        """Give each leg its moves, and set `planned`."""
        raise NotImplementedError

    def ready(self, leg: Leg) -> set[int] | None:
        """The source's layers that may move now. None: all."""
        return self.gate.layers

    def stripe_job(self, leg: Leg, move: Move) -> "StripeJob":
        raise NotImplementedError

    def assign(self, leg: Leg, index: int, move: Move) -> None:
        if leg.link.identity.incarnation == self.link_table.entities.identity.incarnation:
            named, ours = leg.question.regions[index], self.ours[index]
            if (key := self.account.key) is None:
                theirs = by_id(self.caches, named)
            else:
                theirs = self.keys.region(self.keys.get(key), index, named)
            source, target = (ours, theirs) if leg.question.write else (theirs, ours)
            require_apart([(index, target, move.dst)], [(index, source, move.src)])
        leg.waiting.append(move._replace(region=index))
        leg.total_bytes += move.nbytes

    def check_theirs(self, leg: Leg, index: int, tokens: TokenRange) -> None:
        """Each stripe is checked by the peer too, but none may move if another would be refused."""
        named, written = leg.question.regions[index], leg.question.write
        if isinstance(named._target, int) and leg.described is not None:
            layout = leg.described.extents[index].layout
            table = block_table(named._table or b"", MAX_BLOCKS)
            check_blocks(named._target, layout, table, tokens, written=written)

    def count_tokens(self, region: LocalRegion, tokens: TokenRange) -> None:
        if region.cache.layout.block_size is not None:
            self.account.tokens = tokens[1] - tokens[0]

    def landed(self, leg: Leg, move: Move, path: str) -> None:
        leg.landed_bytes += move.nbytes
        self.account.landed(move.nbytes, path)
        self.coverage.land(move.src if leg.question.write else move.dst)

    def complete(self) -> None:
        """Everything has landed."""
        self.succeed()

    def succeed(self) -> None:
        self._close_account()
        self.decide(self.account.result())

    def _close_account(self) -> None:
        if transports := {leg.route.transport for leg in self.legs if leg.route}:
            self.account.transport = "+".join(sorted(transports))
        self.account.change(self.runtime.now())

    def link_lost(self, route: Route, error: KVLinkError) -> None:
        for leg in self.legs if self.phase is Phase.running else ():
            if leg.route is route and (not self.planned or leg.landed_bytes < leg.total_bytes):
                self.fail(error)

    def waiting_for(self) -> str:
        layers = {at for leg in self.legs for move in leg.waiting for at in move.src.layers}
        if layers and not any(leg.running for leg in self.legs):
            return f"layers {sorted(layers)!s:.200} never became ready"
        for leg in self.legs:
            if leg.described is not None and not self.known(leg):
                lacks = "does not expect" if leg.question.write else "has not published"
                return f"{leg.link.address} {lacks} key {self.account.key!r}"
        return super().waiting_for()

    def finish(self, error: KVLinkError | None) -> None:
        if error is not None:
            self._close_account()
        self.coverage.end(error)
        self.link_table.observer.transfer_ended(self.account, error)
        for leg in self.legs:
            leg.link.transfers -= 1
            leg.link.watchers.pop(leg.question.transfer, None)
            if error is None:
                leg.link.stats.add(leg.landed_bytes, self.account.seconds)
            else:
                leg.link.stats.failed += 1
                leg.give_up()

    def let_go(self) -> None:
        for hold in self._holds:
            hold.drop()
        self.legs = []  # which refer back to it
        super().let_go()


class StripeJob(OperationJob):
    operation: Transfer

    def __init__(self, leg: Leg, move: Move) -> None:
        super().__init__(leg.transfer, leg.link)
        self.leg, self.move, self.size = leg, move, leg.total_bytes
        self.priority = "bulk" if move.bulk else "small"
        leg.running += 1

    def started(self, route: Route, channel: Channel) -> None:
        super().started(route, channel)
        self.leg.account.change(self.link.runtime.now(), queued=-1, moving=1)

    def done(self, reply: Message, path: str) -> None:
        self.leg.running -= 1
        self.leg.account.change(self.link.runtime.now(), moving=-1)
        self.operation.landed(self.leg, self.move, path)
        self.operation.advance()
