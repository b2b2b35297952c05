"""A link that we made: its pool of entities, its queues, and coming back after a loss."""

import functools
import logging
import secrets
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from kvlink.entity import choice, handshake
from kvlink.entity.context import Context
from kvlink.entity.entity import Entity
from kvlink.entity.peer import Peer
from kvlink.entity.stats import Stats
from kvlink.errors import KVLinkError, LinkError, typed
from kvlink.runtime.timers import Timer
from kvlink.wire.peer import Identity

log = logging.getLogger("kvlink")

# Each lane has its own queue and its own share of connections, so none waits behind another.
Lane = Literal["control", "small", "bulk"]

_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.05, 2.0
# A connection carries one exchange a round trip, so a far peer gets more of them.
_NEAR_S, _MAX_REACH = 0.0025, 16
_FORGET_S = 60.0  # a link that nobody asked for by name, once it has been down this long


class User(Protocol):
    """An operation that uses a link."""

    def fail(self, error: KVLinkError) -> None: ...

    def peer_lost(self, peer: Peer, error: KVLinkError) -> None: ...

    def job_started(self, job: "Job") -> None: ...

    def job_ended(self, job: "Job", result: Any, error: KVLinkError | None) -> None: ...


@dataclass(slots=True, eq=False)
class Job:
    """One exchange on one entity. `talk` blocks; `then` and `otherwise` run under the lock."""

    link: "Link"
    lane: Lane
    talk: Callable[[Entity, Peer], Any]
    then: Callable[[Any], None]
    otherwise: Callable[[KVLinkError], None] | None = None  # None: its user fails
    writes: bool = False  # the peer's memory
    user: User | None = None
    entity: Entity | None = None  # while it runs


@dataclass(slots=True)
class _Queue:
    jobs: OrderedDict[Job, None] = field(default_factory=OrderedDict)
    running: int = 0
    dialing: int = 0

    def lacks(self, most: int) -> int:
        """The connections that it could use, less those that are being dialled for it."""
        return min(len(self.jobs), most - self.running) - self.dialing


