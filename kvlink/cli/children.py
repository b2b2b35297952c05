"""The child processes of `demo` and `bench`, none of which outlives its command."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from kvlink.errors import KVLinkError

_PR_SET_PDEATHSIG = 1


class Child:
    """A Python module that answers with one line on stdout, or says on stderr why it cannot."""

    def __init__(self, name: str, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        self._name, self._process, self._log = name, process, log

    def answer(self) -> bytes:
        assert self._process.stdout is not None
        line: bytes = self._process.stdout.readline()
        if line:
            return line
        code = self._process.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        if code < 0:
            why = f"it got signal {-code} ({signal.strsignal(-code)})"
        else:
            why = lines[-1].removeprefix("kvlink: ") if lines else f"it exited with status {code}"
        raise KVLinkError(f"the {self._name} failed: {why}")


@contextlib.contextmanager
def child(name: str, module: str, *arguments: str) -> Iterator[Child]:
    """Run `python -m module` until the block ends, or this process does."""
    # The child imports what we do, and the settings of the user's own daemons are not for it.
    env = {key: value for key, value in os.environ.items() if not key.startswith("KVLINK_")}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def die_with_parent() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)

    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            env=env,
            start_new_session=True,  # Ctrl-C is for us alone
            preexec_fn=die_with_parent,
        ) as process,
    ):
        try:
            yield Child(name, process, log)
        finally:
            process.kill()


@contextlib.contextmanager
def daemon(name: str, folder: Path, *flags: str) -> Iterator[tuple[str, str]]:
    """A standalone daemon's address and control endpoint."""
    control = f"ipc://{folder / name}"
    with child(f"{name} daemon", "kvlink", "serve", "--json", "--control", control, *flags) as it:
        yield msgspec.json.decode(it.answer())["address"], control


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """A private folder. Inside the block, a stop signal unwinds the stack, which cleans up."""
    stops = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    heeded = [stop for stop in stops if signal.getsignal(stop) != signal.SIG_IGN]  # as under nohup
    before = {stop: signal.signal(stop, lambda got, _: sys.exit(128 + got)) for stop in heeded}
    try:
        with tempfile.TemporaryDirectory(prefix="kvlink-demo-") as folder:
            yield Path(folder)
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)
