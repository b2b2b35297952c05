"""Commands that ask a running daemon. None of them imports torch."""

from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import asdict

import kvlink
from kvlink.cli import show
from kvlink.cli.options import Config, Control, Json, find_control
from kvlink.daemon.config import load

_ADDRESS = typer.Argument(metavar="ADDRESS", help="The peer, as HOST:PORT.")


def connect(control: str | None, config: Path | None) -> kvlink.Client:
    settings = load(config, control=control)
    return kvlink.connect(settings.control or find_control(), secret=settings.secret)


def link(
    address: Annotated[str, _ADDRESS],
    transport: Annotated[str, typer.Option(help="auto, tcp, local, nixl or mooncake.")] = "auto",
    control: Control = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Link the daemon to a peer."""
    with connect(control, config) as node:
        peer = node.link(address, transport=transport)
    line = f"linked to {peer.name} ({peer.role}) at {peer.address} over {peer.transport}"
    show.result(asdict(peer), line, json=json)


def unlink(
    address: Annotated[str, _ADDRESS],
    force: Annotated[bool, typer.Option("--force", help="Cancel running transfers.")] = False,
    control: Control = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """End a link, once its running transfers have ended."""
    with connect(control, config) as node:
        node.unlink(address, force=force)
    show.result({"address": address}, f"unlinked {address}", json=json)


def check(
    address: Annotated[
        str | None,
        typer.Argument(metavar="ADDRESS", help="The peer. Default: the daemon itself."),
    ] = None,
    control: Control = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Check that a peer answers, or that the daemon itself is healthy."""
    with connect(control, config) as node:
        if address is None:
            state = node.status()
            data = {key: state[key] for key in ("address", "name", "role", "healthy")}
            if not state["healthy"]:
                raise kvlink.KVLinkError(f"{show.who(data)} is not healthy: its work has stalled")
            line = f"{show.who(data)} is healthy"
        else:
            peer = node.check(address)
            data = asdict(peer)
            line = f"{show.who(data)} answered in {show.duration(peer.seconds)}"
            line += f" over {peer.transport}" + (f" ({peer.why})" if peer.why else "")
    show.result(data, line, json=json)


def status(control: Control = None, config: Config = None, json: Json = False) -> None:
    """Show the daemon's links, entities, transfers, caches and keys."""
    with connect(control, config) as node:
        state = node.status()
    show.result(state, show.status(state), json=json)
