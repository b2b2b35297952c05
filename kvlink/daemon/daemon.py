"""The daemon, embedded or standalone: a core on real threads, and its ports."""

import contextlib
import secrets
import socket
import threading
import time
from collections.abc import Callable

from kvlink import address as addresses
from kvlink.daemon import control
from kvlink.daemon.admin import Drain
from kvlink.daemon.core import Core, Ports
from kvlink.daemon.endpoint import Endpoint
from kvlink.daemon.monitoring import events, logs
from kvlink.daemon.monitoring.monitor import Monitor
from kvlink.errors import InvalidRequestError
from kvlink.runtime import descriptors, sockets
from kvlink.runtime.pipes import Acceptor
from kvlink.runtime.threads import Threads
from kvlink.settings import Settings
from kvlink.store.index import Index
from kvlink.transport import Paths
from kvlink.wire.peer import Identity


class Daemon:
    def __init__(self, settings: Settings, *, embedded: bool = False) -> None:
        self._closing = threading.Lock()
        descriptors.raise_limit()
        with descriptors.shortages("cannot start"), contextlib.ExitStack() as stack:
            self._open(settings, stack, settings.switch_interval_s if embedded else 0)
            self._opened = stack.pop_all()

    def _open(self, settings: Settings, stack: contextlib.ExitStack, interval_s: float) -> None:
        """Bind every port, make the core, and then serve. `stack` closes in the reverse order."""
        if bool(settings.store_path) != bool(settings.store_disk_bytes):
            raise InvalidRequestError("bad setting: store_path and store_disk_bytes go together")
        if settings.store_path and not settings.store_bytes:
            raise InvalidRequestError("bad setting: a store on disk needs store_bytes of memory")
        advertised = settings.advertise and addresses.canonical(settings.advertise)
        port = stack.enter_context(sockets.listen(settings.listen, "listen"))
        ip = port.getsockname()[0]
        if not (addresses.is_loopback(ip) or settings.secret or settings.insecure):
            raise InvalidRequestError(
                f"{settings.listen.strip()} is not a loopback address, so it needs a secret "
                "(or the setting insecure)"
            )
        sockets.tune(port, ip)
        self.address = advertised or sockets.reachable_address(port)
        identity = Identity(settings.name, settings.role, secrets.token_hex(8), self.address)
        self.runtime = runtime = Threads(interval_s)
        stack.callback(runtime.stop)

        endpoint = publisher = counters = site = None
        if settings.control is not None:
            where, limit = addresses.endpoint(settings.control), settings.max_message_bytes
            endpoint = Endpoint(runtime, settings, "control", where, limit, control.BACKLOG)
            stack.callback(endpoint.close)
        if events_at := events.endpoint_of(settings):
            publisher = events.Publisher(runtime, settings, identity, events_at)
            stack.callback(publisher.endpoint.close)
        if settings.metrics is not None:
            from kvlink.daemon.gauges import Gauges  # prometheus_client, only where it is used
            from kvlink.daemon.monitoring import metrics, web

            counters = metrics.Counters()
            site = stack.enter_context(sockets.listen(settings.metrics, "serve metrics"))
        ports = Ports(
            endpoint.text if endpoint else None,
            publisher.endpoint.text if publisher else None,
            addresses.join(*site.getsockname()[:2]) if site else None,
        )
        paths = Paths(settings, self.address)
        stack.callback(paths.close)
        monitor = Monitor(settings, runtime, publisher, counters)
        if index := Index(settings, runtime, paths) if settings.store_bytes else None:
            stack.callback(index.close)
        self.core = core = Core(settings, runtime, identity, paths, monitor, ports, index)
        self.drain = Drain(core)

        if site is not None and counters is not None:
            counters.registry.register(Gauges(core))
            stack.callback(web.Site(site, counters.registry, core.healthy, core.admission).close)
        with runtime.lock:
            stack.callback(self._stop, Acceptor(runtime, port, self._adopt, core.server.make_room))
            core.start()
            if settings.log_interval_s:
                logs.BusyLinks(core.links).start()
            if endpoint is not None:
                control.Control(core, self.drain, endpoint).start()

    def _adopt(self, sock: socket.socket) -> None:
        self.core.server.adopt(sockets.channel_of(sock, addresses.join(*sock.getpeername()[:2])))

    def _stop(self, acceptor: Acceptor) -> None:
        with self.runtime.lock:
            acceptor.close()
            self.core.close()
        self._wait_until(self.core.idle)
        with self.runtime.lock:
            self.core.release()
        self._wait_until(self.core.released)

    def _wait_until(self, done: Callable[[], bool]) -> None:
        while True:
            with self.runtime.lock:
                if done():
                    return
            time.sleep(0.001)

    def close(self) -> None:
        """Returns when nothing touches any cache."""
        with self._closing:
            self._opened.close()
