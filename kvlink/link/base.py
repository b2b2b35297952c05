"""What a link is at either end. `outbound.py` has the end that made it, `inbound.py` the other."""

import functools
import math
from collections import deque
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from msgspec.structs import replace

from kvlink.cache.progress import Account
from kvlink.entity.entity import Entity
from kvlink.entity.table import EntityTable
from kvlink.errors import KVLinkError, LinkError
from kvlink.fsm.link import LINK, Event, State
from kvlink.fsm.machine import Row
from kvlink.link.heartbeat import BEATS, Heartbeat, Word
from kvlink.runtime.base import Signal
from kvlink.settings import ROLES
from kvlink.transport import Route
from kvlink.wire.peer import Identity


class Observer(Protocol):
    """Is told what has happened, under the lock. It must not block or raise."""

    def link_up(self, link: "Link") -> None: ...

    def link_down(self, link: "Link", error: KVLinkError, *, meant: bool) -> None: ...

    def transfer_ended(self, account: Account, error: KVLinkError | None) -> None: ...

    def refused(
        self, operation: str, key: object, traceparent: str | None, error: KVLinkError
    ) -> None:
        """A request was turned away before it began."""

    def count(self, error: KVLinkError) -> None: ...


@dataclass(slots=True)
class Stats:
    count: int = 0
    failed: int = 0
    nbytes: int = 0
    seconds: float = 0.0
    least_s: float = math.inf
    most_s: float = 0.0

    def add(self, nbytes: int, seconds: float) -> None:
        self.count += 1
        self.nbytes += nbytes
        self.seconds += seconds
        self.least_s, self.most_s = min(self.least_s, seconds), max(self.most_s, seconds)

    def status(self) -> dict[str, Any]:
        times = (self.least_s, self.seconds / self.count, self.most_s) if self.count else [None] * 3
        counts = {"count": self.count, "failed": self.failed, "bytes": self.nbytes}
        return counts | dict(zip(("min_s", "mean_s", "max_s"), times, strict=True))


class Link:
    """Each time that it connects is a new life, with a new `route`. Nothing learnt outlives it."""

    direction: ClassVar[str]

    def __init__(
        self, entity_table: EntityTable, observer: Observer, address: str, state: State
    ) -> None:
        self.entity_table, self.observer = entity_table, observer
        self.settings, self.runtime = entity_table.settings, entity_table.runtime
        self.address, self.state = address, state
        self.history: deque[Row] = deque(maxlen=5)
        self.identity = Identity("", "", "", "")  # the peer's
        self.route: Route | None = None
        self.entities: dict[Entity, None] = {}
        self.heartbeat: Heartbeat | None = None
        self.error: KVLinkError | None = None  # why its last life ended
        self.stats = Stats()
        self.unlinkers = 0
        self.gone = Signal()
        self.released = Signal()  # it has gone, and so has all that it held
        self._old_routes: dict[Route, bool] = {}  # with whether it is being closed

    def step(self, event: Event) -> None:
        LINK.step(self, event)

    def lose(self, error: KVLinkError) -> None:
        if self.route is not None:
            self.error = error
            self.step(Event.lost)

    def close(self, error: KVLinkError, *, bye: bool) -> None:
        """With `bye`, the peer does not try to link again."""
        if self.state is not State.Gone:
            if bye:
                self.say(Word.bye)
            self.error = error
            self.step(Event.close)

    def unlink(self) -> None:
        """Close once it is unused, unless `stay` comes first."""
        self.unlinkers += 1
        if self.state is State.Down:
            self.error = self._unlinked()
        self.step(Event.unlink)
        self.review()

    def stay(self) -> None:
        self.unlinkers -= 1
        if self.state is State.Unlinking and not self.unlinkers:
            self.step(Event.stay)

    def _unlinked(self) -> LinkError:
        return LinkError(f"the link with {self.address} has been unlinked")

    def review(self) -> None:
        """Something has let go of it."""
        if self.state is State.Unlinking and self.unused():
            self.close(self._unlinked(), bye=True)
        for route, closing in self._old_routes.items():
            if not closing and all(entity.route is not route for entity in self.entities):
                self._old_routes[route] = True
                self.runtime.spawn(functools.partial(self._close_route, route))
        if self.state is State.Gone and not self._old_routes and self.unused():
            self.released.fire()

    def _close_route(self, route: Route) -> None:
        try:
            route.close()
        finally:
            with self.runtime.lock:
                del self._old_routes[route]
                self.review()

    @property
    def awaits_news(self) -> bool:
        raise NotImplementedError

    @property
    def running(self) -> int:
        """Transfers."""
        raise NotImplementedError

    @property
    def queued(self) -> int:
        """Jobs."""
        return 0

    def unused(self) -> bool:
        raise NotImplementedError

    def cancel_all(self, error: KVLinkError) -> None:
        raise NotImplementedError

    def start_heartbeat(self, entity: Entity) -> None:
        self.identity, timeout_s = entity.identity, self.settings.peer_timeout_s
        self.heartbeat = Heartbeat(self.runtime, entity.channel, self, timeout_s)
        self.heartbeat.listen()
        self.tell_role()  # which may have changed since the handshake began
        self.heartbeat.beat(self.runtime.now(), timeout_s / BEATS)

    def say(self, word: Word, value: int = 0) -> None:
        if self.heartbeat is not None:
            self.heartbeat.say(word, value)

    def tell_role(self) -> None:
        self.say(Word.role, ROLES.index(self.entity_table.identity.role))

    def heard(self, word: int, value: int) -> None:
        if word == Word.role and value < len(ROLES):
            self.identity = replace(self.identity, role=ROLES[value])

    def tick(self, now: float, interval_s: float) -> None:
        if self.heartbeat and self.heartbeat.beat(now, interval_s) and self.route:
            self.route.tick()

    def report_down(self, error: KVLinkError) -> None:
        self.observer.link_down(self, error, meant=self.history[-1].event is not Event.lost)

    def destroyed(self, entity: Entity) -> None:
        del self.entities[entity]
        self.runtime.lock.defer(self.review)

    # Guards

    def is_up(self) -> bool:
        return self.route is not None

    def comes_back(self) -> bool:
        return False

    # Entry actions

    def leave(self) -> None:
        self.gone.fire()
        self.end_life()

    def end_life(self) -> None:
        assert self.error is not None
        if self.heartbeat is not None:
            self.heartbeat.close()
        if self.route is not None:
            self._old_routes[self.route] = False
        self.route = self.heartbeat = None
        for entity in list(self.entities):
            entity.stop(self.error)
        self.runtime.lock.defer(self.review)

    def status(self) -> dict[str, Any]:
        beating, route = self.heartbeat and self.heartbeat.channel, self.route
        return {
            "address": self.address,
            "direction": self.direction,
            "state": "up",
            "name": self.identity.name,
            "role": self.identity.role,
            "transport": route and route.transport,
            "why": route.why if route else "",
            "entities": [
                {"id": entity.id, "state": entity.state.group, "pulse": entity.channel is beating}
                for entity in self.entities
                if entity.route is route
            ],
            "error": self.error and str(self.error),
            "queued": self.queued,
            "transfers": self.stats.status(),
        }
