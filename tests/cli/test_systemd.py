import select
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kvlink
from kvlink.cli import options
from kvlink.settings import Settings

FOLDER = Path(__file__).parents[2] / "systemd"
UNIT = (FOLDER / "kvlink.service").read_text()
INSTALLED = str(Path(sys.executable).with_name("kvlink"))

needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")


def values(key):
    return [line.partition("=")[2] for line in UNIT.splitlines() if line.startswith(f"{key}=")]


def analyze(*args):
    done = subprocess.run(["systemd-analyze", *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def systemd(shell):
    """systemd's end of the notify socket, for every command of the shell."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        shell.env["NOTIFY_SOCKET"] = path = str(shell.folder / "notify")
        sock.bind(path)
        sock.settimeout(60)
        yield sock


@needs_systemd
def test_the_unit_verifies_with_no_warning(tmp_path):
    unit = tmp_path / "kvlink.service"
    unit.write_text(UNIT.replace("/opt/kvlink/bin/kvlink", INSTALLED))
    # A mistyped directive is only a warning, and so is a fault in one of the machine's own units.
    assert "kvlink" not in analyze("verify", unit).stderr


@needs_systemd
def test_the_hardening_allows_what_shared_memory_and_local_links_need():
    def calls(names):
        found = {name for name in names if not name.startswith("@")}
        for group in set(names) - found:
            lines = analyze("syscall-filter", group).stdout.splitlines()[1:]
            found |= calls([line.strip() for line in lines if line.strip()[:1] not in ("", "#")])
        return found

    allow, deny = values("SystemCallFilter")
    allowed = calls(allow.split()) - calls(deny.removeprefix("~").split())
    assert allowed >= {"memfd_create", "fallocate", "process_vm_readv", "flock", "chown"}
    assert not allowed & {"ptrace", "process_vm_writev"}
    for key in ("DynamicUser", "PrivateUsers", "PrivatePIDs", "ProcSubset"):
        assert not values(key)
    # And what devices and RDMA need.
    assert allowed >= {"ioctl", "mlock", "mbind", "pidfd_open", "execve"}
    assert values("LimitMEMLOCK") == ["infinity"]
    for key in ("PrivateDevices", "ProtectClock", "DevicePolicy", "MemoryDenyWriteExecute"):
        assert not values(key)


def test_the_units_command_starts_pings_and_stops(shell, systemd):
    (command,), (credential,) = values("ExecStart"), values("LoadCredential")
    assert f"--control ipc://{options.SYSTEM_SOCKET}" in command
    command = command.replace("/etc/kvlink", str(FOLDER)).replace("/run/kvlink", str(shell.folder))
    (shell.folder / credential.partition(":")[0]).write_text("from systemd\n")
    process = shell.start(
        *shlex.split(command)[1:],
        KVLINK_LISTEN="127.0.0.1:0",
        CREDENTIALS_DIRECTORY=shell.folder,
        WATCHDOG_USEC=200_000,
    )

    ready, status = systemd.recv(4096).decode().splitlines()
    assert (ready, status) == ("READY=1", f"STATUS={shell.first_line(process).strip()}")
    with kvlink.start(secret="from systemd") as node:
        assert node.link(status.split()[2].rstrip(",")).role == "mixed"
    assert [systemd.recv(4096) for _ in range(3)] == [b"WATCHDOG=1"] * 3

    process.terminate()
    while (message := systemd.recv(4096)) == b"WATCHDOG=1":
        pass
    stopping, status, extension = message.decode().splitlines()
    assert (stopping, status) == ("STOPPING=1", "STATUS=draining")
    asked_s = int(extension.removeprefix("EXTEND_TIMEOUT_USEC=")) / 1e6
    assert Settings().drain_grace_s < asked_s <= int(*values("TimeoutStopSec"))
    assert process.wait(30) == 0


def test_a_long_drain_extends_the_stop_timeout_and_feeds_the_watchdog(shell, systemd):
    process = shell.serve(KVLINK_DRAIN_GRACE_S=600, WATCHDOG_USEC=200_000)
    with kvlink.connect(process.control) as node:
        lease = node.publish("k", node.allocate(1, (2, 8), torch.half).region([1]))
        process.terminate()
        while not (message := systemd.recv(4096)).startswith(b"STOPPING=1"):
            pass
        assert int(message.rpartition(b"=")[2]) > 600e6
        assert [systemd.recv(4096) for _ in range(8)] == [b"WATCHDOG=1"] * 8
        lease.cancel()
        assert process.wait(30) == 0


# The real command, with a thread that takes the daemon's lock between two lines of its input.
JAMMED = """
import gc, sys, threading
from kvlink.cli import main
from kvlink.daemon.core import Core

def jam():
    sys.stdin.readline()
    (core,) = (found for found in gc.get_objects() if type(found) is Core)
    with core.runtime.lock:
        sys.stdin.readline()

threading.Thread(target=jam, daemon=True).start()
main()
"""


@pytest.mark.slow
def test_the_watchdog_gets_no_ping_while_the_daemon_is_stuck(shell, systemd):
    process = shell.serve(program=[sys.executable, "-c", JAMMED], WATCHDOG_USEC=400_000)
    assert systemd.recv(4096).startswith(b"READY=1")
    assert systemd.recv(4096) == b"WATCHDOG=1"

    print(file=process.stdin, flush=True)
    while select.select([process.stderr, systemd], [], [], 60)[0] == [systemd]:
        systemd.recv(4096)
    assert "not healthy" in process.stderr.readline()
    while select.select([systemd], [], [], 0)[0]:
        systemd.recv(4096)
    shell.fails("check", "--control", process.control)
    assert not select.select([systemd], [], [], 0)[0]

    print(file=process.stdin, flush=True)
    assert systemd.recv(4096) == b"WATCHDOG=1"
    assert shell.json("check", "--control", process.control)["healthy"]


def test_a_daemon_that_cannot_start_is_never_ready(shell, systemd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        shell.fails("serve", "--listen", f"127.0.0.1:{taken.getsockname()[1]}")
    systemd.setblocking(False)
    with pytest.raises(BlockingIOError):
        systemd.recv(4096)
