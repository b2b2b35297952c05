"""The options that commands share, and the control endpoint when none is given."""

import os
import stat
from pathlib import Path
from typing import Annotated

import typer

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
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

SYSTEM_SOCKET = Path("/run/kvlink/control")  # as in systemd/kvlink.service


def own_control() -> str:
    """Where a plain `kvlink serve` is controlled, in a folder that only this user can enter."""
    path = _own_socket()
    folder = path.parent
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
    except OSError as error:
        raise InvalidRequestError(
            f"cannot make the control folder {folder}: {error.strerror}; give --control"
        ) from None
    # Anyone can make this name first, and would then pose as the daemon.
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise InvalidRequestError(
            f"the control folder {folder} is not private to this user: remove it, or give --control"
        )
    return f"ipc://{path}"


def find_control() -> str:
    """This user's plain `kvlink serve`, or else the systemd unit's where that is in reach."""
    if not os.path.exists(_own_socket()) and os.path.exists(SYSTEM_SOCKET):
        return f"ipc://{SYSTEM_SOCKET}"
    return own_control()


def _own_socket() -> Path:
    # Not XDG_RUNTIME_DIR: it goes at logout, and cron, sudo and `docker exec` do not set it.
    return Path(os.environ.get("TMPDIR") or "/tmp", f"kvlink-{os.geteuid()}", "control").absolute()
