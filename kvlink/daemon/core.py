"""A daemon's state, on whatever runtime it is given."""

import secrets
from collections.abc import Callable
from typing import Any

from kvlink import address as addresses
from kvlink.daemon.stopping import Drain
from kvlink.entity.context import Context
from kvlink.entity.copying import Copier
from kvlink.entity.guest import Guest
from kvlink.entity.links import Links
from kvlink.entity.operation import Operation
from kvlink.entity.server import Server
from kvlink.errors import ClosedError, InvalidRequestError
from kvlink.runtime.base import Runtime
from kvlink.settings import Settings
from kvlink.wire.peer import Identity

_STALLED_S = 5.0


class Core:
    def __init__(self, settings: Settings, runtime: Runtime, address: str) -> None:
        identity = Identity(settings.name, settings.role, secrets.token_hex(8), address)
        self.context = context = Context(settings, runtime, identity)
        self.links, self.server, self.copier = Links(context), Server(context), Copier(context)
        self.operations: dict[Operation, None] = {}
        self.drain = Drain(self)
        self.closed: ClosedError | None = None
        self.control: str | None = None
        self.events: str | None = None
        self.metrics: str | None = None
        self.loops: list[Callable[[], bool]] = []  # whether each of the home's own is working
        self.relax: Callable[[], None] = lambda: None  # on each tick with nothing running
        self._started = self._progress = context.now()
        with context.lock:
            # One config can serve a whole fleet, so our own address may be in it.
            peers = [peer for peer in settings.peers if addresses.canonical(peer) != address]
            for link in [self.links.get(peer, on_demand=True) for peer in peers]:
                link.stand()
            self._tick()

    def _tick(self) -> None:
        context, now = self.context, self.context.now()
        context.after(min(0.5, context.settings.peer_timeout_s / 8), self._tick)
        context.runtime.soon(self._note_progress)
        if not self.operations and not self.server.serving:
            self.relax()
        self.server.tick(now)
        for link in list(self.links.by_address.values()):
            link.tick(now)

    def _note_progress(self) -> None:
        with self.context.lock:
            self._progress = self.context.now()

    def healthy(self) -> bool:
        """Whether a timer has lately fired, a worker then had the lock, and every loop runs."""
        moving = self.closed is None and self.context.now() - self._progress < _STALLED_S
        return moving and all(working() for working in self.loops)

    def guests_at(self, address: str) -> list[Guest]:
        found = []
        for guest in self.server.guests.values():
            try:
                if addresses.canonical(guest.peer.address) == address:
                    found.append(guest)
            except InvalidRequestError:
                continue
        return found

    def close(self) -> None:
        """Stop everything. It has all ended once `idle`."""
        self.closed = error = self.closed or ClosedError("the daemon has closed")
        for operation in list(self.operations):
            operation.fail(error)
        for key in list(self.context.keys.unended):
            self.context.keys.close(key, error)
        self.server.close(error)

    def idle(self) -> bool:
        return not (self.operations or self.server.serving or self.context.keys.unended)

    def release(self) -> None:
        """After `close`, once idle. Links go last, so that a stopped push can hear its peer."""
        assert self.closed is not None
        for link in list(self.links.by_address.values()):
            link.close(self.closed, bye=False)
        for cache in list(self.context.caches.caches.values()):
            self.context.caches.free(cache)

    def status(self) -> dict[str, Any]:
        context, now = self.context, self.context.now()
        identity, links = context.identity, self.links.by_address.values()
        guests = self.server.guests.values()
        return {
            "name": identity.name,
            "role": identity.role,
            "address": identity.address,
            "incarnation": identity.incarnation,
            "control": self.control,
            "events": self.events,
            "metrics": self.metrics,
            "uptime_s": round(now - self._started, 3),
            "healthy": self.healthy(),
            "paused": context.admission.paused,
            "draining": context.admission.draining,
            "links": [link.status() for link in links] + [guest.status() for guest in guests],
            "caches": context.caches.status(),
            "keys": context.keys.status(now),
            "key_count": len(context.keys.live),
            "running": sum(link.transfers for link in links) + self.copier.copies,
            "staging_bytes": context.paths.staging_bytes,
            "errors": dict(context.errors),
        }
