"""`kvlink serve`: a standalone daemon in the foreground."""

import contextlib
import logging
import select
import signal
import socket
from collections.abc import Callable, Iterator
from typing import Annotated

import typer
from msgspec.structs import replace

from kvlink.cli import show
from kvlink.cli.options import Config, Control, Json
from kvlink.daemon import folder, notify
from kvlink.daemon.config import load
from kvlink.daemon.daemon import Daemon
from kvlink.errors import InvalidRequestError, printable

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def serve(
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Where peers link. Default: a free loopback port."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The name that peers see. Default: the host's.")
    ] = None,
    role: Annotated[str | None, typer.Option(help="prefill, decode or mixed (default).")] = None,
    control: Control = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Run a standalone daemon until SIGTERM or SIGINT."""
    logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
    logging.getLogger("kvlink").setLevel(logging.INFO)
    settings = load(config, listen=listen, name=name, role=role, control=control)
    if settings.control_group and not settings.control:
        raise InvalidRequestError("control_group needs control: the default folder admits no group")
    settings = replace(settings, control=settings.control or folder.endpoint())
    with contextlib.ExitStack() as stack:
        with _stop_signals() as stopped:
            daemon = stack.enter_context(contextlib.closing(Daemon(settings)))
            where = {"address": daemon.address, "control": daemon.core.control}
            line = "listening on {address}, control at {control}".format_map(where)
            show.result(where, line, json=json)
            notify.send("READY=1", f"STATUS={printable(line)}")
            interval_s = notify.ping_interval_s()
            while not stopped(interval_s):
                if daemon.healthy():
                    notify.send("WATCHDOG=1")
                else:
                    log.warning("the daemon is not healthy, so the watchdog gets no ping")
        notify.send("STOPPING=1")


@contextlib.contextmanager
def _stop_signals() -> Iterator[Callable[[float | None], bool]]:
    """Gives a function that waits for a stop signal. Afterwards, another one kills at once."""
    # The kernel may hand a signal to any thread; the wakeup descriptor reaches this one anyway.
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        poll = select.poll()
        poll.register(reader, select.POLLIN)
        before = signal.set_wakeup_fd(writer.fileno())
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: None)
        try:
            yield lambda wait_s: bool(poll.poll(None if wait_s is None else wait_s * 1000))
        finally:
            for number in _STOP_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            signal.set_wakeup_fd(before)
