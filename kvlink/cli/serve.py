"""`kvlink serve`: a standalone daemon in the foreground."""

import contextlib
import logging
import math
import select
import signal
import socket
from collections.abc import Iterator
from typing import Annotated

import typer
from msgspec.structs import replace

from kvlink.cli import logs, show
from kvlink.cli.options import Config, Control, Json
from kvlink.daemon import folder, systemd
from kvlink.daemon.config import load
from kvlink.daemon.daemon import Daemon
from kvlink.errors import InvalidRequestError, printable

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_CLOSE_S = 15.0  # that systemd is asked to wait beyond a drain's grace period


def serve(
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Where peers link. Default: a free loopback port."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="The name that peers see. Default: the host's."),
    ] = None,
    role: Annotated[
        str | None, typer.Option(metavar="NAME", help="prefill, decode or mixed (default).")
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="Where to serve /metrics and the probes. Default: off."
        ),
    ] = None,
    store_bytes: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Memory for a store, such as 32GiB.")
    ] = None,
    store_path: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Where the store keeps chunks on disk.")
    ] = None,
    store_disk_bytes: Annotated[
        str | None, typer.Option(metavar="SIZE", help="How much of that disk it may use.")
    ] = None,
    control: Control = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Run a standalone daemon. SIGTERM drains it, and SIGINT stops it."""
    flags = {"listen": listen, "name": name, "role": role, "control": control, "metrics": metrics}
    flags |= {"store_bytes": store_bytes, "store_path": store_path}
    settings = logs.configure(lambda: load(config, **flags, store_disk_bytes=store_disk_bytes))
    if settings.control_group and not settings.control:
        raise InvalidRequestError("control_group needs control: the default folder admits no group")
    settings = replace(settings, control=settings.control or folder.endpoint())
    with contextlib.ExitStack() as stack:
        with _stop_signals() as bell:
            daemon = stack.enter_context(contextlib.closing(Daemon(settings)))
            where = {"address": daemon.address, "control": daemon.core.ports.control}
            line = "listening on {address}, control at {control}".format_map(where)
            if daemon.core.ports.metrics:
                where["metrics"] = daemon.core.ports.metrics
                line += f", metrics at http://{daemon.core.ports.metrics}/metrics"
            show.result(where, line, json=json)
            systemd.send("READY=1", f"STATUS={printable(line)}")
            _run(daemon, bell)
        if not daemon.core.admission.draining:
            systemd.send("STOPPING=1")


def _run(daemon: Daemon, bell: "_Bell") -> None:
    """Until SIGINT, or the end of a drain. The watchdog is fed during the drain too."""
    runtime, drain = daemon.runtime, daemon.drain
    interval_s, told = systemd.ping_interval_s(), math.inf
    with runtime.lock:
        drain.begun.then(bell.ring)
        drain.ended.then(bell.ring)
    while not drain.ended.fired:
        if drain.deadline < told:
            told = drain.deadline
            usec = int((max(0.0, told - runtime.now()) + _CLOSE_S) * 1e6)
            systemd.send("STOPPING=1", "STATUS=draining", f"EXTEND_TIMEOUT_USEC={usec}")
        rung = bell.wait(interval_s)
        if signal.SIGINT in rung:
            return
        if signal.SIGTERM in rung:
            _die_on_signals()
            with runtime.lock:
                drain.begin()
        elif not rung and daemon.core.healthy():
            systemd.send("WATCHDOG=1")
        elif not rung:
            log.warning("the daemon is not healthy, so the watchdog gets no ping")


class _Bell:
    """Wakes the main thread: for a signal, which the kernel may hand to any thread, or `ring`."""

    def __init__(self, reader: socket.socket, writer: socket.socket) -> None:
        self._reader, self._writer, self._poll = reader, writer, select.poll()
        self._poll.register(reader, select.POLLIN)

    def ring(self) -> None:
        with contextlib.suppress(OSError):  # nobody listens any more
            self._writer.send(b"\0")

    def wait(self, wait_s: float | None) -> bytes:
        """The number of each signal that came, and 0 for each `ring`."""
        rung = self._poll.poll(None if wait_s is None else wait_s * 1000)
        return self._reader.recv(64) if rung else b""


def _die_on_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def _stop_signals() -> Iterator[_Bell]:
    """In here a stop signal rings the bell. Afterwards, one kills at once."""
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        before = signal.set_wakeup_fd(writer.fileno())
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: None)
        try:
            yield _Bell(reader, writer)
        finally:
            _die_on_signals()
            signal.set_wakeup_fd(before)
