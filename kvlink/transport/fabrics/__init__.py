"""KV moved by NIXL or Mooncake. As over `local`, the receiver reads and the sender confirms."""

import contextlib
import queue
import threading
import time

from msgspec.structs import replace

from kvlink import address
from kvlink.cache.memory import Memory
from kvlink.cache.plan import Move
from kvlink.cache.runs import Runs
from kvlink.errors import ClosedError, DeadlineError, IncompatibleError, KVLinkError
from kvlink.runtime.channel import Channel
from kvlink.settings import Settings, fabrics_named
from kvlink.transport import offers
from kvlink.transport.base import CancelCheck, Ends, Path, Reader, Sending, Trial, UnprovenError
from kvlink.transport.copy.relay import LONG_RUN_BYTES
from kvlink.transport.copy.staging import Staging
from kvlink.transport.fabrics import reader as readers
from kvlink.transport.fabrics.fabric import Fabric
from kvlink.transport.fabrics.library import Library
from kvlink.transport.fabrics.mooncake import Mooncake
from kvlink.transport.fabrics.nixl import Nixl
from kvlink.wire.codec import Decoder, encode
from kvlink.wire.peer import Sample

_LIBRARIES: dict[str, type[Library]] = {"nixl": Nixl, "mooncake": Mooncake}
_decode_sample = Decoder[Sample](Sample)

# A library is slow to open and to close, so the daemons of a process share it.
_lock = threading.Lock()
_shared: dict[tuple[str, str], tuple[Fabric, set["FabricPath"]]] = {}


