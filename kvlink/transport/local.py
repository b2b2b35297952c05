"""KV on one host: the receiver reads the sender's memory, in one copy.

There are two ways. "mapped" maps the memfd of an allocated cache, through /proc. "readv" is
process_vm_readv, which reaches registered tensors too but needs the right to trace the sender.
The sender cannot see either read, so the receiver asks for a confirmation afterwards.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import math
import os
import threading
import weakref

import numpy as np

from kvlink.cache import layout as layouts
from kvlink.cache import window as windows
from kvlink.cache.memory import Mapped, Memory, base_table, fits
from kvlink.cache.walk import Batch, Walk, walk
from kvlink.cache.window import Ints
from kvlink.errors import InvalidRequestError, LinkError
from kvlink.protocol import Card, Cut, Layout, Mapping, Offer
from kvlink.transport import syscalls
from kvlink.transport.copy import congruent, copy
from kvlink.transport.staging import Buffer, Check, End, Span, Staging, Wait, relay
from kvlink.values import Place

_READV_RUN_BYTES = 1024  # the kernel pins pages for each run of the sender's: the socket wins below
_SCATTER_RUN_BYTES = 512
MAX_OFFERED_BLOCKS = 1 << 19  # a push by id carries two tables in one message


def _token(session: bytes, side: str) -> bytes:
    """Ties a card to one end of one link, so that nobody can pass off another process's."""
    return hashlib.blake2b(session + side.encode(), digest_size=16).digest()


def _card_name(token: bytes) -> str:
    return f"kvlink-card-{token.hex()}"


class Shown:
    """Our card, which a peer can verify for as long as this object lives."""

    def __init__(self, session: bytes, side: str) -> None:
        token = _token(session, side)
        fd = os.memfd_create(_card_name(token), os.MFD_CLOEXEC)
        weakref.finalize(self, os.close, fd).atexit = False
        self._copy = ctypes.create_string_buffer(token)
        self.card = Card(os.getpid(), token, ctypes.addressof(self._copy), fd)


def offer(
    source: Span, layout: Layout, table: Ints, cut: Cut, ways: tuple[str, ...]
) -> Offer | None:
    """What a receiver with these `ways` needs to read `source` itself, if it can."""
    memory, segment = source.memory, source.memory.segment
    if len(table) > MAX_OFFERED_BLOCKS:
        return None
    if segment is not None and "mapped" in ways:
        mapping = Mapping(segment.name, segment.fd, segment.mapped.address, segment.mapped.nbytes)
    elif memory.on_host and "readv" in ways and source.walk.mean_run >= _READV_RUN_BYTES:
        mapping = None
    else:
        return None
    return Offer(layout, cut, table.tobytes(), memory.bases.tobytes(), mapping)


