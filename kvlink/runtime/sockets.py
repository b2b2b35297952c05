"""TCP sockets: listening, dialling and tuning."""

import contextlib
import fcntl
import ipaddress
import socket
import struct
from pathlib import Path

from kvlink import address as addresses
from kvlink.errors import InvalidRequestError, LinkError
from kvlink.runtime import descriptors
from kvlink.runtime.channel import Channel

_LOOPBACK_BUFFER_BYTES = 512 << 10
_SIOCGIFADDR = 0x8915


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
    sock = descriptors.own(socket.socket, family, socket.SOCK_STREAM)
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


def listen(address: str, what: str) -> socket.socket:
    host, port = addresses.split(address)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, where = min(found, key=lambda entry: entry[0])  # IPv4 if it has both
        options = {"family": family, "backlog": 4096, "dualstack_ipv6": where[0] == "::"}
        return descriptors.own(socket.create_server, where, **options)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).split(" (while")[0]
        raise LinkError(f"cannot {what} on {addresses.join(host, port)}: {cause}") from None


def reachable_address(sock: socket.socket) -> str:
    """Where peers can dial a listening socket."""
    ip, port = sock.getsockname()[:2]
    if not ipaddress.ip_address(ip).is_unspecified:
        return addresses.join(ip, port)
    if found := _own_ipv4() or (ip == "::" and _own_ipv6()):
        return addresses.join(found, port)
    if _own_ipv6():
        raise InvalidRequestError(
            f"this host has only IPv6 addresses, so no peer can reach {addresses.join(ip, port)}: "
            "listen on [::], or set advertise"
        )
    return addresses.join("127.0.0.1", port)  # there is nothing but loopback


def _own_ipv4() -> str | None:
    """That of this host's default route, or else of its first interface."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        names = [name for _, name in socket.if_nameindex() if name != "lo"]
        with contextlib.suppress(OSError), open("/proc/net/route") as routes:
            names[:0] = [row[0] for row in map(str.split, routes) if row[1] == "00000000"]
        for name in names:
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                return socket.inet_ntoa(answer[20:24])
    return None


def _own_ipv6() -> str | None:
    """The first of global scope: a link's own would need an interface to be dialled."""
    with contextlib.suppress(OSError):
        for row in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            if row[3] == "00":
                return str(ipaddress.IPv6Address(int(row[0], 16)))
    return None


def credentials(sock: socket.socket) -> tuple[int, int]:
    """The process and the user at the other end of a unix socket."""
    return struct.unpack("2i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 8))
