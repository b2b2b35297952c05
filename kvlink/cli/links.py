"""`kvlink link`, `unlink` and `check`."""

from typing import Annotated

import typer
from msgspec.structs import asdict

import kvlink
from kvlink.cli import show
from kvlink.cli.options import Config, Control, Json, Transport, connect, connect_all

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
    ready: Annotated[
        bool, typer.Option("--ready", help="Also fail while the daemon is paused or draining.")
    ] = False,
    control: Control = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Check that a peer answers, or that the daemon itself is healthy."""
    if ready and address is not None:
        raise typer.BadParameter("give either an address or --ready")
    with connect_all(control, config) as nodes:
        found = [_own(node, ready) if address is None else _peer(node, address) for node in nodes]
    show.results(sorted(found, key=lambda each: each[1]), json=json)


def _own(node: kvlink.Client, ready: bool) -> tuple[show.Data, str]:
    state = node.status()
    data = {key: state[key] for key in ("address", "name", "role", "healthy")}
    if not state["healthy"]:
        raise kvlink.KVLinkError(f"{show.who(data)} is not healthy: its work has stalled")
    for word in ("paused", "draining"):
        if ready and state[word]:
            raise kvlink.BusyError(f"{show.who(data)} is not ready: it is {word}")
    return data, f"{show.who(data)} is healthy"


def _peer(node: kvlink.Client, address: str) -> tuple[show.Data, str]:
    peer = node.check(address)
    data = asdict(peer)
    line = f"{show.who(data)} answered in {show.duration(peer.seconds)}"
    return data, line + f" over {peer.transport}" + (f" ({peer.why})" if peer.why else "")
