"""`kvlink events`: follow a daemon's events."""

import contextlib
import json as jsons
import os
import sys
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any

import typer
import zmq

import kvlink
from kvlink import address
from kvlink.cli import show
from kvlink.cli.options import Config, Control, find_control
from kvlink.daemon.config import load
from kvlink.daemon.monitoring.logs import words
from kvlink.runtime import zeromq

_JOIN_S = 5.0
_QUIET_MS = 500  # then we ask whether the daemon is still there
_HEAD = ("seq", "kind", "time", "daemon", "incarnation")


def events(
    control: Control = None,
    config: Config = None,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Print the daemon's events as they happen, until Ctrl-C."""
    settings = load(config, control=control)
    control = address.endpoint(settings.control or find_control())
    with (
        contextlib.suppress(KeyboardInterrupt),
        kvlink.connect(control, secret=settings.secret) as node,
        zmq.Context() as context,
        context.socket(zmq.SUB) as socket,
    ):
        socket.linger = 0
        status = node.status()
        endpoint = _reachable(status.get("events"), control)
        if endpoint.startswith("tcp://"):
            if not settings.secret:
                raise kvlink.AuthError(f"the events at {endpoint} need the daemon's secret")
            zeromq.secure(socket, endpoint, settings.secret)
        socket.subscribe(b"")
        socket.connect(zeromq.resolved(endpoint))
        if not socket.poll(int(_JOIN_S * 1000)):  # the daemon greets each subscriber
            raise kvlink.LinkError(
                f"no events came from {endpoint} in {_JOIN_S:g} s: check its reach and secret"
            )
        try:
            for event in _follow(socket, node, status["incarnation"]):
                show.result(event, "" if json else _line(event), json=json)
        except BrokenPipeError:  # as in `kvlink events | head`; the exit would flush again
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _reachable(endpoint: str | None, control: str) -> str:
    """Events that are bound to every address are dialled at the control socket's."""
    if endpoint is None:
        raise kvlink.NotFoundError("the daemon publishes no events: give it the setting events")
    if endpoint.startswith("ipc://"):
        return endpoint
    host, port = address.split(endpoint)
    if host in ("0.0.0.0", "::"):
        here = "::1" if ":" in host else "127.0.0.1"
        host = address.split(control)[0] if control.startswith("tcp://") else here
    return f"tcp://{address.join(host, port)}"


def _follow(
    socket: "zmq.Socket[bytes]", node: kvlink.Client, incarnation: str
) -> Iterator[dict[str, Any]]:
    last = None
    while True:
        if not socket.poll(_QUIET_MS):
            with contextlib.suppress(kvlink.DeadlineError):  # stalled, but not gone
                node.status()
            continue
        event = jsons.loads(socket.recv_multipart()[1])
        if event["incarnation"] != incarnation:
            raise kvlink.ClosedError("the daemon has restarted")
        if last is not None and (missed := event["seq"] - last - 1):
            yield {"kind": "gap", "time": time.time(), "missed": missed}
        last = event["seq"]
        yield event


def _line(event: dict[str, Any]) -> str:
    at = datetime.fromtimestamp(event["time"]).time().isoformat("milliseconds")
    rest = words({name: value for name, value in event.items() if name not in _HEAD})
    return f"{at} {event.get('seq', '-'):>6} {event['kind']} {rest}".rstrip()
