"""A link that a peer made to us, and the transfers that the peer is in the middle of."""

from dataclasses import dataclass, field

from kvlink.cache.key_table import Keys
from kvlink.cache.keys import Expect, Key
from kvlink.cache.progress import Account
from kvlink.entity.entity import Entity
from kvlink.entity.table import EntityTable
from kvlink.errors import BusyError, DeadlineError, KVLinkError, LinkError, printable
from kvlink.fsm.entity import State as EntityState
from kvlink.fsm.link import State
from kvlink.link.base import Link, Observer
from kvlink.link.heartbeat import Word
from kvlink.transport import Route
from kvlink.wire.peer import Consume, Identity

_LATE_STRIPES_S = 10.0  # a failed transfer is remembered this long, to refuse the rest of it
_ABANDON_S = 1.5
_MAX_SERVED = 1 << 16


@dataclass(slots=True, eq=False)
class Served:
    """One of the peer's transfers."""

    id: int
    account: Account
    deadline: float
    total_bytes: int = 0
    expect: Expect | None = None  # which cannot be covered without the rest of this transfer
    admitted: bool = False  # a push's whole share has been checked
    failed: KVLinkError | None = None
    given_up: bool = False  # by the peer
    stripes: int = 0  # that are running
    caches: set[int] = field(default_factory=set)  # that it has been admitted to


class Inbound(Link):
    direction = "in"

    def __init__(
        self,
        entity_table: EntityTable,
        observer: Observer,
        keys: Keys,
        peer: Identity,
        route: Route,
    ) -> None:
        super().__init__(entity_table, observer, printable(peer.address), State.Up)
        self._keys, self.identity, self.route = keys, peer, route
        self._listening = False
        self.watched: set[tuple[str, int]] = set()  # our keys that it waits on, with its transfers
        self.unconsumed: dict[int, Consume] = {}  # by Fetch, until we hear how that ended
        self._adopted: set[Key] = set()
        self._served: dict[int, Served] = {}
        self._stripes: dict[Entity, int] = {}  # with their transfer, even while they are refused

    def serve(self, entity: Entity, new: Served) -> Served:
        """The transfer that `entity` has got a stripe of, which is `new` if this is its first."""
        self._stripes[entity] = new.id
        served = self._served.get(new.id)
        if served is not None and served.failed:
            if served.given_up:  # so its pusher waits for our hang-up, and not for a refusal
                entity.channel.interrupt(served.failed)
            raise served.failed.with_traceback(None)
        if served is None:
            if self.state is not State.Up:
                raise LinkError("the peer is unlinking")
            if len(self._served) + len(self.unconsumed) >= _MAX_SERVED:
                raise BusyError(f"the link has {_MAX_SERVED} unfinished or just failed transfers")
            served = self._served[new.id] = new
            served.account.peers, served.account.transport = (self.address,), entity.route.transport
        if not self._listening and self.heartbeat is not None:
            self._listening = True
            self.heartbeat.listen()
        return served

    def adopt(self, key: Key) -> None:
        """A key that only this peer will use ends with the link."""
        self._adopted.add(key)
        key.ended.then(lambda: self._adopted.remove(key))
        if self.route is None:
            self._keys.release(key)

    def transfers(self) -> list[Served]:
        """Those that have begun and not ended, whether or not a stripe is moving."""
        return [served for served in self._served.values() if served.stripes or not served.failed]

    @property
    def awaits_news(self) -> bool:
        return self._listening

    @property
    def running(self) -> int:
        return len(self.transfers())

    def moved(self, served: Served, nbytes: int) -> None:
        account = served.account
        account.nbytes += nbytes
        if account.nbytes >= served.total_bytes and not served.failed:
            self._served.pop(served.id, None)
            account.change(self.runtime.now())
            self.stats.add(account.nbytes, account.seconds)
            self.observer.transfer_ended(account, None)

    def fail(self, served: Served, error: KVLinkError) -> None:
        self.unconsumed.pop(served.id, None)
        if served.expect is not None:
            expect, served.expect = served.expect, None
            self._keys.close(expect, error)
        if not served.failed:
            served.failed, served.deadline = error, self.runtime.now() + _LATE_STRIPES_S
            served.account.change(self.runtime.now())
            self.stats.failed += 1
            self.observer.transfer_ended(served.account, error)

    def stop(self, served: Served, error: KVLinkError) -> None:
        self.fail(served, error)
        for entity, transfer in self._stripes.items():
            # One that has only its last message left to send may already serve another.
            if transfer == served.id and (entity.job or entity.state is EntityState.ReceiveRefused):
                entity.channel.interrupt(error)

    def given_up(self, transfer: int) -> bool:
        """The peer wants no more of a transfer. True once none of its stripes runs."""
        error, now = LinkError(f"{self.address} gave up its transfer"), self.runtime.now()
        served = self._served.get(transfer)
        if served is None:  # its first stripe may still be on the way
            served = Served(
                transfer, Account("served_push", now), now + _LATE_STRIPES_S, failed=error
            )
            if len(self._served) < _MAX_SERVED:
                self._served[transfer] = served
        expect, served.expect, served.given_up = served.expect, None, True
        if expect is not None:  # an Abandon follows with the cause, unless it is lost
            self.runtime.after(_ABANDON_S, lambda: self._keys.close(expect, error))
        self.stop(served, error)
        return not served.stripes

    def heard(self, word: int, value: int) -> None:
        if word == Word.consumed and (notice := self.unconsumed.pop(value, None)):
            try:
                self._keys.consume(notice)
            except KVLinkError as error:
                self.observer.count(error)
        elif word == Word.ended:
            self.given_up(value)
        elif word == Word.bye:
            self.lose(LinkError(f"{self.address} has unlinked"))
        else:
            super().heard(word, value)

    def lose(self, error: KVLinkError) -> None:
        if self.unconsumed and self.heartbeat is not None and self.error is None:
            self.error = error
            self.heartbeat.hear()  # a puller that closes at once has said `consumed` first
        super().lose(error)

    def rested(self, entity: Entity) -> None:
        self._stripes.pop(entity, None)
        if entity.first:
            self.start_heartbeat(entity)
        else:
            self.entity_table.await_request(entity)
        if self.state is not State.Up:
            self.runtime.lock.defer(self.review)

    def destroyed(self, entity: Entity) -> None:
        self._stripes.pop(entity, None)
        super().destroyed(entity)
        if entity.first:
            self.lose(entity.error or LinkError("the handshake was interrupted"))

    def tick(self, now: float, interval_s: float) -> None:
        self._listening = self._listening and bool(self._served or self.unconsumed)
        super().tick(now, interval_s)
        if self._served or self.state is not State.Up:  # a daemon may have a thousand idle links
            late = [served for served in self._served.values() if served.deadline < now]
            self.runtime.for_each(late, self._expire, self.review)

    def _expire(self, served: Served) -> None:
        if not served.failed and served.id in self._served:
            self.fail(served, DeadlineError(f"a push from {self.address} ran out of time"))
        elif served.deadline < self.runtime.now():
            self._served.pop(served.id, None)

    def unused(self) -> bool:
        working = any(entity in self.entity_table.working for entity in self.entities)
        return not working and all(served.failed for served in self._served.values())

    def cancel_all(self, error: KVLinkError) -> None:
        self.close(error, bye=True)

    def end_life(self) -> None:
        error = self.error
        assert error is not None
        super().end_life()
        self.unconsumed.clear()
        self.runtime.for_each(self._adopted, self._keys.release)
        self.runtime.for_each(self._served.values(), lambda s: self.fail(s, error), self.review)
        self.report_down(error)
