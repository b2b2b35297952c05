"""The two kinds of socket to a standalone daemon. A client sends all its calls on one.

Any thread may `send`. The client's own thread does everything else.
"""

import contextlib
import errno
import io
import os
import select
import socket
import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from kvlink.errors import AuthError, BusyError, ClosedError, LinkError
from kvlink.runtime import descriptors
from kvlink.runtime.pipes import PACKET_BYTES, WHOLE, packets, unpacked
from kvlink.wire import control

_MAX_WAITING = 1 << 17
_NOSIGNAL = int(socket.MSG_NOSIGNAL)


class Received(NamedTuple):
    answer: control.Answer
    file: io.FileIO | None = None  # of an allocated cache's memory


def connect_local(path: str) -> socket.socket | None:
    sock = descriptors.own(socket.socket, socket.AF_UNIX, socket.SOCK_SEQPACKET)
    sock.setblocking(False)
    if not (error := sock.connect_ex(path)):
        return sock
    sock.close()
    if error == errno.EACCES:
        named = path.removesuffix(control.LOCAL_SUFFIX)
        raise AuthError(f"permission denied: {named} is private to the daemon's user or group")
    return None


class _Open:
    """Closes its descriptors when the last thread lets go of it.

    If one were closed while a caller was about to write it, the bytes could go to whichever of the
    program's files took its number.
    """

    def __init__(self) -> None:
        self.closing = contextlib.ExitStack()
        weakref.finalize(self, self.closing.close).atexit = False


class ControlSocket:
    local: socket.socket | None = None  # its end proves that the daemon has gone

    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self._outbox: deque[list[bytes]] = deque()
        self._open: _Open | None = _Open()
        self._bell = self._open.closing.enter_context(descriptors.eventfd())

    def send(self, body: bytes) -> None:
        self._enqueue([body])

    def _enqueue(self, parts: list[bytes]) -> None:
        if len(self._outbox) >= _MAX_WAITING:
            raise BusyError("the daemon is not taking calls: its queue is full")
        self._outbox.append(parts)
        if (kept := self._open) is not None:
            os.eventfd_write(self._bell.fileno(), 1)
        del kept

    def receive(self, timeout_s: float) -> Iterator[Received]:
        """Send what is waiting, and give what comes. `ClosedError` if the daemon has gone."""
        raise NotImplementedError

    def _wait(self, timeout_s: float, *wanted: tuple[int, int]) -> None:
        poller = select.poll()
        for fd, events in ((self._bell.fileno(), select.POLLIN), *wanted):
            poller.register(fd, events)
        if self._bell.fileno() in dict(poller.poll(timeout_s * 1000)):
            os.eventfd_read(self._bell.fileno())

    def _packet(self) -> tuple[bytes, io.FileIO | None] | None:
        """The next on the unix socket, if one is there."""
        assert self.local is not None
        try:
            packet, fds, *_ = socket.recv_fds(self.local, PACKET_BYTES + 1, 1)
        except BlockingIOError:
            return None
        except ConnectionResetError:  # it left calls unread, but its answers can still be read
            return self._packet()
        if not packet:
            raise ClosedError(f"the daemon at {self._endpoint} has gone")
        for fd in fds:
            os.set_inheritable(fd, False)
        return packet, descriptors.own(io.FileIO, fds[0]) if fds else None

    def close(self) -> None:
        kept, self._open = self._open, None
        if kept is not None and self.local is not None:
            with contextlib.suppress(OSError):  # so that the daemon hears of it now
                self.local.shutdown(socket.SHUT_RDWR)
            kept.closing.enter_context(self.local)


