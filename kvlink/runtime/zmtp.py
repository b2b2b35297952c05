"""The listening end of a ZeroMQ `ipc://` socket: ZMTP 3.0 (RFC 23), with the NULL mechanism.

libzmq's own `ipc://` listener aborts the process when `accept` finds no descriptor.
"""

import socket
import struct

from kvlink.runtime.base import Runtime
from kvlink.runtime.pipes import Handler, Pipe

_GREETING = b"\xff" + bytes(8) + b"\x7f\3\0" + b"NULL".ljust(52, b"\0")
_MORE, _LONG, _COMMAND = 1, 2, 4
_LONG_HEAD = struct.Struct(">BQ")
_MAX_FRAMES = 4096


def _frame(flags: int, body: bytes) -> bytes:
    if len(body) < 256:
        return bytes((flags, len(body))) + body
    return _LONG_HEAD.pack(flags | _LONG, len(body)) + body


class ZmtpPipe(Pipe):
    def __init__(
        self, runtime: Runtime, sock: socket.socket, handler: Handler, limit: int, backlog: int,
        kind: bytes,
    ) -> None:  # fmt: skip
        super().__init__(runtime, sock, handler, limit, backlog)
        self._greeted, self._frames = False, list[bytes]()
        ready = b"\5READY\x0bSocket-Type" + len(kind).to_bytes(4) + kind
        self.write(_GREETING + _frame(_COMMAND, ready))

    def send(self, *frames: bytes) -> bool:
        return self.write(b"".join(_frame(_MORE, f) for f in frames[:-1]) + _frame(0, frames[-1]))

    def _received(self, data: bytes) -> None:
        partial = self._partial
        partial += data
        if not self._greeted:
            if len(partial) < len(_GREETING):
                return
            if partial[0] != 0xFF or partial[10] < 3 or partial[12:32] != _GREETING[12:32]:
                raise ConnectionError
            self._greeted, partial[: len(_GREETING)] = True, b""
        while len(partial) >= (head := _LONG_HEAD.size if partial and partial[0] & _LONG else 2):
            flags, stop = partial[0], head + int.from_bytes(partial[1:head])
            if stop - head + sum(map(len, self._frames)) > self._limit:
                raise ConnectionError
            if len(partial) < stop:
                return
            body, partial[:stop] = bytes(partial[head:stop]), b""
            self._frame(flags, body)

    def _frame(self, flags: int, body: bytes) -> None:
        if not flags & _COMMAND:
            self._frames.append(body)
            if not flags & _MORE or len(self._frames) > _MAX_FRAMES:
                frames, self._frames = self._frames, []
                self._handler.message(self, frames)
        elif body.startswith(b"\4PING"):
            self.write(_frame(_COMMAND, b"\4PONG" + body[7:]))
