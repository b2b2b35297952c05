"""The options that commands share, and the daemon that they name."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import kvlink
from kvlink import address
from kvlink.daemon import folder
from kvlink.daemon.config import load
from kvlink.errors import InvalidRequestError

Control = Annotated[
    str | None,
    typer.Option(
        metavar="ENDPOINT",
        help="The daemon's control endpoint, such as ipc:///run/kvlink/control. Or KVLINK_CONTROL.",
    ),
]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A TOML file of settings. Or KVLINK_CONFIG.")
]
Transport = Annotated[str, typer.Option(metavar="NAME", help="auto, tcp, local, nixl or mooncake.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

SYSTEM_SOCKET = Path("/run/kvlink/control")  # as in systemd/kvlink.service


def connect(control: str | None, config: Path | None) -> kvlink.Client:
    settings = load(config, control=control)
    return kvlink.connect(settings.control or find_control(), secret=settings.secret)


@contextlib.contextmanager
def connect_all(control: str | None, config: Path | None) -> Iterator[list[kvlink.Client]]:
    """The daemon, or those of all the engines' workers."""
    settings = load(config, control=control)
    given = settings.control and address.endpoint(settings.control)
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(kvlink.connect(each, secret=settings.secret))
            for each in ((folder.workers(given) or [given]) if given else _find_all())
        ]


def find_control() -> str:
    if len(found := _find_all()) > 1:
        raise InvalidRequestError(
            f"{len(found)} engine workers run a daemon: give --control and one of "
            + " ".join(found)
        )
    return found[0]


def _find_all() -> list[str]:
    """This user's plain `kvlink serve`, or else its engines' daemons, or the systemd unit's."""
    if os.path.exists(folder.path() / folder.PLAIN):
        return [folder.endpoint()]
    if engines := folder.engines():
        return engines
    return [f"ipc://{SYSTEM_SOCKET}" if os.path.exists(SYSTEM_SOCKET) else folder.endpoint()]
