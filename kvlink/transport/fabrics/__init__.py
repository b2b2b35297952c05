"""KV moved by NIXL or Mooncake. As over `local`, the receiver reads and the sender confirms."""

import threading

from kvlink import address
from kvlink.cache.memory import Memory
from kvlink.cache.runs import Runs
from kvlink.errors import ClosedError, IncompatibleError, InvalidRequestError
from kvlink.runtime.channel import Channel
from kvlink.settings import Settings, fabrics_named
from kvlink.transport import offers
from kvlink.transport.base import Check, Evidence, Path, Reader, Sending, Trial
from kvlink.transport.copy.staging import Staging
from kvlink.transport.fabrics import fabric as fabrics
from kvlink.transport.fabrics.fabric import Fabric
from kvlink.transport.fabrics.library import Library
from kvlink.transport.fabrics.mooncake import Mooncake
from kvlink.transport.fabrics.nixl import Nixl
from kvlink.wire.peer import Offer

_LIBRARIES: dict[str, type[Library]] = {"nixl": Nixl, "mooncake": Mooncake}

# A library is slow to open and to close, so the daemons of a process share it.
_lock = threading.Lock()
_shared: dict[tuple[str, str], tuple[Fabric, set["FabricPath"]]] = {}


class FabricPath(Path):
    def __init__(self, name: str, settings: Settings, own_address: str, staging: Staging) -> None:
        self.name = self.transport = name
        self._settings, self._address, self._staging = settings, own_address, staging
        self._key = name, address.split(own_address)[0]
        self._fabric: Fabric | None = None
        self._closed = False
        if name in fabrics_named(settings.fabrics or ""):
            self._open()  # now, as loading a library can outlast a handshake

    def _open(self) -> Fabric:
        with _lock:
            if self._closed:
                raise ClosedError("the daemon has closed")
            if self._key not in _shared:
                _shared[self._key] = Fabric(self.name, _LIBRARIES[self.name], self._key[1]), set()
            self._fabric, users = _shared[self._key]
            users.add(self)
            return self._fabric

    def _opens_for_a_peer(self) -> bool:
        """The library's ports have no secret, so a peer opens them only where ours has none."""
        settings = self._settings
        if settings.fabrics is not None:
            return self.name in fabrics_named(settings.fabrics)
        guarded = settings.secret or settings.tls_cert
        on_loopback = address.names_loopback(address.split(settings.listen)[0])
        return self._fabric is not None or (on_loopback and not guarded)

    def automatic(self) -> bool:
        return False

    def show(self, trial: Trial) -> None:
        if trial.side == "server" and not self._opens_for_a_peer():
            raise IncompatibleError(
                f"{self._address} does not open {self.name}'s ports for a peer: "
                f"name {self.name} in its setting fabrics"
            )
        trial.shown.sample = self._open().sample()

    def prove(self, trial: Trial, theirs: Evidence) -> Reader:
        if theirs.sample is None:
            raise IncompatibleError(f"the peer showed nothing to read over {self.name}")
        reader = _FabricReader(fabric := self._open(), self._staging, theirs.sample.ticket.server)
        try:
            fabric.try_out(theirs.sample, trial.check)
        except BaseException:
            reader.close()
            raise
        return reader

    def send(self, source: Runs, channel: Channel) -> Sending | None:
        suits = source.mean_run >= fabrics.SHORTEST_RUN_BYTES and offers.fits_a_message(source)
        return _Offering(self._fabric, source) if self._fabric and suits else None

    def forget(self, memory: Memory) -> None:
        if self._fabric is not None:
            self._fabric.unpin(memory)

    def close(self) -> None:
        with _lock:
            self._closed = True
            if self._fabric is not None:
                users = _shared[self._key][1]
                users.remove(self)
                if not users:
                    _shared.pop(self._key)[0].close()


class _Offering(Sending):
    def __init__(self, fabric: Fabric, source: Runs) -> None:
        self._memory = source.memory
        self._port, ticket = fabric.offer(source.memory)
        super().__init__(offers.offer(source, ticket=ticket))

    def close(self, *, abandoned: bool) -> None:
        with self._port.lock:
            self._port.end_offer(self._memory, abandoned=abandoned)


class _FabricReader(Reader):
    def __init__(self, fabric: Fabric, staging: Staging, server: str) -> None:
        self._fabric, self._staging, self._servers = fabric, staging, {server}

    def read(self, offer: Offer | None, target: Runs, channel: Channel, check: Check) -> bytes:
        if offer is None or offer.ticket is None:
            raise InvalidRequestError("the offer has no ticket for the fabric")
        self._servers.add(offer.ticket.server)
        source = offers.offered_runs(offer, target)
        self._fabric.read(offer.ticket, source, target, self._staging, check)
        return b""

    def close(self) -> None:
        for server in self._servers:
            self._fabric.forget(server)
