"""A link that we made: its pool of entities, its queues, and coming back after a loss."""

import functools
import secrets
from typing import Any, Protocol, get_args

from kvlink.entity.entity import Entity
from kvlink.entity.job import Job, Priority
from kvlink.entity.table import EntityTable
from kvlink.errors import BusyError, KVLinkError, LinkError, typed
from kvlink.fsm.entity import AT_REST
from kvlink.fsm.entity import Event as EntityEvent
from kvlink.fsm.link import Event, State
from kvlink.link.base import Link, Observer
from kvlink.link.heartbeat import Word
from kvlink.link.queue import Queue
from kvlink.runtime.base import Action
from kvlink.runtime.channel import Channel
from kvlink.runtime.timers import Timer
from kvlink.transport import Paths, Route
from kvlink.wire.peer import Chosen, Layout, Message

_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.05, 2.0
# A connection carries one exchange a round trip, so a far peer gets more of them.
_NEAR_S, _MAX_REACH = 0.0025, 16
_FORGET_S = 60.0  # a link that nobody asked for by name, once it has been down this long


class User(Protocol):
    """An operation that uses a link."""

    def fail(self, error: KVLinkError) -> None: ...

    def link_lost(self, route: Route, error: KVLinkError) -> None: ...


class ChooseJob(Job):
    """Has both ends prove the paths of a transport."""

    expects, priority = Chosen, "choice"

    def __init__(self, link: "Outbound", transport: str) -> None:
        self.link, self._transport = link, transport

    def request(self, route: Route, channel: Channel) -> Message:
        return route.propose(self._transport, channel.check_peer)

    def examine(self, reply: Message, route: Route) -> None:
        assert isinstance(reply, Chosen)
        route.conclude(self._transport, reply, self.link.address)


class _FirstChoice(ChooseJob):
    def __init__(self, link: "Outbound", route: Route) -> None:
        super().__init__(link, link.wanted)
        self._route = route

    def succeeded(self, reply: Message, path: str) -> None:
        if self.link.route is self._route:
            self.link.step(Event.connected)

    def failed(self, error: KVLinkError, *, broken: bool) -> None:
        if self.link.route is self._route:
            self.link.lose(error)


def _new_queues() -> dict[Priority, Queue[Job]]:
    return {name: Queue(single=name == "choice") for name in get_args(Priority)}


