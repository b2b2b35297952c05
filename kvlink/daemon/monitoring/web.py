"""The HTTP port for /metrics and /healthz."""

import contextlib
import functools
import socket
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from kvlink import address as addresses
from kvlink.errors import LinkError

_MAX_CONNECTIONS = 32  # each has a thread; a newcomer beyond them ends the oldest
_SILENCE_S = 5.0
_PAUSE_S = 0.05


class Site:
    def __init__(
        self, listen: str, registry: CollectorRegistry, healthy: Callable[[], bool]
    ) -> None:
        host, port = addresses.split(listen)
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, *_, where = min(found, key=lambda entry: entry[0])  # IPv4 if it has both
            self._socket = socket.create_server(where, family=family, dualstack_ipv6=host == "::")
        except (OSError, UnicodeError) as error:
            cause = str(getattr(error, "strerror", None) or error).split(" (while")[0]
            raise LinkError(
                f"cannot serve metrics on {addresses.join(host, port)}: {cause}"
            ) from None
        self.address = addresses.join(*self._socket.getsockname()[:2])
        self._handler = functools.partial(_Handler, registry, healthy)
        self._open: dict[socket.socket, threading.Thread] = {}
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._accept, name="kvlink-metrics", daemon=True)
        self._thread.start()

    def _accept(self) -> None:
        while not self._stopped.is_set():
            if len(self._open) >= _MAX_CONNECTIONS:
                self._hang_up(1)
                self._stopped.wait(_PAUSE_S / 10)
                continue
            try:
                sock, where = self._socket.accept()
            except OSError:  # closing, or out of descriptors
                self._stopped.wait(_PAUSE_S)
                continue
            thread = threading.Thread(
                target=self._serve, args=(sock, where), name="kvlink-metrics", daemon=True
            )
            with self._lock:
                try:
                    thread.start()
                    self._open[sock] = thread
                except RuntimeError:  # out of threads
                    sock.close()

    def _serve(self, sock: socket.socket, where: Any) -> None:
        try:
            with contextlib.suppress(OSError):
                self._handler(sock, where, self)
        finally:
            with self._lock:
                del self._open[sock]
                sock.close()

    def _hang_up(self, oldest: int) -> list[threading.Thread]:
        with self._lock:
            chosen = list(self._open.items())[:oldest]
            for sock, _ in chosen:
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
        return [thread for _, thread in chosen]

    def close(self) -> None:
        self._stopped.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._socket.close()
        deadline = time.monotonic() + 1
        for thread in self._hang_up(_MAX_CONNECTIONS):
            thread.join(max(0.0, deadline - time.monotonic()))


class _Handler(BaseHTTPRequestHandler):
    timeout = _SILENCE_S
    server_version, sys_version = "kvlink", ""

    def __init__(
        self, registry: CollectorRegistry, healthy: Callable[[], bool], *args: Any
    ) -> None:
        self._registry, self._healthy = registry, healthy
        super().__init__(*args)

    def do_GET(self) -> None:
        path, status, kind = self.path.partition("?")[0], HTTPStatus.OK, "text/plain"
        if path == "/metrics":
            encode, kind = choose_encoder(self.headers.get("Accept", ""))
            body = encode(self._registry)
        elif path != "/healthz":
            status, body = HTTPStatus.NOT_FOUND, b"there are /metrics and /healthz\n"
        elif self._healthy():  # which takes no lock, so a stalled daemon still answers
            body = b"ok\n"
        else:
            status, body = HTTPStatus.SERVICE_UNAVAILABLE, b"not healthy\n"
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """The base class would write each request to standard error."""
