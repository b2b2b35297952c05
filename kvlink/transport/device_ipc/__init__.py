"""KV on one host, to or from a device: the receiver maps the source's memory, and copies once.

Mapping is slow, and must be undone before the source frees the memory. So it is settled ahead of
any transfer, on a socket of this path's own, which a daemon dials once it has a device. The source
then exports each cache as it comes, and offers only those that the receiver has mapped. A host's
segments are exported too, for the receiver to pin. A receiver with no device maps nothing: the
source packs each stripe in its pinned buffers, which the receiver reads over `mapped`.
"""

import contextlib
import secrets
import socket
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from kvlink.cache.memory import Memory
from kvlink.cache.memory.host import Segment
from kvlink.cache.plan import Move
from kvlink.cache.runs import Runs
from kvlink.errors import InvalidRequestError, printable
from kvlink.runtime.channel import Channel
from kvlink.settings import Settings
from kvlink.transport import offers
from kvlink.transport.base import CancelCheck, Ends, Reader, Sending, Trial, UnprovenError
from kvlink.transport.copy.staging import Staging
from kvlink.transport.device_ipc import sockets
from kvlink.transport.device_ipc.exporter import Exportable, Exporter, Probe
from kvlink.transport.device_ipc.importer import Importer
from kvlink.transport.shm import LocalPath, mapping_of
from kvlink.wire import ipc
from kvlink.wire.codec import encode
from kvlink.wire.peer import Offer


def _await(events: list[threading.Event], deadline: float) -> None:
    for event in events:
        event.wait(max(0, deadline - time.monotonic()))


class _IpcReader(Reader):
    """Both directions of one link."""

    def __init__(self, wait_s: float, gone: Callable[["_IpcReader"], None]) -> None:
        self.token, self._wait_s, self._gone = secrets.token_bytes(16), wait_s, gone
        self.peer: tuple[int, ipc.Invitation] | None = None  # its process, once that is proved
        self.exporter: Exporter | None = None
        self.importer: Importer | None = None
        self._undialled = ""

    @property
    def why(self) -> str:  # type: ignore[override]
        whys = [self._undialled, *(self.importer.refused.copy().values() if self.importer else ())]
        for exportable, why in self.exporter.told.copy().items() if self.exporter else ():
            whys += [printable(why)] if why and not exportable.memory.on_host else []
        return next((f"no device_ipc: {why:.600}" for why in whys if why), "")

    def dial(self, staging: Staging) -> list[threading.Event]:
        """Once. The event is set when what the peer has is mapped."""
        if self.peer is not None and self.importer is None:
            (pid, invitation), self._undialled = self.peer, ""
            try:
                with contextlib.ExitStack() as undo:
                    channel = Channel(sockets.dial(pid, invitation, undo), "the peer")
                    sockets.start("import", (importer := Importer(channel, pid, staging)).run)
                    self.importer = importer
                    undo.pop_all()
            except (OSError, RuntimeError) as error:
                self._undialled = f"the peer's socket, in its network namespace, gives {error}"
        return [self.importer.up_to_date] if self.importer else []

    def read(
        self, offer: Offer | None, target: Runs, channel: Channel, check: CancelCheck
    ) -> bytes:
        if offer is None or self.importer is None:
            raise InvalidRequestError("the offer names memory that was never mapped")
        self.importer.read(offer, target, check)
        return b""

    def close_unproved(self) -> None:
        if self.peer is None:
            self.close()

    def close(self) -> None:
        self._gone(self)  # after which neither end is made
        if self.exporter:
            self.exporter.stop()
        if self.importer:
            self.importer.stop()
            self.importer.ended.wait(self._wait_s)