class FabricPath(Path):
    def __init__(self, name: str, settings: Settings, own_address: str, staging: Staging) -> None:
        self.name = self.transport = name
        self._settings, self._address, self._staging = settings, own_address, staging
        self._key = name, address.split(own_address)[0]
        self._named = fabrics_named(settings.fabrics or "")
        if settings.fabrics is None and settings.transport == name:
            self._named = (name,)
        self._fabric: Fabric | None = None
        self._closed = False
        self._registering = threading.RLock()
        self._reached: dict[Memory, bool | None] = {}  # None: the library is not open yet
        if name in self._named:
            try:
                self._open()  # now, as loading a library can outlast a handshake
            except BaseException:
                self.close()
                raise

    def _open(self) -> Fabric:
        with _lock:
            if self._closed:
                raise ClosedError("the daemon has closed")
            if self._key not in _shared:
                device = next(iter(self._staging.devices), "cpu")
                fabric = Fabric(self.name, _LIBRARIES[self.name], self._key[1], device)
                _shared[self._key] = fabric, set()
            self._fabric, users = _shared[self._key]
            users.add(self)
        with self._registering:
            for memory in [*self._staging.buffers(), *self._reached]:
                self._reaches(memory)
        return self._fabric

    def _reaches(self, memory: Memory) -> bool:
        """Whether the library has registered it. Caches and a device's buffers are, beforehand."""
        if (reached := self._reached.get(memory)) is None:
            with self._registering:
                reached = self._fabric.register(memory) if self._fabric else None
                self._reached[memory] = reached
        return bool(reached)

    def prepare(self, memory: Memory) -> None:
        for each in (memory, *self._staging.buffers()):
            self._reaches(each)

    def forget(self, memory: Memory) -> None:
        with self._registering:
            if self._reached.pop(memory, None) is not None and self._fabric is not None:
                self._fabric.unpin(memory)

    def _opens_for_a_peer(self) -> bool:
        """The library's ports have no secret, so a peer opens them only where ours has none."""
        settings = self._settings
        if settings.fabrics is not None:
            return self.name in self._named
        guarded = settings.secret or settings.tls_cert
        on_loopback = address.names_loopback(address.split(settings.listen)[0])
        return self._fabric is not None or (on_loopback and not guarded)

    def automatic(self) -> bool:
        """Never in place of TLS or the checksum, which do not cover a fabric's bytes."""
        covered = self._settings.tls_cert or self._settings.checksum
        return self._fabric is not None and self._opens_for_a_peer() and not covered

    def show(self, trial: Trial) -> None:
        if trial.wanted == "auto":
            with contextlib.suppress(KVLinkError):
                trial.shown.others[self.name] = encode(self._open().sample())
            return
        if trial.side == "server" and not self._opens_for_a_peer():
            raise IncompatibleError(
                f"{self._address} does not open {self.name}'s ports for a peer: "
                f"name {self.name} in its setting fabrics"
            )
        trial.shown.sample = self._open().sample()

    def prove(self, trial: Trial) -> Reader:
        if trial.wanted == "auto":
            return self._prove_in_passing(trial)
        if (sample := trial.theirs.sample) is None:
            raise IncompatibleError(f"the peer showed nothing to read over {self.name}")
        return self._tried(sample, trial.check)

    def _tried(self, sample: Sample, check: CancelCheck) -> Reader:
        fabric = self._open()
        reader = readers.FabricReader(fabric, self._staging, self._reaches, sample.ticket.server)
        try:
            fabric.try_out(sample, check)
        except BaseException:
            reader.close()
            raise
        return reader

    def _prove_in_passing(self, trial: Trial) -> Reader:
        """Nobody asked for the fabric, so neither its failure nor its silence may cost the link."""
        if (shown := trial.theirs.others.get(self.name)) is None:
            raise UnprovenError(f"the peer does not offer {self.name}")
        wait_s = self._settings.peer_timeout_s / 4
        late, deadline = f"{self.name} read nothing in {wait_s:g} s", time.monotonic() + wait_s
        outcome = queue.SimpleQueue[Reader | KVLinkError]()

        def check() -> None:
            if time.monotonic() > deadline:
                raise DeadlineError(late)

        def attempt() -> None:  # on a thread, since a library's first contact may block
            try:
                outcome.put(self._tried(_decode_sample(shown), check))
            except KVLinkError as error:
                outcome.put(error)

        try:
            threading.Thread(target=attempt, name="kvlink-fabric-trial", daemon=True).start()
            found = outcome.get(timeout=wait_s)
        except (queue.Empty, RuntimeError):
            raise UnprovenError(late) from None
        if isinstance(found, KVLinkError):
            raise UnprovenError(str(found))
        return found

    def stripes(self, move: Move, ends: Ends, connections: int, trial: Trial) -> list[Move]:
        packed = not ends.from_host and trial.theirs.chunk_bytes
        return ends.packed(move, trial) if packed else move.split(connections)

    def send(self, source: Runs, channel: Channel, trial: Trial) -> Sending | None:
        if (fabric := self._fabric) is None:
            return None
        memory = source.memory
        straight = (
            source.mean_run >= readers.SHORTEST_RUN_BYTES
            and offers.fits_a_message(source)
            and self._reaches(memory)
        )
        if (
            not memory.on_host
            and not (straight and source.mean_merged_run >= LONG_RUN_BYTES)
            and trial.theirs.chunk_bytes
            and source.nbytes <= self._staging.chunk_bytes
            and self._reaches(self._staging.buffers()[0])
        ):
            packed = offers.Packed(source, self._staging, channel.check, self._reaches)
            return _Offering(fabric, packed.memory, packed)
        return _Offering(fabric, memory, Sending(offers.offer(source))) if straight else None

    def close(self) -> None:
        for memory in list(self._reached):
            self.forget(memory)
        with _lock:
            if self._fabric is not None and not self._closed:
                users = _shared[self._key][1]
                users.remove(self)
                if not users:
                    _shared.pop(self._key)[0].close()
            self._closed = True


class _Offering(Sending):
    """`inner`'s offer, with a ticket to `memory`."""

    def __init__(self, fabric: Fabric, memory: Memory, inner: Sending) -> None:
        assert inner.offer is not None
        self._memory, self._inner = memory, inner
        try:
            self._port, ticket = fabric.offer(memory)
        except BaseException:
            inner.close(abandoned=False)
            raise
        super().__init__(replace(inner.offer, ticket=ticket))

    def close(self, *, abandoned: bool) -> None:
        self._inner.close(abandoned=abandoned)
        with self._port.lock:
            self._port.end_offer(self._memory, abandoned=abandoned)
