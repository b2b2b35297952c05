"""KV over a socket: straight between it and the tensors, unless the runs are short.

TLS and the checksum also go through a buffer. Both calls return the digest, empty without one.
"""

from collections.abc import Callable

import xxhash

from kvlink.cache.walk import Batch
from kvlink.transport.channel import Channel
from kvlink.transport.staging import Buffer, End, Span, Staging, Wait, relay

# Below these run lengths, a copy through a buffer is faster than the kernel's work per iovec.
_SEND_RUN_BYTES = 1024
_RECEIVE_RUN_BYTES = 256


class _Wire(End):
    def __init__(self, channel: Channel) -> None:
        super().__init__(None)
        self._channel = channel
        self._hash = xxhash.xxh3_64() if channel.checksum else None

    def digest(self) -> bytes:
        return b"" if self._hash is None else self._hash.digest()

    def fill(self, batches: list[Batch], buffer: Buffer) -> Wait:
        self._channel.receive_bytes(buffer.data)
        if self._hash is not None:
            self._hash.update(buffer.data)
        return None

    def empty(self, batches: list[Batch], buffer: Buffer) -> Wait:
        if self._hash is not None:
            self._hash.update(buffer.data)
        self._channel.send_bytes(buffer.data)
        return None


def _straight(channel: Channel, span: Span, run_bytes: int) -> bool:
    plain = channel.vectored and not channel.checksum
    return plain and span.memory.on_host and span.walk.mean_run >= run_bytes


def send(channel: Channel, source: Span, staging: Staging, announce: Callable[[], None]) -> bytes:
    """`announce` sends the header. A receiver takes a buffer only after it, when bytes follow."""
    if _straight(channel, source, _SEND_RUN_BYTES):
        announce()
        channel.send_runs(source.walk.vectors(), source.walk.nbytes)
        return b""
    with staging.sending.slot(channel.check, source) as slot:
        announce()
        relay(slot.end(source), wire := _Wire(channel), slot.buffer, channel.check)
    return wire.digest()


def receive(channel: Channel, target: Span, staging: Staging) -> bytes:
    if _straight(channel, target, _RECEIVE_RUN_BYTES):
        channel.receive_runs(target.walk.vectors(), target.walk.nbytes)
        return b""
    with staging.receiving.slot(channel.check, target) as slot:
        relay(wire := _Wire(channel), slot.end(target), slot.buffer, channel.check)
    return wire.digest()