class DeviceIpcPath(LocalPath):
    name = "device_ipc"

    def __init__(self, settings: Settings, staging: Staging) -> None:
        super().__init__(staging)
        self._timeout_s = settings.peer_timeout_s
        self._lock = threading.Lock()  # nothing waits for a peer under it
        self._listener: sockets.Listener | None = None
        self._closed = False
        self._links: dict[tuple[bytes, str], _IpcReader] = {}
        self._exporters: set[Exporter] = set()  # a link's outlives it, until the peer has let go
        self._exportables: dict[object, Exportable] = {}
        self._probes: dict[str, Probe] = {}

    def show(self, trial: Trial) -> None:
        super().show(trial)
        key = trial.session, trial.side
        with self._lock, contextlib.suppress(OSError, RuntimeError):  # no descriptor, or thread
            if not self._closed:
                self._listener = self._listener or sockets.Listener(self._serve)
                link = self._links.setdefault(key, _IpcReader(self._timeout_s, self._drop))
                trial.cleanup.callback(link.close_unproved)
                invitation = ipc.Invitation(self._listener.name, link.token)
                trial.shown.others[self.name] = encode(invitation)

    def _drop(self, link: _IpcReader) -> None:
        """The listener goes with the last link."""
        with self._lock:
            self._links = {key: each for key, each in self._links.items() if each is not link}
            if self._listener and not self._links:
                self._listener.close()  # its thread takes no lock
                self._listener = None

    def prove(self, trial: Trial) -> Reader:
        """Only that the peer is on this host. Each pair of devices is tried when it has a cache."""
        link = self._links.get((trial.session, trial.side))
        try:
            pid, invitation = self.card(trial).pid, trial.theirs.others.get(self.name)
            if link is None or invitation is None:
                why = "no device_ipc: the peer's kvlink is older, or one end is out of descriptors"
                raise UnprovenError(why if self._staging.devices else "")
            with self._lock:
                link.peer = pid, ipc.decode_invitation(invitation)
                mapped = link.dial(self._staging) if self._staging.devices else []
        finally:
            if link is not None:
                link.close_unproved()
        _await(mapped, time.monotonic() + self._timeout_s / 4)  # well inside the handshake's time
        return link

    def _serve(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError):
            sock.settimeout(self._timeout_s)
            token = sock.recv(16)
            sock.settimeout(None)
            with self._lock:
                link = next((x for x in self._links.values() if x.token == token), None)
                if link is None or link.exporter is not None:
                    return
                present = list(self._exportables.values())
                link.exporter = exporter = Exporter(Channel(sock, "the peer"), self._lock, present)
                self._exporters.add(exporter)
                del present
            try:
                exporter.run()
            finally:
                with self._lock:
                    self._exporters.remove(exporter)

    def prepare(self, memory: Memory) -> None:
        probe = self._probes.get(memory.device)
        if not memory.on_host and probe is None:
            probe = self._probes.setdefault(memory.device, Probe(memory.device))
        with self._lock:
            links = self._links.values() if not memory.on_host else ()
            waits = [event for link in links for event in link.dial(self._staging)]
            if probe or (memory.allocation and self._staging.worth_pinning(memory)):
                key = memory.allocation or memory
                exportable = self._exportables.setdefault(key, Exportable(memory, probe))
                exportable.users.add(memory)
                live = [each for each in self._exporters if each.stopped_at > time.monotonic()]
                waits += [exporter.update(exportable) for exporter in live]
        _await(waits, time.monotonic() + self._timeout_s / 2)  # so the first transfer is fast

    def forget(self, memory: Memory) -> None:
        with self._lock:
            key = memory.allocation or memory
            if (exportable := self._exportables.get(key)) is None:
                return
            exportable.users.discard(memory)
            if exportable.users:
                return
            del self._exportables[key]
            told = [each for each in self._exporters if exportable in each.told]
            waits = [(each.update(exportable), each.stopped_at) for each in told]
        now = time.monotonic()
        for unmapped, stopped_at in waits:  # a frozen peer's exporter keeps the memory alive
            _await([unmapped], min(now, stopped_at) + self._timeout_s)

    def _mapped(self, memory: Memory, link: _IpcReader) -> Exportable | None:
        exportable = self._exportables.get(memory.allocation or memory)
        mapped = exportable and link.exporter and link.exporter.told.get(exportable) == ""
        return exportable if mapped else None

    def _packs_in(self, link: _IpcReader) -> Segment | None:
        """For a peer that has no device."""
        buffers = [] if link.exporter else self._staging.buffers()
        return next((b.allocation for b in buffers if isinstance(b.allocation, Segment)), None)

    def send(self, source: Runs, channel: Channel, trial: Trial) -> Sending | None:
        if (link := self._links.get((trial.session, trial.side))) is None:
            return None
        if (exportable := self._mapped(source.memory, link)) and offers.fits_a_message(source):
            offer = offers.offer(source, exportable.export.segment)
            handle = exportable.id.to_bytes(8, "little")
            return Sending(replace(offer, path=self.name, handle=handle))
        if source.memory.on_host or source.nbytes > self._staging.chunk_bytes:
            return None
        if (segment := self._packs_in(link)) is None:
            return None
        return offers.Packed(source, self._staging, channel.check, mapping=mapping_of(segment))

    def stripes(self, move: Move, ends: Ends, connections: int, trial: Trial) -> list[Move] | None:
        link = self._links.get((trial.session, trial.side))
        if link is None or ends.from_host:
            return None
        if ends.sending:
            mapped, packed = bool(self._mapped(ends.ours, link)), bool(self._packs_in(link))
        else:
            mapped, packed = bool(link.importer and not link.importer.refused), not link.importer
        if mapped:  # one launch, unless the host's threads have a part in it
            return move.split(connections if ends.to_host and not ends.ours.pinned else 1)
        return ends.packed(move, trial) if packed else None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            links, exporters = list(self._links.values()), list(self._exporters)
        for link in links:
            link.close()
        for exporter in exporters:
            exporter.abandon()
        self._probes.clear()
