"""A transfer's dealings with one peer: what the peer holds, and what is still to move."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from kvlink.cache.plan import Move
from kvlink.cache.progress import Account
from kvlink.cache.region import LocalRegion, extent_of
from kvlink.errors import LinkError
from kvlink.link.heartbeat import Word
from kvlink.link.outbound import Outbound
from kvlink.runtime.channel import Channel
from kvlink.transfer.operation import Operation, OperationJob
from kvlink.transport import Route
from kvlink.types import Region
from kvlink.wire.peer import Describe, Described, Message, Stripe

_REMEMBERED_LAYOUTS = 1024


class Leg:
    def __init__(
        self, transfer: Operation[Any], account: Account, link: Outbound, question: Describe
    ) -> None:
        self.transfer, self.account, self.link, self.question = transfer, account, link, question
        self.route: Route | None = None  # the life of the link that answered; no other will do
        self.described: Described | None = None
        self.waiting: list[Move] = []  # for their layers to be ready
        self.stripes: deque[Move] = deque()
        self.running = self.total_bytes = self.landed_bytes = 0
        self.engaged = False  # the peer may be waiting for more of this transfer
        self._asking = self._stale = False  # stale: the key changed while we were asking

    @property
    def linked(self) -> bool:
        return self.route is not None and self.route is self.link.route

    def recall(self) -> bool:
        """Cache ids never repeat and layouts never change, so a peer is asked about one once."""
        if self.account.key is not None or not self.link.is_up():
            return False
        extents, devices = [], []
        for region, tag in zip(self.question.regions, self.question.tags, strict=True):
            if (known := self.link.layouts.get((int(region._target), tag))) is None:
                return False
            extents.append(extent_of(known[0], region))
            devices.append(known[1])
        self.route = self.link.route
        self.described = Described(tuple(extents), devices=tuple(devices))
        return True

    def submit(self, job: OperationJob) -> None:
        """Its time in line goes to the transfer's account."""
        self.account.change(self.link.runtime.now(), queued=1)
        self.transfer.submit(job)

    def ask(self, job: OperationJob) -> None:
        """Submit a job whose answer describes what the peer holds."""
        self._asking, self._stale = True, False
        self.submit(job)

    def asked(self, route: Route) -> None:
        """That job has left the line."""
        self.account.change(self.link.runtime.now(), queued=-1)
        self.route = self.route or route
        if self.account.key is not None:
            self.link.watchers[self.question.transfer] = self.changed

    def question_now(self) -> Describe:
        regions, serial = self.question.regions, self.described.serial if self.described else 0
        if self.account.key is None:  # only the layout is asked for
            regions = tuple(Region(region._target) for region in regions)
        left_s = self.transfer.left_s()
        return replace(self.question, regions=regions, serial=serial, timeout_s=left_s)

    def changed(self) -> None:
        if self._asking:
            self._stale = True
        else:
            self.transfer.attempt(self.ask, DescribeJob(self))

    def learn(self, described: Described) -> None:
        link, question = self.link, self.question
        if not self.linked:
            raise LinkError(str(link.error or f"the link to {link.address} was lost"))
        if not described.live and not (self.account.key and (question.write or question.wait)):
            raise LinkError(f"{link.address} described an expect, which was not asked for")
        if len(described.extents) != len(question.regions) and (
            described.live or described.extents
        ):
            raise LinkError(f"{link.address} described other regions than were asked for")
        self._asking, self.described = False, described
        self.account.key_traceparent = self.account.key_traceparent or described.traceparent
        if self.account.key is None:
            if len(link.layouts) > _REMEMBERED_LAYOUTS:
                link.layouts.clear()
            for at, extent in enumerate(described.extents):
                named = int(question.regions[at]._target), question.tags[at]
                link.layouts[named] = extent.layout, described.device(at)
            self.recall()
        elif described.live and described.ready is None:
            link.watchers.pop(question.transfer, None)
        elif self._stale:
            self.ask(DescribeJob(self))
        elif link.heartbeat is not None:
            link.heartbeat.listen()

    def make_stripes(self, ready: set[int] | None, ours: Sequence[LocalRegion]) -> None:
        """Of the moves whose source layers are `ready`. None: all are."""
        assert self.route is not None and self.described is not None
        moves, self.waiting, self.engaged = self.waiting, [], True
        for move in moves:
            if ready is not None:
                now = [at for at, layer in enumerate(move.src.layers) if layer in ready]
                later = [at for at, layer in enumerate(move.src.layers) if layer not in ready]
                if later:
                    self.waiting.append(move.of_layers(later))
                if not now:
                    continue
                move = move.of_layers(now)
            if move.nbytes <= self.link.settings.small_bytes:
                self.stripes.append(move)
                continue
            memory, theirs = ours[move.region].cache.memory, self.described.device(move.region)
            move = move._replace(bulk=True)
            self.stripes += self.route.stripes(move, memory, theirs, sending=self.question.write)

    def stripe(self, move: Move) -> Stripe:
        """The peer's side of a move."""
        assert self.described is not None
        index, theirs = move.region, move.dst if self.question.write else move.src
        asked, serial, left_s = self.question, self.described.serial, self.transfer.left_s()
        where = asked.regions[index], index, serial, asked.tags[index], theirs
        return Stripe(*where, asked.transfer, self.total_bytes, left_s, asked.traceparent)

    def give_up(self) -> None:
        """Tell the peer, so that it stops our stripes and waits for no more."""
        if self.engaged and self.linked:
            self.engaged = False
            self.link.say(Word.ended, self.question.transfer)


class DescribeJob(OperationJob):
    expects = Described

    def __init__(self, leg: Leg) -> None:
        super().__init__(leg.transfer, leg.link)
        self.leg = leg

    def started(self, route: Route, channel: Channel) -> None:
        super().started(route, channel)
        self.leg.asked(route)

    def request(self, route: Route, channel: Channel) -> Message:
        return self.leg.question_now()

    def done(self, reply: Message, path: str) -> None:
        assert isinstance(reply, Described)
        self.leg.learn(reply)
        self.operation.advance()
