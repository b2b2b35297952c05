"""`kvlink status`: a daemon's state, as tables."""

from collections.abc import Iterable
from datetime import timedelta

from rich import filesize
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from kvlink.cli import show
from kvlink.cli.options import Config, Control, Json, connect_all
from kvlink.cli.show import Data
from kvlink.errors import printable

_WHOLE = ("address", "id")  # people copy these, so other columns wrap first


def status(control: Control = None, config: Config = None, json: Json = False) -> None:
    """Show the daemon's links, entities, transfers, caches and keys."""
    with connect_all(control, config) as nodes:
        states = sorted((node.status() for node in nodes), key=show.who)
    show.results([(state, _shown(state)) for state in states], json=json)


def _shown(state: Data) -> Group:
    links, keys = state["links"], state["keys"]
    health = "healthy" if state["healthy"] else "NOT HEALTHY"
    health += "".join(f", {word}" for word in ("paused", "draining") if state[word])
    uptime = timedelta(seconds=round(state["uptime_s"]))
    listed = f" (the oldest {len(keys)})" if len(keys) < state["key_count"] else ""
    return Group(
        _text(f"{show.who(state)}: {health}, up {uptime}, {state['running']} running"),
        *_table(f"Links: {len(links)}", map(_link, links)),
        *(_text(f"{link['address']}: {note}") for link in links if (note := _note(link))),
        *_table("Transfers", map(_transfers, filter(_used, links)), optional=True),
        *_table(f"Caches: {len(state['caches'])}", map(_cache, state["caches"])),
        *_table(f"Keys: {state['key_count']}{listed}", map(_key, keys)),
        *_table(
            "Errors",
            ({"kind": kind, "count": count} for kind, count in state["errors"].items()),
            optional=True,
        ),
    )


def _link(link: Data) -> Data:
    return {
        "address": link["address"],
        "dir": link["direction"],
        "name": link["name"],
        "role": link["role"],
        "state": link["state"],
        "transport": link["transport"],
        "entities": " ".join(f"{entity['id']}:{entity['state']}" for entity in link["entities"]),
    }


def _note(link: Data) -> str | None:
    return link["error"] or link["why"] or None


def _used(link: Data) -> bool:
    return bool(link["queued"] or link["transfers"]["count"] or link["transfers"]["failed"])


def _transfers(link: Data) -> Data:
    done = link["transfers"]
    return {
        "address": link["address"],
        "dir": link["direction"],
        "queued": link["queued"],
        "count": done["count"],
        "failed": done["failed"],
        "bytes": filesize.decimal(done["bytes"]),
    } | {
        k: show.duration(done[f"{k}_s"]) if done["count"] else None for k in ("min", "mean", "max")
    }


def _cache(cache: Data) -> Data:
    notes = "".join(f" ({word})" for word in ("asleep", "freed") if cache[word])
    return {
        "id": f"{cache['id']}{notes}",
        "tag": cache["tag"],
        "device": cache["device"],
        "layers": len(cache["layers"]),
        "shape": cache["shape"],
        "dtype": cache["dtype"],
        "bytes": filesize.decimal(cache["bytes"]),
        "holds": cache["holds"],
    }


def _key(key: Data) -> Data:
    return {
        "key": key["key"],
        "kind": key["kind"],
        "caches": " ".join(map(str, key["caches"])),
        "tokens": key["tokens"],
        "holds": key["holds"],
        "expires in": show.duration(key["expires_s"]),
    }


def _table(title: str, rows: Iterable[Data], *, optional: bool = False) -> list[RenderableType]:
    """A heading and its rows, whose keys are the columns. An `optional` one needs rows to show."""
    heading, listed = Text(f"\n{title}", style="bold"), list(rows)
    if not listed:
        return [] if optional else [heading]
    columns = (Column(name, overflow="fold", no_wrap=name in _WHOLE) for name in listed[0])
    table = Table(*columns, box=None, header_style="dim", pad_edge=False)
    for row in listed:
        table.add_row(*map(_text, row.values()))
    return [heading, table]


def _text(value: object) -> Text:
    return Text("-" if value in (None, "") else printable(str(value)))
