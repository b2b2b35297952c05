"""The `kvlink` command. To add a subcommand, write a function and list it here.

Only `bench` and the processes of `demo` import torch, so the other commands start quickly.
"""

import io
import sys
from importlib import metadata
from typing import Annotated, Any, NoReturn

import typer

from kvlink.cli import bench, controls, demo, events, links, serve, status, store, top
from kvlink.errors import KVLinkError, printable

# typer does not export UsageError, which is click's or its own according to its version.
_UsageError: Any = typer.BadParameter.__base__

_app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's help shows a flag as if it took a value
)
_ADMIN = (links.link, links.unlink, links.check, status.status, top.top, events.events)
_WORK = (controls.pause, controls.resume, controls.abort, controls.drain)
_STATE = (controls.role, controls.sleep, controls.wake, store.store)
for _command in (serve.serve, *_ADMIN, *_WORK, *_STATE, bench.bench, demo.demo):
    _app.command()(_command)


def _version(asked: bool) -> None:
    if asked:
        print(f"kvlink {metadata.version('kvlink')}")
        raise typer.Exit


@_app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Move KV caches between LLM prefill and decode workers."""


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a peer's name may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(_app(sys.argv[1:] or ["--help"], prog_name="kvlink", standalone_mode=False))
    except KVLinkError as error:
        _fail(str(error), 1)
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "kvlink"
        _fail(f"{error.format_message()} (see {command} --help)", 2)


def _fail(why: str, code: int) -> NoReturn:
    print(f"kvlink: {printable(why)}", file=sys.stderr)
    sys.exit(code)
