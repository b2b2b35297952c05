"""`kvlink link`, `unlink` and `check`."""

from typing import Annotated

import typer
from msgspec.structs import asdict

import kvlink
from kvlink.cli import show
from kvlink.cli.options import Config, Control, Json, Transport, connect

_ADDRESS = typer.Argument(metavar="ADDRESS", help="The peer, as HOST:PORT.")


def link(
    address: Annotated[str, _ADDRESS],
    transport: Transport = "auto",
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
