"""KV over a socket: straight between it and the tensors, unless the runs are short.

Device memory, TLS and the checksum also go through a buffer.
"""

import contextlib

import xxhash

from kvlink.cache.plan import Move
from kvlink.cache.runs import Runs
from kvlink.runtime.channel import Channel
from kvlink.transport.base import CancelCheck, Ends, Path, Reader, Sending, Trial
from kvlink.transport.copy.relay import Buffer, End, Wait, relay
from kvlink.transport.copy.staging import Staging
from kvlink.wire.peer import Offer

# Below these run lengths, a copy through a buffer is faster than the kernel's work per iovec.
_SEND_RUN_BYTES = 1024
_RECEIVE_RUN_BYTES = 256
_STRIPE_BYTES = 32 << 20  # above this a connection takes several, so that layers land in order
_MOST_TURNS = 4


class _Wire(End):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._hash = xxhash.xxh3_64() if channel.checksum else None

    def digest(self) -> bytes:
        return b"" if self._hash is None else self._hash.digest()

    def fill(self, buffer: Buffer) -> Wait:
        self._channel.receive_bytes(buffer.data)
        if self._hash is not None:
            self._hash.update(buffer.data)
        return None

    def empty(self, buffer: Buffer) -> Wait:
        if self._hash is not None:
            self._hash.update(buffer.data)
        self._channel.send_bytes(buffer.data)
        return None


def _straight(channel: Channel, runs: Runs, run_bytes: int) -> bool:
    plain = channel.vectored and not channel.checksum
    return plain and runs.memory.on_host and runs.mean_run >= run_bytes


class _Straight(Sending):
    def __init__(self, source: Runs) -> None:
        super().__init__(None)
        self._source = source

    def write(self, channel: Channel) -> bytes:
        channel.send_runs(self._source.vectors(), self._source.nbytes)
        return b""


class _Staged(Sending):
    """It takes its buffers before the header goes out, since a receiver takes its own after."""

    def __init__(self, source: Runs, channel: Channel, staging: Staging) -> None:
        super().__init__(None)
        self._source, self._taken = source, contextlib.ExitStack()
        self._slot = self._taken.enter_context(staging.slot("send", channel.check))

    def write(self, channel: Channel) -> bytes:
        source, slot, wire = self._source, self._slot, _Wire(channel)
        relay(slot.end(source, write=False), wire, source.nbytes, slot.buffer, channel.check)
        return wire.digest()

    def close(self, *, abandoned: bool) -> None:
        self._taken.close()


class SocketPath(Path, Reader):
    name, transport = "socket", "tcp"

    def __init__(self, staging: Staging) -> None:
        self._staging = staging

    def prove(self, trial: Trial) -> Reader:
        return self

    def stripes(self, move: Move, ends: Ends, connections: int, trial: Trial) -> list[Move]:
        turns = max(1, min(_MOST_TURNS, move.nbytes // (connections * _STRIPE_BYTES)))
        return move.split(connections * turns)

    def send(self, source: Runs, channel: Channel, trial: Trial) -> Sending:
        if _straight(channel, source, _SEND_RUN_BYTES):
            return _Straight(source)
        return _Staged(source, channel, self._staging)

    def read(
        self, offer: Offer | None, target: Runs, channel: Channel, check: CancelCheck
    ) -> bytes:
        if _straight(channel, target, _RECEIVE_RUN_BYTES):
            channel.receive_runs(target.vectors(), target.nbytes)
            return b""
        with self._staging.slot("receive", channel.check) as slot:
            wire = _Wire(channel)
            relay(wire, slot.end(target, write=True), target.nbytes, slot.buffer, channel.check)
        return wire.digest()
