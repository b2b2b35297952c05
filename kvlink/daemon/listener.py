"""The daemon's one port."""

import contextlib
import fcntl
import ipaddress
import logging
import socket
import threading

from kvlink import address as addresses
from kvlink.daemon.core import Core
from kvlink.errors import InvalidRequestError, LinkError
from kvlink.runtime.sockets import channel_of, tune
from kvlink.settings import Settings

log = logging.getLogger("kvlink")

_PAUSE_S = 0.05
_SIOCGIFADDR = 0x8915


class Listener:
    def __init__(self, settings: Settings) -> None:
        host, port = addresses.split(settings.listen)
        advertised = settings.advertise and addresses.canonical(settings.advertise)
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, *_, where = min(found, key=lambda entry: entry[0])  # IPv4 if it has both
            ip = str(where[0])
            if not (addresses.is_loopback(ip) or settings.secret or settings.insecure):
                raise InvalidRequestError(
                    f"{settings.listen.strip()} is not a loopback address, so it needs a secret "
                    "(or the setting insecure)"
                )
            anywhere = ipaddress.ip_address(ip).is_unspecified
            self._socket = socket.create_server(
                where, family=family, backlog=4096, dualstack_ipv6=anywhere and ":" in ip
            )
        except (OSError, UnicodeError) as error:
            cause = str(getattr(error, "strerror", None) or error).split(" (while")[0]
            raise LinkError(f"cannot listen on {addresses.join(host, port)}: {cause}") from None
        tune(self._socket, ip)
        port = self._socket.getsockname()[1]
        self.address = advertised or addresses.join(_own_address() if anywhere else ip, port)
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, core: Core) -> None:
        thread = threading.Thread(
            target=self._accept, args=(core,), name="kvlink-accept", daemon=True
        )
        thread.start()
        self._thread = thread
        core.loops.append(thread.is_alive)

    def _accept(self, core: Core) -> None:
        while not self._stopped.is_set():
            with core.context.lock:
                room = core.server.make_room()
            if not room:
                self._stopped.wait(_PAUSE_S)
                continue
            try:
                sock, where = self._socket.accept()
                channel = channel_of(sock, addresses.join(*where[:2]))
                with core.context.lock:
                    core.server.adopt(channel)
            except OSError as error:  # out of descriptors, most likely
                if not self._stopped.wait(10 * _PAUSE_S):
                    log.warning("cannot accept a connection: %s", error.strerror)

    def close(self) -> None:
        self._stopped.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._thread is not None:
            self._thread.join()
        self._socket.close()


def _own_address() -> str:
    """The address of this host's default route, or else of its first interface."""

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        names = [name for _, name in socket.if_nameindex() if name != "lo"]
        with contextlib.suppress(OSError), open("/proc/net/route") as routes:
            names[:0] = [row[0] for row in map(str.split, routes) if row[1] == "00000000"]
        for name in names:
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                return socket.inet_ntoa(answer[20:24])
    return "127.0.0.1"
