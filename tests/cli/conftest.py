import json
import os
import select
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

KVLINK = [str(Path(sys.executable).with_name("kvlink"))]
OUTSIDE = ("KVLINK_", "NOTIFY_SOCKET", "WATCHDOG_", "CREDENTIALS_DIRECTORY")


class Shell:
    """Runs the installed `kvlink` command, with its own TMPDIR and no outside settings."""

    def __init__(self, folder):
        self.folder, self.started = folder, []
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(OUTSIDE)}
        self.env["TMPDIR"] = str(folder)
        self.env.pop("PYTHONUNBUFFERED", None)

    def start(self, *args, program=KVLINK, **env):
        process = subprocess.Popen(
            [*program, *map(str, args)],
            env=self.env | {key: str(value) for key, value in env.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.started.append(process)
        return process

    def run(self, *args, **env):
        process = self.start(*args, **env)
        out, err = process.communicate(timeout=180)
        return subprocess.CompletedProcess(args, process.returncode, out, err)

    def text(self, *args, **env):
        done = self.run(*args, **env)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    def json(self, *args, **env):
        return json.loads(self.text(*args, "--json", **env))

    def fails(self, *args, code=1, **env):
        """The one line that a failing command printed."""
        done = self.run(*args, **env)
        assert (done.returncode, done.stdout) == (code, ""), done.stderr
        (line,) = done.stderr.splitlines()
        assert line.startswith("kvlink: ")
        return line

    def first_line(self, process):
        assert select.select([process.stdout], [], [], 60)[0], "it printed nothing"
        line = process.stdout.readline()
        assert line, process.stderr.read()
        return line

    def serve(self, *args, **env):
        """A running daemon's process, with its `address` and `control`."""
        control = f"ipc://{self.folder}/{len(self.started)}/control"
        process = self.start("serve", "--json", "--control", control, *args, **env)
        vars(process).update(json.loads(self.first_line(process)))
        return process


@pytest.fixture
def shell():
    with tempfile.TemporaryDirectory(prefix="kv") as folder:  # short: it holds sockets
        shell = Shell(Path(folder))
        yield shell
        for process in shell.started:
            with process:
                process.kill()