class UnixSocket(ControlSocket):
    """Packets on the unix socket. A short call goes out on its caller's thread."""

    local: socket.socket

    def __init__(self, endpoint: str, local: socket.socket) -> None:
        super().__init__(endpoint)
        self.local, self._partial = local, bytearray()

    def send(self, body: bytes) -> None:
        kept = self._open
        if kept is not None and len(body) <= PACKET_BYTES and not self._outbox:
            try:
                self.local.send(WHOLE + body, _NOSIGNAL)
                return
            except OSError:  # it is full, or has closed, which our thread will find
                pass
        self._enqueue(packets(body)[::-1])

    def receive(self, timeout_s: float) -> Iterator[Received]:
        with contextlib.suppress(OSError):
            while self._outbox:
                self.local.send(self._outbox[0][-1], _NOSIGNAL)
                self._outbox[0].pop()
                if not self._outbox[0]:
                    self._outbox.popleft()
        events = select.POLLIN | select.POLLOUT * bool(self._outbox)
        self._wait(timeout_s, (self.local.fileno(), events))
        if (found := self._packet()) and (body := unpacked(self._partial, found[0])) is not None:
            yield Received(control.decode_answer(body), found[1])


class ZmqSocket(ControlSocket):
    """For a `tcp://` control socket, and for a daemon of release 0.1."""

    def __init__(self, endpoint: str, secret: str | None) -> None:
        import zmq  # libzmq, only where it is used

        from kvlink.runtime import zeromq

        self._tcp, self._files = endpoint.startswith("tcp://"), dict[int, io.FileIO | None]()
        if self._tcp and not secret:
            raise AuthError(f"a control socket on {endpoint} needs the daemon's secret")
        where = zeromq.resolved(endpoint)
        super().__init__(endpoint)
        self._zeromq, self._dealer = zeromq, zeromq.new_socket(zmq.DEALER)
        self._dealer.reconnect_ivl, self._dealer.sndhwm = 20, _MAX_WAITING
        if self._tcp and secret:
            zeromq.secure(self._dealer, endpoint, secret)
        self._monitor = self._dealer.get_monitor_socket(zeromq.REFUSED)
        self._dealer.connect(where)

    def require_welcome(self) -> None:
        if self._tcp and self._monitor.poll(0):
            raise AuthError(f"{self._endpoint} refused the handshake: is the secret right?")

    def hold_local(self, path: str, token: bytes, timeout_s: float) -> None:
        """On the daemon's host: for descriptors, and as proof of either side's exit."""
        self.local = local = connect_local(path)
        if local is not None:
            with contextlib.suppress(OSError):
                local.settimeout(timeout_s)
                if local.send(token) and local.recv(1):
                    local.setblocking(False)
                    return
            raise LinkError(f"the daemon at {self._endpoint} stopped answering")

    def receive(self, timeout_s: float) -> Iterator[Received]:
        while self._outbox and self._zeromq.send(self._dealer, self._outbox[0]):
            self._outbox.popleft()
        answers = self._from_dealer()
        try:
            # A descriptor comes before its answer. Release 0.1 sends short answers this way too.
            while self.local is not None and (found := self._packet()):
                if found[0].startswith(control.DESCRIPTOR_MARK):
                    self._files[int.from_bytes(found[0][1:], "little")] = found[1]
                else:
                    yield self._with_file(control.decode_answer(found[0]))
        except ClosedError:
            time.sleep(0.02)  # its last answers may still be on their way in
            yield from map(self._with_file, answers + self._from_dealer())
            raise
        yield from map(self._with_file, answers)
        if not answers:
            fds = [sock.fileno() for sock in (self._dealer, self.local) if sock is not None]
            self._wait(timeout_s, *((fd, select.POLLIN) for fd in fds))

    def _from_dealer(self) -> list[control.Answer]:
        come = iter(lambda: self._zeromq.receive(self._dealer), None)
        return [control.decode_answer(frames[0]) for frames in come]

    def _with_file(self, answer: control.Answer) -> Received:
        return Received(answer, self._files.pop(answer.call_id, None))

    def close(self) -> None:
        super().close()
        self._dealer.context.destroy(0)
