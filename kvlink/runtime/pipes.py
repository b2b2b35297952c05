"""Sockets that never block, served under the daemon's lock: listeners, and clients' connections."""

import contextlib
import errno
import os
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from kvlink.runtime import descriptors
from kvlink.runtime.base import Runtime

PACKET_BYTES = 16 << 10
WHOLE, MORE, LAST = b"\1", b"\2", b"\3"  # start a packet: a message, or a part of one
_PAUSE_S = 0.05
_NOSIGNAL = int(socket.MSG_NOSIGNAL)


class Acceptor:
    def __init__(
        self,
        runtime: Runtime,
        sock: socket.socket,
        take: Callable[[socket.socket], object],
        room: Callable[[], bool] = lambda: True,
        refusal: bytes = b"",
    ) -> None:
        """`refusal` is what a caller is sent when the process has no descriptor for it."""
        self._runtime, self._socket, self._take, self._room = runtime, sock, take, room
        self._refusal, self._spare = refusal, descriptors.eventfd()
        sock.setblocking(False)
        self._listen()

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._runtime.watch(self._socket, self._ready, readable=True)

    def _ready(self) -> None:
        with self._runtime.lock:
            try:
                if room := self._room():
                    self._accept()
            except BlockingIOError:
                room = True
            except (OSError, MemoryError):
                room = False
            self._runtime.after(0 if room else _PAUSE_S, self._listen)

    def _accept(self) -> None:
        if self._spare.closed and self._socket.fileno() >= 0:
            with contextlib.suppress(OSError):
                self._spare = descriptors.eventfd()
        try:
            sock = descriptors.own(lambda: self._socket.accept()[0])
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE) or self._spare.closed:
                raise
            self._spare.close()
            self._runtime.log.warning("cannot accept a connection: %s", error.strerror)
            with self._socket.accept()[0] as refused:
                refused.send(self._refusal, _NOSIGNAL | socket.MSG_DONTWAIT)
            self._spare = descriptors.eventfd()
        else:
            self._take(sock)

    def close(self) -> None:
        self._runtime.unwatch(self._socket)
        self._socket.close()
        self._spare.close()


class Sender(Protocol):
    """Whoever sent a message, and can be answered."""

    def send(self, *frames: bytes) -> bool:
        """False if it has closed, or too much is waiting to be sent."""


class Handler(Protocol):
    def message(self, sender: Sender, frames: list[bytes]) -> None: ...

    def closed(self, sender: Sender) -> None: ...


class Pipe:
    """A unix socket, with what is waiting to be sent on it."""

    def __init__(
        self, runtime: Runtime, sock: socket.socket, handler: Handler, limit: int, backlog: int
    ) -> None:
        """`limit` is of a message's bytes, and `backlog` of the writes that may wait."""
        self._runtime, self.socket, self._handler = runtime, sock, handler
        self._limit, self._backlog = limit, backlog
        self._outbox: deque[tuple[bytes, Sequence[int]]] = deque()
        self._partial, self._ended = bytearray(), False
        self.reads = True  # False once our end is shut for reading, and only a hang-up is awaited
        sock.setblocking(False)
        self._watch()

    def send(self, *frames: bytes) -> bool:
        raise NotImplementedError

    def _received(self, data: bytes) -> None:
        raise NotImplementedError

    def write(self, data: bytes, fds: Sequence[int] = ()) -> bool:
        if self.socket.fileno() < 0 or len(self._outbox) >= self._backlog:
            return False
        self._outbox.append((data, [os.dup(fd) for fd in fds]))
        if len(self._outbox) == 1 and not self._flush():
            self._watch()
        return True

    def _flush(self) -> bool:
        while self._outbox:
            data, fds = self._outbox[0]
            try:
                sent = (
                    socket.send_fds(self.socket, [data], fds)
                    if fds
                    else self.socket.send(data, _NOSIGNAL)
                )
            except BlockingIOError:
                return False
            except OSError:  # it has hung up, which reading will show
                sent = len(data)
            self._outbox.popleft()
            for fd in fds:
                os.close(fd)
            if sent < len(data):
                self._outbox.appendleft((data[sent:], ()))
        return True

    def _watch(self) -> None:
        if self.socket.fileno() >= 0 and not self._ended:
            wanted = {"readable": self.reads, "writable": bool(self._outbox), "half": self.reads}
            self._runtime.watch(self.socket, self._ready, **wanted)

    def _ready(self) -> None:
        self._runtime.finishing()
        with self._runtime.lock:
            try:
                waiting = bool(self._outbox)
                self._flush()
                if waiting and not self.reads:
                    return
                if data := self.socket.recv(PACKET_BYTES + 1):
                    self._received(data)
                self._ended = not data or len(self._partial) > self._limit + 2 * PACKET_BYTES
            except BlockingIOError:
                pass
            except OSError:
                self._ended = True
            finally:
                self._watch()
                # As the first timer. If we closed it here, then when many hang up together, the
                # events of peers would wait behind all of that.
                if self._ended:
                    self._runtime.timers.at(0, self.close)

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            self._flush()
            self._runtime.unwatch(self.socket)
            self.socket.close()
            for fd in (fd for _, fds in self._outbox for fd in fds):
                os.close(fd)
            self._outbox.clear()
            self._handler.closed(self)


def packets(body: bytes) -> list[bytes]:
    if len(body) <= PACKET_BYTES:
        return [WHOLE + body]
    view = memoryview(body)
    *parts, last = (view[at : at + PACKET_BYTES] for at in range(0, len(body), PACKET_BYTES))
    return [*(MORE + part for part in parts), LAST + last]


def unpacked(partial: bytearray, packet: bytes) -> bytes | None:
    """The message that `packet` completes. A whole one may come between the parts of another."""
    if packet[:1] == WHOLE:
        return packet[1:]
    partial += packet[1:]
    if packet[:1] != LAST:
        return None
    body = bytes(partial)
    partial.clear()
    return body
