"""Making and tuning the TCP sockets of links."""

import contextlib
import socket

from kvlink import address as addresses
from kvlink.errors import LinkError
from kvlink.runtime.channel import Channel

_LOOPBACK_BUFFER_BYTES = 512 << 10


def tune(sock: socket.socket, ip: str) -> None:
    """Loopback has no congestion to control: pacing there (BBR) costs a third of the speed, and
    a small buffer is still in the processor's cache when it is read. Networks keep their settings.

    Call it before connect or listen, since pacing stays on once a connection has had it.
    """
    if addresses.is_loopback(ip):
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LOOPBACK_BUFFER_BYTES)


def channel_of(sock: socket.socket, name: str) -> Channel:
    sock.settimeout(None)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Channel(sock, name)


def dial(address: str, timeout_s: float) -> Channel:
    try:
        *others, last = socket.getaddrinfo(*addresses.split(address), type=socket.SOCK_STREAM)
        for family, *_, where in others:
            with contextlib.suppress(OSError):
                return _connect(family, where, address, timeout_s)
        return _connect(last[0], last[-1], address, timeout_s)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise LinkError(f"cannot connect to {address}: {cause}") from None


def _connect(family: int, where: tuple[object, ...], name: str, timeout_s: float) -> Channel:
    sock = socket.socket(family, socket.SOCK_STREAM)
    try:
        tune(sock, str(where[0]))
        sock.settimeout(timeout_s)
        sock.connect(where)
        if sock.getsockname() == sock.getpeername():  # TCP allows it, on a port that nobody has
            raise ConnectionRefusedError(0, "Connection refused")
        return channel_of(sock, name)
    except BaseException:
        sock.close()
        raise
