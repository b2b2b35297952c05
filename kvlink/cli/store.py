"""`kvlink store`: what the daemon's store holds, and clearing it."""

from typing import Annotated

import typer
from rich.filesize import decimal

from kvlink.cli import show
from kvlink.cli.options import Config, Control, Json, connect
from kvlink.cli.show import Data
from kvlink.errors import NotFoundError, printable


def store(
    clear: Annotated[str | None, typer.Option(metavar="TAG", help="Forget one tag.")] = None,
    clear_all: Annotated[bool, typer.Option("--clear-all", help="Forget everything.")] = False,
    control: Control = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Show the store's size, hit rate and tags, or clear it."""
    if clear is not None and clear_all:
        raise typer.BadParameter("give either --clear or --clear-all")
    with connect(control, config) as node:
        if clear is not None or clear_all:
            count = node.clear_store(clear, all=clear_all)
            show.result({"cleared_chunks": count}, f"cleared {count} chunks", json=json)
            return
        state = node.status().get("store")
    if state is None:
        raise NotFoundError("this daemon has no store: start it with --store-bytes")
    tags = [
        f"{printable(t['tag'])}: {t['chunks']} chunks of {decimal(t['chunk_bytes'])}"
        for t in state["tags"]
    ]
    more = [f"and {count} more"] if (count := state["tag_count"] - len(tags)) else []
    failing = f", failing: {printable(state['disk_error'])}" if state["disk_error"] else ""
    rows = {
        "memory": _tier(state["memory"]),
        "disk": _tier(state["disk"]) + failing,
        "hit rate": f"{hit_rate(state)} of {state['asked_tokens']} tokens",
        "tags": "\n".join(tags + more) or "none",
    }
    show.result(state, show.fields(rows), json=json)


def hit_rate(state: Data) -> str:
    return f"{state['hit_tokens'] / max(1, state['asked_tokens']):.0%}"


def _tier(tier: Data | None) -> str:
    if tier is None:
        return "none"
    return f"{decimal(tier['used_bytes'])} of {decimal(tier['bytes'])}, {tier['chunks']} chunks"
