"""The folder where a user's daemons put their control sockets, unless told otherwise."""

import glob
import os
import socket
import stat
from pathlib import Path

from kvlink.errors import InvalidRequestError

PLAIN = "control"  # of a plain `kvlink serve`
ENGINE = "engine-"  # and a number: of a daemon in an engine's worker


def path() -> Path:
    # Not XDG_RUNTIME_DIR: it goes at logout, and cron, sudo and `docker exec` do not set it.
    return Path(os.environ.get("TMPDIR") or "/tmp", f"kvlink-{os.geteuid()}").absolute()


def endpoint(name: str = PLAIN) -> str:
    """A control endpoint in a folder that only this user can enter."""
    folder = path()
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
    return f"ipc://{folder / name}"


def engines() -> list[str]:
    """The endpoints of engines' daemons, but for those that killed workers have left behind."""
    names = sorted(file.name for file in path().glob(f"{ENGINE}*"))
    found = [endpoint(name) for name in names if name.removeprefix(ENGINE).isdigit()]
    return [control for control in found if _listens(control.removeprefix("ipc://"))]


def workers(control: str) -> list[str]:
    """An engine's worker n adds `-n` to the ipc:// endpoint that its server was given."""
    given = Path(control.removeprefix("ipc://"))
    if not control.startswith("ipc://") or os.path.exists(given):
        return []
    ends = [file.removeprefix(f"{given}-") for file in glob.glob(f"{glob.escape(str(given))}-*")]
    numbers = sorted((end for end in ends if end.isdecimal()), key=int)
    return [f"{control}-{number}" for number in numbers]


def _listens(file: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(file) == 0
