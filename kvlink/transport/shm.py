"""KV on one host: the receiver reads the sender's memory, in one copy.

There are two paths. "mapped" maps the memfd of an allocated cache, through /proc. "readv" is
process_vm_readv, which reaches registered tensors too but needs the right to trace the sender.
The sender cannot see either read, so the receiver asks for a confirmation afterwards.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import threading

from kvlink.cache.memory import Addresses
from kvlink.cache.memory.host import Mapped, Segment, memfd
from kvlink.cache.plan import Move
from kvlink.cache.runs import Runs
from kvlink.errors import InvalidRequestError, LinkError
from kvlink.runtime import syscalls
from kvlink.runtime.channel import Channel
from kvlink.transport import offers
from kvlink.transport.base import CancelCheck, Ends, Path, Reader, Sending, Trial, UnprovenError
from kvlink.transport.copy.relay import Buffer, Source, Wait, relay
from kvlink.transport.copy.staging import Staging
from kvlink.wire.peer import Card, Mapping, Offer

_READV_RUN_BYTES = 1024  # the kernel pins pages for each run of the sender's: the socket wins below
_SCATTER_RUN_BYTES = 512
_OTHER = {"asker": "server", "server": "asker"}


def _token(session: bytes, side: str) -> bytes:
    """Ties a card to one end of one link, so that nobody can pass off another process's."""
    return hashlib.blake2b(session + side.encode(), digest_size=16).digest()


def _card_name(token: bytes) -> str:
    return f"kvlink-card-{token.hex()}"


