"""The HTTP port for /metrics, /healthz and /readyz."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import BaseServer, ThreadingTCPServer
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from kvlink.link.admission import Admission
from kvlink.runtime import descriptors
from kvlink.runtime.workers import this_thread

_MAX_CONNECTIONS = 32  # each has a thread; a newcomer beyond them ends the oldest
_PAUSE_S = 0.05


class Site(ThreadingTCPServer):
    daemon_threads = True

    def __init__(
        self, sock: socket.socket, registry: CollectorRegistry, healthy: Callable[[], bool],
        admission: Admission,
    ):  # fmt: skip
        BaseServer.__init__(self, sock.getsockname(), _Handler)
        self.socket, self.registry, self.healthy = sock, registry, healthy
        self.admission = admission
        self._open: list[socket.socket] = []
        sock.setblocking(False)
        threading.Thread(
            target=self.serve_forever, args=(3600,), name="kvlink-metrics", daemon=True
        ).start()

    def get_request(self) -> tuple[socket.socket, Any]:
        self._hang_up(keep=_MAX_CONNECTIONS - 1)
        try:
            self._open.append(sock := descriptors.own(lambda: self.socket.accept()[0]))
        except OSError:  # closing, or out of descriptors
            time.sleep(_PAUSE_S)
            raise
        return sock, ("", 0)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """The base class would print it: a scraper has gone, or no thread could be had."""

    def _hang_up(self, keep: int) -> None:
        self._open = [sock for sock in self._open if sock.fileno() >= 0]
        while len(self._open) > keep:
            with contextlib.suppress(OSError):
                self._open.pop(0).shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.shutdown(socket.SHUT_RDWR)
        self.shutdown()
        self._hang_up(keep=0)


class _Handler(BaseHTTPRequestHandler):
    server: Site
    timeout = 5.0
    server_version, sys_version = "kvlink", ""

    def do_GET(self) -> None:
        path, status, kind = self.path.partition("?")[0], HTTPStatus.OK, "text/plain"
        admission = self.server.admission
        if path == "/metrics":
            this_thread.needed = True  # it takes the daemon's lock
            encode, kind = choose_encoder(self.headers.get("Accept", ""))
            body = encode(self.server.registry)
        elif path not in ("/healthz", "/readyz"):
            status, body = HTTPStatus.NOT_FOUND, b"there are /metrics, /healthz and /readyz\n"
        elif path == "/readyz" and (admission.paused or admission.draining):
            status = HTTPStatus.SERVICE_UNAVAILABLE
            body = b"paused\n" if admission.paused else b"draining\n"
        elif self.server.healthy():  # which takes no lock, so a stalled daemon still answers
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
