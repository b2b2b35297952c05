"""A daemon's state, on whatever runtime it is given."""

from typing import Any, NamedTuple

from kvlink import address as addresses
from kvlink.cache.key_table import Keys
from kvlink.cache.manager import CacheManager
from kvlink.daemon.monitoring.monitor import Monitor
from kvlink.entity.table import EntityTable
from kvlink.errors import ClosedError
from kvlink.link.admission import Admission
from kvlink.link.requests import Requests
from kvlink.link.server import Server
from kvlink.link.table import LinkTable
from kvlink.runtime.base import Runtime
from kvlink.settings import Settings
from kvlink.store.index import Index
from kvlink.store.service import Store
from kvlink.transfer.copy import Copier
from kvlink.transfer.operation import Operation
from kvlink.transport import Paths
from kvlink.wire.peer import Identity

_STALLED_S = 5.0


class Ports(NamedTuple):
    control: str | None = None
    events: str | None = None
    metrics: str | None = None


class Core:
    def __init__(
        self, settings: Settings, runtime: Runtime, identity: Identity, paths: Paths,
        monitor: Monitor, ports: Ports, index: Index | None = None,
    ) -> None:  # fmt: skip
        self.settings, self.runtime, self.paths = settings, runtime, paths
        self.monitor, self.ports = monitor, ports
        self.admission = Admission(settings.name)
        self.caches = CacheManager(settings, runtime, paths.forget)
        self.keys = Keys(settings, runtime, monitor)
        self.entities = EntityTable(settings, runtime, identity)
        self.links = LinkTable(self.entities, paths, monitor)
        self.store = Store(settings, runtime, index, self.keys, monitor.emit) if index else None
        requests = Requests(self.caches, self.keys, self.admission, self.store)
        self.server = Server(self.links, requests)
        self.copier = Copier(runtime, settings.stripes)
        self.operations: dict[Operation[Any], None] = {}  # of clients
        self.closed: ClosedError | None = None
        self._started = self._progress = runtime.now()

    def start(self) -> None:
        """Call under the lock."""
        # One config can serve a whole fleet, so our own address may be in it.
        for peer in self.settings.peers:
            if addresses.canonical(peer) != self.entities.identity.address:
                self.links.to(peer, on_demand=True, standing=True).connect()
        self._tick()

    def _tick(self) -> None:
        runtime, every_s = self.runtime, min(0.5, self.settings.peer_timeout_s / 8)
        runtime.timers.urgently_at(runtime.now() + every_s, self._tick)
        runtime.spawn(self._note_progress)
        if not self.operations and not self.entities.working:
            runtime.relax()
        runtime.carry(len(self.keys.unended) + len(self.caches.caches) + len(self.operations))
        self.server.tick()
        self.links.tick()

    def _note_progress(self) -> None:
        self._progress = self.runtime.now()

    def healthy(self) -> bool:
        """Whether a timer has lately had the lock, and a worker has then run. It takes no lock."""
        return self.closed is None and self.runtime.now() - self._progress < _STALLED_S

    @property
    def running(self) -> int:
        return sum(link.running for link in self.links.outbound.values()) + len(self.copier.copies)

    def close(self) -> None:
        """Stop everything. It has all ended once `idle`."""
        self.closed = error = self.closed or ClosedError("the daemon has closed")
        self.runtime.for_each(self.operations, lambda operation: operation.fail(error))
        self.runtime.walk(iter(self.keys.unended), lambda key: self.keys.close(key, error))
        self.server.close(error)

    def idle(self) -> bool:
        return not (self.operations or self.keys.unended)

    def release(self) -> None:
        """After `close`, once idle. Links go last, so that a stopped push can hear its peer."""
        assert self.closed is not None
        if self.store and (disk := self.store.index.disk):
            disk.stop()
        for link in self.links:
            link.close(self.closed, bye=False)
        self.runtime.for_each(self.caches.caches.values(), self.caches.free)

    def released(self) -> bool:
        if self.store and (disk := self.store.index.disk) and not disk.stopped:
            return False
        return not (self.caches.caches or self.entities.working or self.links.leaving)

    def status(self) -> dict[str, Any]:
        """Without its links and caches, of which there may be many."""
        identity = self.entities.identity
        return {
            "name": identity.name,
            "role": identity.role,
            "address": identity.address,
            "incarnation": identity.incarnation,
            **self.ports._asdict(),
            "uptime_s": round(self.runtime.now() - self._started, 3),
            "healthy": self.healthy(),
            "paused": self.admission.paused,
            "draining": self.admission.draining,
            "links": [],
            "caches": [],
            "keys": self.keys.status(),
            "key_count": len(self.keys.live),
            "running": self.running,
            "staging_bytes": self.paths.staging_bytes,
            "store": self.store and self.store.index.status(),
            "errors": dict(self.monitor.errors),
        }
