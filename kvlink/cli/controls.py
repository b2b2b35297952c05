"""Commands that steer a running daemon: pause, resume, abort, drain, role, sleep and wake."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from kvlink.cli import show
from kvlink.cli.options import Config, Control, Json, connect, connect_all
from kvlink.client.cache import set_asleep

_CACHE = typer.Argument(metavar="CACHE", min=0, max=1 << 62, help="An id from `kvlink status`.")
_SHOWN_KEYS = 10


def pause(control: Control = None, config: Config = None, json: Json = False) -> None:
    """Refuse new keys and transfers. Running ones finish."""
    with connect(control, config) as node:
        node.pause()
    show.result({"paused": True}, "paused", json=json)


def resume(control: Control = None, config: Config = None, json: Json = False) -> None:
    """Take new work again."""
    with connect(control, config) as node:
        node.resume()
    show.result({"paused": False}, "resumed", json=json)


def abort(
    keys: Annotated[list[str] | None, typer.Argument(metavar="KEY", help="Keys to end.")] = None,
    all: Annotated[bool, typer.Option("--all", help="Every key and transfer.")] = False,
    control: Control = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """End keys and their transfers."""
    if bool(keys) == all:
        raise typer.BadParameter("give either keys or --all")
    with connect(control, config) as node:
        found = node.abort(keys or None, all=all)
    line = f"aborted {_listed(found['aborted'])}"
    line += f"; did not find {_listed(found['not_found'])}" if found["not_found"] else ""
    show.result(found, line, json=json)


def drain(
    grace: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Default: the daemon's drain_grace_s."),
    ] = None,
    all: Annotated[bool, typer.Option("--all", help="The daemons of all engine workers.")] = False,
    control: Control = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Take no new work, serve what is published, and then stop."""
    if all:
        with connect_all(control, config) as nodes, ThreadPoolExecutor(len(nodes)) as pool:
            ends = list(pool.map(lambda node: node.drain(grace), nodes))
        found = {"aborted": list(dict.fromkeys(key for end in ends for key in end["aborted"]))}
    else:
        with connect(control, config) as node:
            found = node.drain(grace)
    late = f"; aborted {_listed(found['aborted'])}" if found["aborted"] else ""
    show.result(found, f"drained{late}", json=json)


def role(
    role: Annotated[str, typer.Argument(metavar="ROLE", help="prefill, decode or mixed.")],
    control: Control = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Switch the role that peers see."""
    with connect(control, config) as node:
        node.switch_role(role)
    show.result({"role": role}, f"the role is now {role}", json=json)


def sleep(
    cache: Annotated[int, _CACHE],
    control: Control = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """End a cache's keys and give its memory back. Its content is lost."""
    _set_asleep(cache, control, config, asleep=True, json=json)


def wake(
    cache: Annotated[int, _CACHE],
    control: Control = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Restore a sleeping cache's memory."""
    _set_asleep(cache, control, config, asleep=False, json=json)


def _set_asleep(
    cache: int, control: str | None, config: Path | None, *, asleep: bool, json: bool
) -> None:
    with connect(control, config) as node:
        set_asleep(node._daemon, cache, asleep=asleep)
    line = f"cache {cache} is {'asleep' if asleep else 'awake'}"
    show.result({"cache": cache, "asleep": asleep}, line, json=json)


def _listed(keys: list[str]) -> str:
    more = f" and {len(keys) - _SHOWN_KEYS} more" if len(keys) > _SHOWN_KEYS else ""
    return (", ".join(map(repr, keys[:_SHOWN_KEYS])) or "no keys") + more