def _open(pid: int, fd: int, name: str) -> int:
    """A peer's memfd. Descriptors are reused, so the name is checked before and after."""
    path, wanted = f"/proc/{pid}/fd/{fd}", f"/memfd:{name} (deleted)"
    if os.readlink(path) == wanted:
        ours = os.open(path, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
        if os.readlink(f"/proc/self/fd/{ours}") == wanted:
            return ours
        os.close(ours)
    raise FileNotFoundError(2, "the memory has gone")


def mapping_of(segment: Segment) -> Mapping:
    return Mapping(segment.name, segment.fd, segment.mapped.address, segment.nbytes)


def map_segment(pid: int, mapping: Mapping) -> Mapped:
    """A peer's, for reading."""
    fd = _open(pid, mapping.fd, mapping.name)
    try:
        sealed = fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
        if not sealed or os.fstat(fd).st_size != mapping.nbytes:
            raise InvalidRequestError("the offered memory could shrink under a read")
        mapped = Mapped(fd, mapping.nbytes, writable=False)
    finally:
        os.close(fd)
    mapped.keep_from_forks()
    mapped.populate(writable=False)
    return mapped


def _unreadable(error: OSError) -> LinkError:
    return LinkError(f"cannot read the peer's memory: {error.strerror}")


class LocalPath(Path):
    transport = "local"

    def __init__(self, staging: Staging) -> None:
        self._staging = staging

    def show(self, trial: Trial) -> None:
        if trial.shown.card is None:
            token = _token(trial.session, trial.side)
            fd = trial.cleanup.enter_context(memfd(_card_name(token))).fileno()
            in_memory = ctypes.create_string_buffer(token)
            trial.cleanup.callback(id, in_memory)  # which keeps it alive until then
            trial.shown.card = Card(os.getpid(), token, ctypes.addressof(in_memory), fd)

    def stripes(self, move: Move, ends: Ends, connections: int, trial: Trial) -> list[Move] | None:
        return move.split(connections) if ends.from_host else None

    def card(self, trial: Trial) -> Card:
        """The peer's card, if the process that it names is the peer."""
        card, token = trial.theirs.card, _token(trial.session, _OTHER[trial.side])
        try:
            if card is not None and card.token == token:
                os.close(_open(card.pid, card.fd, _card_name(token)))
                return card
        except PermissionError:
            why = "the peer is on another host, or has another user or more privileges"
            raise UnprovenError(why) from None
        except OSError:
            pass
        raise UnprovenError("the peer is on another host, or in another process namespace")


class MappedPath(LocalPath):
    name = "mapped"

    def prove(self, trial: Trial) -> Reader:
        return _MappedReader(self.card(trial).pid, self._staging)

    def send(self, source: Runs, channel: Channel, trial: Trial) -> Sending | None:
        segment = source.memory.allocation
        if not isinstance(segment, Segment) or not offers.fits_a_message(source):
            return None
        return Sending(offers.offer(source, mapping_of(segment)))


class _MappedReader(Reader):
    def __init__(self, pid: int, staging: Staging) -> None:
        self._pid, self._staging = pid, staging
        self._lock = threading.Lock()
        self._mapped: dict[Mapping, Mapped] = {}

    def read(
        self, offer: Offer | None, target: Runs, channel: Channel, check: CancelCheck
    ) -> bytes:
        if offer is None or offer.mapping is None:
            raise InvalidRequestError("the offer names no memory to map")
        try:
            mapped = self._map(offer.mapping)
        except OSError as error:
            raise _unreadable(error) from None
        source = offers.offered_runs(offer, target)
        offsets = offers.offsets_within(offer, source, offer.mapping.address, mapped.nbytes)
        self._staging.copy(
            source._replace(memory=Addresses(offsets + mapped.address)), target, check
        )
        return b""

    def _map(self, mapping: Mapping) -> Mapped:
        with self._lock:
            if (mapped := self._mapped.get(mapping)) is None:
                mapped = self._mapped[mapping] = map_segment(self._pid, mapping)
            return mapped

    def tick(self) -> None:
        """Unmap what the peer has freed, which our mapping would keep in memory."""
        for mapping in list(self._mapped):
            with contextlib.suppress(OSError):
                os.close(_open(self._pid, mapping.fd, mapping.name))
                continue
            del self._mapped[mapping]

    def close(self) -> None:
        self._mapped.clear()


class ReadvPath(LocalPath):
    name = "readv"

    def prove(self, trial: Trial) -> Reader:
        card = self.card(trial)
        found, size = ctypes.create_string_buffer(len(card.token)), len(card.token)
        why = "it found other bytes"
        try:
            there = syscalls.ProcessReader(
                card.pid, syscalls.one_run(card.address, size), trial.check
            )
            there.read(syscalls.one_run(ctypes.addressof(found), size), size)
        except OSError as error:
            why = str(error.strerror)
        if found.raw != card.token:
            raise UnprovenError(
                f"process_vm_readv fails ({why}), so registered caches use the socket"
            )
        return _ReadvReader(card.pid, self._staging)

    def send(self, source: Runs, channel: Channel, trial: Trial) -> Sending | None:
        suits = source.memory.on_host and source.mean_run >= _READV_RUN_BYTES
        return Sending(offers.offer(source)) if suits and offers.fits_a_message(source) else None


class _ReadvReader(Reader):
    def __init__(self, pid: int, staging: Staging) -> None:
        self._pid, self._staging = pid, staging

    def read(
        self, offer: Offer | None, target: Runs, channel: Channel, check: CancelCheck
    ) -> bytes:
        assert offer is not None
        source = offers.offered_runs(offer, target)
        reader = syscalls.ProcessReader(self._pid, source.vectors(), check)
        try:
            if target.memory.on_host and target.mean_run >= _SCATTER_RUN_BYTES:
                reader.read(target.vectors(), source.nbytes)
            else:
                with self._staging.slot("copy", check) as slot:
                    end = slot.end(target, write=True)
                    relay(_Process(reader), end, target.nbytes, slot.buffer, check)
        except OSError as error:
            raise _unreadable(error) from None
        return b""


class _Process(Source):
    def __init__(self, reader: syscalls.ProcessReader) -> None:
        self._reader = reader

    def fill(self, buffer: Buffer) -> Wait:
        self._reader.read(syscalls.one_run(buffer.ctypes.data, len(buffer)), len(buffer))
        return None