class Outbound(Link):
    direction = "out"

    def __init__(
        self, entity_table: EntityTable, observer: Observer, paths: Paths, address: str,
        *, standing: bool,
    ) -> None:  # fmt: skip
        """A `standing` link is one of the config's. Only our own unlink ends it."""
        super().__init__(entity_table, observer, address, State.Down)
        self._paths, self._standing, self._kept = paths, standing, False
        self.wanted = self.settings.transport
        self.users: dict[User, None] = {}
        self.transfers = 0  # among its users
        self.layouts: dict[tuple[int, str], tuple[Layout, str]] = {}  # and devices, by id and tag
        self.watchers: dict[int, Action] = {}  # by transfer: to call when its key changes
        self._queues = _new_queues()
        self._idle: list[Entity] = []
        self._busy: dict[Entity, Queue[Job]] = {}
        self._dialling = 0
        self._up = self._was_up = False  # in this life, and in any
        self._said_bye = False
        self._retry: Timer | None = None
        self._retry_s, self._down_at = _FIRST_RETRY_S, 0.0
        self._reach = _MAX_REACH  # how many times the usual connections its round trip needs

    def connect(self) -> None:
        if self.state is State.Down:
            self.step(Event.connect)

    def keep(self) -> None:
        """It has been linked by name, so it is not forgotten however long it is down."""
        self._kept = True

    def want(self, transport: str) -> None:
        """Its later lives will ask for this."""
        self.wanted = transport

    def require_room(self) -> None:
        """For a request of one of its users. Transfers are counted apart."""
        if len(self.users) - self.running > (most := self.settings.max_queued_transfers):
            raise BusyError(
                f"the link to {self.address} has max_queued_transfers ({most}) requests"
            )

    def submit(self, job: Job) -> None:
        if self.state is State.Gone:
            raise LinkError(str(self.error))
        self._queues[job.priority].add(job, job.size)
        self.connect()
        self.runtime.lock.defer(self._dispatch)

    def withdraw(self, job: Job) -> None:
        self._queues[job.priority].remove(job)

    def drop_user(self, user: User) -> None:
        del self.users[user]
        if not (self.users or self._standing or self._was_up):  # whoever wanted it has given up
            self.close(LinkError(f"the link to {self.address} never came up"), bye=True)
        self.review()

    def _dispatch(self) -> None:
        """Give waiting jobs the idle entities, and dial more where there are too few."""
        route, most = self.route, self.settings.connections * self._reach
        if route is None or not self._up:
            return
        lacking = 0
        for queue in self._queues.values():
            if not queue.jobs:
                continue
            while self._idle and queue.room(most) > 0:
                job, entity = queue.take(), self._idle.pop()
                self._busy[entity] = queue
                queue.running += 1
                job.started(route, entity.channel)
                self.entity_table.start(entity, job)
            lacking += queue.room(most)
        while self._dialling < lacking:
            self._dialling += 1
            self.runtime.spawn(functools.partial(self._grow, route))

    def rested(self, entity: Entity) -> None:
        if entity.first:
            self.start_heartbeat(entity)
            return
        if queue := self._busy.pop(entity, None):
            queue.running -= 1
        if entity.history[-1].event is EntityEvent.greeted:
            self.runtime.watch(entity.channel, lambda: self._hung_up(entity), readable=False)
        self._idle.append(entity)
        self.runtime.lock.defer(self._dispatch)

    def destroyed(self, entity: Entity) -> None:
        if queue := self._busy.pop(entity, None):
            queue.running -= 1
        elif entity in self._idle:
            self._idle.remove(entity)
        self.runtime.lock.defer(self._dispatch)
        super().destroyed(entity)

    def _hung_up(self, entity: Entity) -> None:
        why = f"{self.address} closed the connection: its side of the transfer ended, or it died"
        with self.runtime.lock:
            if entity.state in AT_REST:
                entity.stop(LinkError(why))
            else:  # its thread may still read the last reply
                entity.channel.interrupt(LinkError(why), listen=True)

    def _open(self, route: Route, *, first: bool) -> KVLinkError | None:
        """Add an entity, or say why not. Blocks."""
        try:
            channel = self.runtime.dial(self.address, self.settings.peer_timeout_s)
        except Exception as error:
            return typed(error)
        with self.runtime.lock:
            if self.route is not route:
                channel.close()
                return self.error
            entity = self.entity_table.dialled(channel, self, route, first=first)
            self.entities[entity], started = None, self.runtime.now()
        if (failure := self.entity_table.run(entity)) is None:
            reach = max(1, int((self.runtime.now() - started) / 2 / _NEAR_S))  # two round trips
            self._reach = min(reach, _MAX_REACH if first else self._reach)
        return failure

    def _grow(self, route: Route) -> None:
        error = self._open(route, first=False)
        with self.runtime.lock:
            if self.route is not route:
                return
            self._dialling -= 1
            most = self.settings.connections * self._reach
            waiting = [q for q in self._queues.values() if q.room(most) > 0]
            if error is not None and waiting:
                waiting[-1].take().failed(error, broken=False)
            self.runtime.lock.defer(self._dispatch)

    def _open_first(self, route: Route) -> None:
        error = self._open(route, first=True) or self._open(route, first=False)
        with self.runtime.lock:
            if self.route is route and self._idle:
                self.entity_table.set_deadline(entity := self._idle.pop())
                self.entity_table.start(entity, _FirstChoice(self, route))
            elif self.route is route:
                self.lose(error or LinkError(f"{self.address} closed the connection"))

    def heard(self, word: int, value: int) -> None:
        if word == Word.changed and (tell := self.watchers.pop(value, None)):
            tell()
        elif word == Word.bye:
            self._said_bye = True
            self.lose(LinkError(f"{self.address} has unlinked"))
        else:
            super().heard(word, value)

    @property
    def awaits_news(self) -> bool:
        return bool(self.watchers)

    @property
    def running(self) -> int:
        return self.transfers

    @property
    def queued(self) -> int:
        return sum(len(queue.jobs) for queue in self._queues.values())

    def unused(self) -> bool:
        return not self.users

    def cancel_all(self, error: KVLinkError) -> None:
        self.runtime.for_each(self.users, lambda user: user.fail(error))

    # Guards

    def is_up(self) -> bool:
        return self._up

    def comes_back(self) -> bool:
        stale = not (self._kept or self._up) and self.runtime.now() - self._down_at > _FORGET_S
        return self._standing or (self._was_up and not self._said_bye and not stale)

    # Entry actions

    def dial(self) -> None:
        if self._retry is not None:
            self.runtime.timers.cancel(self._retry)
        self.route = route = Route(self._paths, secrets.token_bytes(16))
        self.runtime.spawn(functools.partial(self._open_first, route))

    def come_up(self) -> None:
        self._up = self._was_up = True
        self.error, self._retry_s = None, _FIRST_RETRY_S
        self.observer.link_up(self)

    def go_down(self) -> None:
        if self._standing and not self._up and self._retry is None:
            self.runtime.log.warning("cannot link to %s yet: %s", self.address, self.error)
        self._retry = self.runtime.after(self._retry_s, self.connect)
        self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)
        self.end_life()

    def end_life(self) -> None:
        route, error = self.route, self.error
        assert error is not None
        if self._up:
            self._down_at = self.runtime.now()
            self.report_down(error)
            self._up = False
        if self.state is State.Gone and self._retry is not None:
            self.runtime.timers.cancel(self._retry)
        super().end_life()
        waiting = [job for queue in self._queues.values() for job in queue.jobs]
        self._queues = _new_queues()
        self.layouts, self.watchers, self._dialling, self._said_bye = {}, {}, 0, False
        self.runtime.for_each(waiting, lambda job: job.failed(error, broken=False))
        if route is not None:
            self.runtime.for_each(self.users, lambda user: user.link_lost(route, error))

    def status(self) -> dict[str, Any]:
        if self._up:
            return super().status()
        state = "down" if self._was_up else "connecting"
        return super().status() | {"state": state, "transport": self.wanted, "entities": []}