class PeerMemory:
    """The memory of the process that showed `card`. `why` explains each way that is missing."""

    def __init__(self, card: Card, session: bytes, side: str) -> None:
        self._pid = card.pid
        self._lock = threading.Lock()
        self._mapped: dict[Mapping, Mapped] = {}
        self.ways: tuple[str, ...] = ()
        self.why = ""
        token = _token(session, side)
        try:
            os.close(self._open(card.fd, _card_name(token)))
        except PermissionError:
            self.why = "the peer is on another host, or has another user or more privileges"
            return
        except OSError:
            self.why = "the peer is on another host, or in another process namespace"
            return
        self.ways = ("mapped",)
        found = ctypes.create_string_buffer(len(token))
        theirs = syscalls.one_run(card.address, len(token))
        try:
            reader = syscalls.ProcessReader(self._pid, theirs, lambda: None)
            reader.read(syscalls.one_run(ctypes.addressof(found), len(token)), len(token))
        except OSError as error:
            self.why = (
                f"process_vm_readv fails ({error.strerror}), so registered caches use the socket"
            )
        if found.raw == token:
            self.ways += ("readv",)

    def _open(self, fd: int, name: str) -> int:
        """The peer's memfd. Descriptors are reused, so the name is checked before and after."""
        path, wanted = f"/proc/{self._pid}/fd/{fd}", f"/memfd:{name} (deleted)"
        if os.readlink(path) == wanted:
            ours = os.open(path, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
            if os.readlink(f"/proc/self/fd/{ours}") == wanted:
                return ours
            os.close(ours)
        raise FileNotFoundError(2, "the memory has gone")

    def _map(self, mapping: Mapping) -> Mapped:
        with self._lock:
            if (mapped := self._mapped.get(mapping)) is None:
                fd = self._open(mapping.fd, mapping.name)
                try:
                    sealed = fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
                    if not sealed or os.fstat(fd).st_size != mapping.nbytes:
                        raise InvalidRequestError("the offered memory could shrink under a read")
                    mapped = Mapped(fd, mapping.nbytes, writable=False)
                finally:
                    os.close(fd)
                mapped.settle(writable=False)
                self._mapped[mapping] = mapped
            return mapped

    def forget_freed(self) -> None:
        """Unmap what the peer has freed, which our mapping would keep in memory."""
        for mapping in list(self._mapped):
            with contextlib.suppress(OSError):
                os.close(self._open(mapping.fd, mapping.name))
                continue
            del self._mapped[mapping]

    def read(self, offered: Offer, target: Span, staging: Staging, check: Check) -> str:
        """Fill `target`, and return the way that was used."""
        try:
            if offered.mapping is not None:
                self._read_mapped(offered, offered.mapping, target, staging, check)
                return "mapped"
            self._read_process(offered_walk(offered, 0, target.walk), target, staging, check)
            return "readv"
        except OSError as error:
            raise LinkError(f"cannot read the peer's memory: {error.strerror}") from None

    def _read_mapped(
        self, offered: Offer, mapping: Mapping, target: Span, staging: Staging, check: Check
    ) -> None:
        mapped = self._map(mapping)
        source = offered_walk(offered, mapped.address - mapping.address, target.walk)
        if not fits(offered.layout, source.bases - mapped.address, mapped.nbytes):
            raise InvalidRequestError("the offered tensors lie outside their memory")
        copy(Span(Memory(source.bases, [[mapped]]), source), target, staging, check)

    def _read_process(self, source: Walk, target: Span, staging: Staging, check: Check) -> None:
        if "readv" not in self.ways:
            raise InvalidRequestError("the offer needs process_vm_readv, which was not agreed")
        if target.memory.on_host and target.walk.mean_run >= _SCATTER_RUN_BYTES:
            reader = syscalls.ProcessReader(self._pid, source.vectors(), check)
            reader.read(target.walk.vectors(), source.nbytes)
            return
        with staging.receiving.slot(check, target) as slot:
            relay(_Process(self._pid, source, check), slot.end(target), slot.buffer, check)


class _Process(End):
    def __init__(self, pid: int, source: Walk, check: Check) -> None:
        super().__init__(None)
        self._reader = syscalls.ProcessReader(pid, source.vectors(), check)

    def fill(self, batches: list[Batch], buffer: Buffer) -> Wait:
        self._reader.read(syscalls.one_run(buffer.ctypes.data, len(buffer)), len(buffer))
        return None


def _cut_bytes(layout: Layout, cut: Cut) -> int:
    size = layout.block_size or 1
    blocks = -(-(cut.start + cut.tokens) // size) - cut.start // size
    taken = {"block": 1, "token": cut.tokens}
    if not layouts.has_axis(layout, "token"):
        taken = {"block": blocks}
    if layouts.has_axis(layout, "head"):
        taken["head"] = cut.heads
    return len(cut.layers) * sum(
        part.itemsize * math.prod(map(taken.get, part.axes, part.shape)) for part in layout.parts
    )


def offered_walk(offered: Offer, shift: int, target: Walk) -> Walk:
    layout, cut = offered.layout, offered.cut
    layouts.require_sound(layout)
    if _cut_bytes(layout, cut) != target.nbytes:  # first, as a walk takes memory in proportion
        raise InvalidRequestError("the offer does not match what was planned")
    if len(offered.bases) != np.int64().itemsize * len(layout.layer_ids) * len(layout.parts):
        raise InvalidRequestError("the offer does not give an address for each tensor")
    window = windows.by_id(layout, Place(0, offered.blocks), len(offered.blocks))
    window.check((cut.start, cut.start + cut.tokens), written=False)
    source = walk(layout, base_table(layout, offered.bases) + shift, window.table, cut)
    if not congruent(source, target):
        raise InvalidRequestError("the offer does not match what was planned")
    return source
