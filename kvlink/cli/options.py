"""The options that commands share, and the daemon that they name."""

import os
from pathlib import Path
from typing import Annotated

import typer

import kvlink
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


def find_control() -> str:
    """This user's plain `kvlink serve`, or else its one engine's daemon, or the systemd unit's."""
    if os.path.exists(folder.path() / folder.PLAIN):
        return folder.endpoint()
    engines = folder.engines()
    if len(engines) > 1:
        raise InvalidRequestError(
            f"{len(engines)} engine workers run a daemon: give --control and one of "
            + " ".join(engines)
        )
    if engines:
        return engines[0]
    return f"ipc://{SYSTEM_SOCKET}" if os.path.exists(SYSTEM_SOCKET) else folder.endpoint()
