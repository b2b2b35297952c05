"""What goes through libzmq: `tcp://` control and event sockets, and the ends that dial."""

import contextlib
import functools
import socket
from collections.abc import Sequence
from typing import NamedTuple

import zmq
from zmq.utils import z85

from kvlink import address
from kvlink.errors import LinkError
from kvlink.runtime import descriptors
from kvlink.runtime.base import Runtime
from kvlink.runtime.pipes import Handler
from kvlink.wire import control

_DESCRIPTORS = 16  # a context takes about half as many
_LINGER_MS = 200
REFUSED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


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
    key: bytes = z85.encode(control.derive(secret, "key"))
    return key


def new_socket(kind: int) -> "zmq.Socket[bytes]":
    """In a context of its own. libzmq aborts if it finds no descriptor for that, so try first."""
    with contextlib.ExitStack() as tried:
        for _ in range(_DESCRIPTORS):
            tried.enter_context(descriptors.eventfd())
    made: zmq.Socket[bytes] = zmq.Context().socket(kind)
    made.linger = 0
    return made


def secure(sock: "zmq.Socket[bytes]", endpoint: str, secret: str) -> None:
    """Make it a client of a `tcp://` socket."""
    sock.ipv6, sock.curve_serverkey = "[" in endpoint, zmq.curve_public(server_key(secret))
    sock.curve_publickey, sock.curve_secretkey = zmq.curve_keypair()


def receive(sock: "zmq.Socket[bytes]") -> list[bytes] | None:
    """Wait on its descriptor only after this gave None. A send can use up that edge."""
    return sock.recv_multipart() if int(sock.get(zmq.EVENTS)) & zmq.POLLIN else None


def send(sock: "zmq.Socket[bytes]", frames: Sequence[bytes]) -> bool:
    """False where it would block, or has closed."""
    try:
        sock.send_multipart(frames, zmq.DONTWAIT)
    except zmq.ZMQError:
        return False
    return True


class CurveServer:
    """A ROUTER or an XPUB on `tcp://`, served under the daemon's lock."""

    def __init__(self, runtime: Runtime, *, routes: bool) -> None:
        self._runtime, self._routes = runtime, routes
        self.socket = new_socket(zmq.ROUTER if routes else zmq.XPUB)
        self._port: socket.socket | None = None

    def bind(self, endpoint: str, secret: str, limit: int, backlog: int) -> str:
        sock = self.socket
        sock.ipv6, sock.maxmsgsize, sock.sndhwm = "[" in endpoint, limit, backlog
        sock.curve_secretkey, sock.curve_server = server_key(secret), True
        sock.set(zmq.ROUTER_MANDATORY if self._routes else zmq.XPUB_VERBOSE, 1)
        # libzmq listens on a socket of ours, since a forked child would keep one that it made.
        host, port = address.split(where := resolved(endpoint))
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        options = {"family": family, "backlog": 1024, "dualstack_ipv6": host == "::"}
        self._port = descriptors.own(socket.create_server, (host, port), **options)
        self._port.setblocking(False)
        try:
            sock.set(zmq.USE_FD, self._port.fileno())
            sock.bind(where)
        except zmq.ZMQError as error:
            raise OSError(error.errno, error.strerror) from None
        return sock.get_string(zmq.LAST_ENDPOINT)

    def serve(self, handler: Handler) -> None:
        self._runtime.spawn(functools.partial(self._read, handler))

    def _read(self, handler: Handler) -> None:
        while True:
            with self._runtime.lock:
                if self.socket.closed:
                    return
                if (frames := receive(self.socket)) is None:
                    self._runtime.watch(self.socket, lambda: self._read(handler), readable=True)
                    return
                prefix = (frames.pop(0),) if self._routes else ()
                handler.message(_Sender(self, handler, prefix), frames)

    def close(self) -> None:
        with self._runtime.lock:
            self._runtime.unwatch(self.socket)
            if self._port is not None:
                self._port.detach()  # libzmq closes it
            self.socket.close(_LINGER_MS)
        self.socket.context.term()


class _Sender(NamedTuple):
    """One client of a ROUTER, or all the subscribers of an XPUB."""

    server: CurveServer
    handler: Handler
    prefix: tuple[bytes, ...]

    def send(self, *frames: bytes) -> bool:
        sock = self.server.socket
        sent = send(sock, (*self.prefix, *frames))
        if not sock.closed and int(sock.get(zmq.EVENTS)) & zmq.POLLIN:  # the send used up the edge
            self.server.serve(self.handler)
        return sent
