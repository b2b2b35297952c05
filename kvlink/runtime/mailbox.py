"""A ZeroMQ socket that one thread reads and any thread writes, with no hand-off for a send."""

import os
import select
import socket
import threading
from collections.abc import Sequence

import zmq
from zmq.utils import z85

from kvlink import address
from kvlink.errors import InvalidRequestError, LinkError
from kvlink.wire import control as calls

_EVENTS, _POLLIN, _DONTWAIT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT)
_MORE = _DONTWAIT | int(zmq.SNDMORE)
_NOSIGNAL = int(socket.MSG_NOSIGNAL)
_QUEUED_MESSAGES = 1 << 17
_PATH_BYTES = 107 - len(calls.LIFELINE_SUFFIX)


def endpoint(text: str) -> str:
    """`ipc:///absolute/path` or `tcp://host:port`, from what a person typed."""
    text = os.fspath(text).strip() if isinstance(text, str | os.PathLike) else ""
    if text.lower().startswith("tcp://"):
        return f"tcp://{address.join(*address.split(text))}"
    path = text.removeprefix("ipc://")
    if not path or "://" in path or path[0] in "@*" or (path == text and "/" not in path):
        raise InvalidRequestError(
            f"{text!r:.200} is not a control endpoint: write ipc:///path or tcp://host:port"
        )
    path = os.path.abspath(os.path.expanduser(path))
    if len(os.fsencode(path)) > _PATH_BYTES or "\0" in path:
        raise InvalidRequestError(f"a control path holds {_PATH_BYTES} bytes: {path!r:.200}")
    return f"ipc://{path}"


def resolved(endpoint: str) -> str:
    """ZeroMQ binds to no host name, and would retry a mistyped one for ever."""
    if not endpoint.startswith("tcp://"):
        return endpoint
    host, port = address.split(endpoint)
    try:
        return f"tcp://{address.join(host if ':' in host else socket.gethostbyname(host), port)}"
    except (OSError, UnicodeError) as error:
        raise LinkError(f"cannot find the host of {endpoint}: {error}") from None


def server_key(secret: str) -> bytes:
    """The daemon's CURVE secret key, whose public half only holders of the secret can know."""
    key: bytes = z85.encode(calls.derive(secret, "key"))
    return key


def shortcut(lifeline: socket.socket | None, body: bytes) -> bool:
    """Whether the lifeline took a message."""
    if lifeline is None or len(body) > calls.SHORTCUT_BYTES:
        return False
    try:
        lifeline.send(body, _NOSIGNAL)
    except OSError:
        return False
    return True


class Mailbox:
    def __init__(self, kind: int) -> None:
        self._context = zmq.Context()
        self.socket = self._context.socket(kind)
        self.socket.linger, self.socket.sndhwm = 0, _QUEUED_MESSAGES
        self._lock = threading.Lock()
        self._kick = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.poller = select.epoll()
        self.poller.register(self._kick, select.EPOLLIN)
        self.poller.register(self.socket.fileno(), select.EPOLLIN)

    def send(self, frames: Sequence[bytes]) -> None:
        """Raises ZMQError where it would block, or when closed."""
        with self._lock:
            try:
                for frame in frames[:-1]:
                    self.socket.send(frame, _MORE)
                self.socket.send(frames[-1], _DONTWAIT)
            finally:
                # A send can use up the edge that the reader is waiting for.
                if not self.socket.closed and self._readable():
                    os.eventfd_write(self._kick, 1)

    def _readable(self) -> bool:
        return bool(int(self.socket.get(_EVENTS)) & _POLLIN)

    def receive(self) -> list[bytes] | None:
        with self._lock:
            return self.socket.recv_multipart() if self._readable() else None

    def wait(self, timeout_s: float) -> list[int]:
        """Returns the descriptors that woke it. Wait only after `receive` gave None."""
        ready = [fd for fd, _ in self.poller.poll(timeout_s)]
        if self._kick in ready:
            os.eventfd_read(self._kick)
        return ready

    def wake(self) -> None:
        with self._lock:
            if not self.socket.closed:
                os.eventfd_write(self._kick, 1)

    def close(self, linger_ms: int = 0) -> None:
        with self._lock:
            self.poller.close()
            os.close(self._kick)
            self.socket.close(linger_ms)
        self._context.destroy()