class Link:
    def __init__(
        self, context: Context, address: str, wanted: str, on_gone: Callable[["Link"], None]
    ) -> None:
        self.context, self.address, self.wanted = context, address, wanted
        self.peer: Peer | None = None  # while it is up
        self.kept = False  # linked by name, so never forgotten
        self.standing = False  # in the config: only our own unlink ends it
        self.users: dict[User, None] = {}
        self.transfers = 0
        self.on_unused: list[Callable[[], None]] = []  # not empty while it is being unlinked
        self.stats = Stats()
        self.error: KVLinkError | None = None
        self._on_gone: Callable[[Link], None] | None = on_gone
        self._queues: dict[Lane, _Queue] = {
            "control": _Queue(),
            "small": _Queue(),
            "bulk": _Queue(),
        }
        self._idle: list[Entity] = []
        self._connecting: Peer | None = None
        self._known: Identity | None = None
        self._retry: Timer | None = None
        self._retry_s, self._down_at = _FIRST_RETRY_S, 0.0
        self._reach = _MAX_REACH  # how many times the usual connections its round trip needs
        self._mine: list[Job] | None = None  # a worker that has finished takes the next job itself

    def stand(self) -> None:
        """Come up as soon as the peer is there, and again after every loss."""
        self.kept = self.standing = True
        self._connect()

    def submit(self, job: Job) -> None:
        self._queues[job.lane].jobs[job] = None
        if self.peer is None:
            self._connect()
        else:
            self._dispatch()

    def withdraw(self, job: Job) -> None:
        self._queues[job.lane].jobs.pop(job, None)

    def leave(self, user: User) -> None:
        del self.users[user]
        self.settle()

    def settle(self) -> None:
        while self.on_unused and not self.users:
            self.on_unused.pop()()
        if not (self.users or self.standing or self._known):  # whoever wanted it has given up
            self.close(LinkError(f"the link to {self.address} never came up"), bye=True)

    def _dispatch(self) -> None:
        peer, most = self.peer, self.context.settings.connections * self._reach
        if peer is None:
            return
        queues = self._queues.values()  # one lane's surplus dial will serve another
        for queue in queues:
            while queue.jobs and queue.running < most:
                if self._idle:
                    job = queue.jobs.popitem(last=False)[0]
                    job.entity = self._idle.pop()
                    job.entity.owned = True
                    queue.running += 1
                    assert job.user is not None
                    job.user.job_started(job)
                    if self._mine == []:
                        self._mine.append(job)
                    else:
                        self.context.runtime.spawn(functools.partial(self._work, peer, job))
                elif queue.lacks(most) > 0 and sum(q.lacks(most) for q in queues) > 0:
                    queue.dialing += 1
                    self.context.runtime.spawn(functools.partial(self._grow, peer, queue))
                else:
                    break

    def _work(self, peer: Peer, job: Job) -> None:
        while True:
            entity, result, error = job.entity, None, None
            assert entity is not None and job.user is not None
            try:
                result = job.talk(entity, peer)
            except Exception as raised:
                error = typed(raised)
                if job.writes and entity.channel.error is not None:
                    entity.channel.await_close()
            with self.context.lock:
                self._queues[job.lane].running -= 1
                self._put_back(entity, peer)
                mine: list[Job] = []
                self._mine = mine if self.peer is peer else None
                try:
                    job.user.job_ended(job, result, error)
                    self._dispatch()
                finally:
                    self._mine = None
            if not mine:
                return
            job = mine[0]

    def _put_back(self, entity: Entity, peer: Peer) -> None:
        entity.owned = False
        if entity.reusable and self.peer is peer:
            self._idle.append(entity)
        else:
            entity.destroy()

    def _hung_up(self, entity: Entity) -> None:
        with self.context.lock:
            if entity in self._idle:
                self._idle.remove(entity)
            if not entity.owned:
                entity.destroy()
            else:  # its owner may still read the last reply
                entity.channel.interrupt(LinkError(self._closed_text()), listen=True)

    def _closed_text(self) -> str:
        return f"{self.address} closed the connection: its side of the transfer ended, or it died"

    def _open(self, peer: Peer, *, first: bool, wanted: str | None = None) -> Entity:
        """A new entity of `peer`'s, Idle and ours. With `wanted`, it also chooses the transport."""
        context, timeout_s = self.context, self.context.settings.peer_timeout_s
        channel = context.runtime.dial(self.address, timeout_s)
        silent = LinkError(f"{self.address} did not finish the handshake within {timeout_s:g} s")
        with context.lock:
            entity = Entity(context, channel, peer.entities)
            timer = context.after(timeout_s, lambda: channel.interrupt(silent))
            if peer.error is not None:
                channel.interrupt(peer.error)
        try:
            started = context.now()
            identity = handshake.greet(entity, peer.session, first=first)
            reach = max(1, int((context.now() - started) / 2 / _NEAR_S))  # it has two round trips
            self._reach = min(reach, _MAX_REACH if first else self._reach)
            if first:
                peer.identity = identity
            if wanted is not None:
                choice.choose(entity, peer, wanted)
        except BaseException:
            with context.lock:
                context.timers.cancel(timer)
                entity.destroy()
            raise
        with context.lock:
            context.timers.cancel(timer)
            if not first:
                context.runtime.watch(channel, lambda: self._hung_up(entity), readable=False)
        return entity

    def _grow(self, peer: Peer, queue: _Queue) -> None:
        entity, error = None, None
        try:
            entity = self._open(peer, first=False)
        except Exception as raised:
            error = typed(raised)
        with self.context.lock:
            queue.dialing -= 1
            if entity is not None:
                self._put_back(entity, peer)
            elif self.peer is peer and queue.jobs:
                self._end(queue.jobs.popitem(last=False)[0], error)
            self._dispatch()

    def _connect(self) -> None:
        if self._connecting is not None or self.peer is not None or self._on_gone is None:
            return
        if self._retry is not None:
            self.context.timers.cancel(self._retry)
        self._connecting = peer = Peer(self.context, secrets.token_bytes(16), self.address)
        self.context.runtime.spawn(functools.partial(self._come_up, peer))

    def _come_up(self, peer: Peer) -> None:
        peer.on_lost = functools.partial(self._lost, peer)
        try:
            pulse = self._open(peer, first=True)
            with self.context.lock:
                if peer.error is not None:
                    pulse.destroy()
                    raise peer.error
                peer.start_pulse(pulse)
            entity = self._open(peer, first=False, wanted=self.wanted)
        except Exception as raised:
            with self.context.lock:
                peer.lose(typed(raised))
                self._lost(peer, typed(raised))
            return
        with self.context.lock:
            if peer.error is None:
                self.peer, self._connecting, self._known = peer, None, peer.identity
                self.error, self._retry_s = None, _FIRST_RETRY_S
                self.context.observer.link_up(peer, ours=True)
            self._put_back(entity, peer)
            self._dispatch()

    def _lost(self, peer: Peer, error: KVLinkError) -> None:
        if peer is not self.peer and peer is not self._connecting:
            return
        if peer is self.peer:
            self._down_at, self._known = self.context.now(), peer.identity
            self.context.observer.link_down(peer, error, ours=True, meant=self.gone)
        elif self.standing and self.error is None and self._on_gone is not None:
            log.warning("cannot link to %s yet: %s", self.address, error)
        self.peer, self._connecting, self.error, self._idle = None, None, error, []
        stale = not self.kept and self.context.now() - self._down_at > _FORGET_S
        if not self.standing and (peer.said_bye or self._known is None or stale):
            self._forget()
        elif self._on_gone is not None:
            self._retry = self.context.after(self._retry_s, self._connect)
            self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)
        waiting = [job for queue in self._queues.values() for job in queue.jobs]
        for job in waiting:
            if self._queues[job.lane].jobs.pop(job, job) is None:
                self._end(job, error)
        for user in list(self.users):
            user.peer_lost(peer, error)

    def _end(self, job: Job, error: KVLinkError | None) -> None:
        assert job.user is not None
        job.user.job_ended(job, None, error)

    def _forget(self) -> None:
        on_gone, self._on_gone = self._on_gone, None
        if self._retry is not None:
            self.context.timers.cancel(self._retry)
        if on_gone is not None:
            on_gone(self)

    @property
    def gone(self) -> bool:
        return self._on_gone is None

    @property
    def queued(self) -> int:
        return sum(len(queue.jobs) for queue in self._queues.values())

    def close(self, error: KVLinkError, *, bye: bool) -> None:
        self._forget()
        if peer := self.peer or self._connecting:
            peer.lose(error, bye=bye)

    def tick(self, now: float) -> None:
        if peer := self.peer or self._connecting:
            peer.tick(now)

    def status(self) -> dict[str, Any]:
        known = self._known or Identity("", "", "", "")
        state = "up" if self.peer else "down" if self._known else "connecting"
        unknown = {"name": known.name, "role": known.role, "transport": self.wanted, "why": ""}
        return {
            "address": self.address,
            "direction": "out",
            "state": state,
            **(self.peer.status() if self.peer else unknown | {"entities": []}),
            "error": self.error and str(self.error),
            "queued": self.queued,
            "transfers": self.stats.status(),
        }
