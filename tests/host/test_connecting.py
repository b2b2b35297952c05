"""A standalone daemon may be out of reach, or exit at any point of a connect or a call."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import kvlink
from tests.support.nodes import WAIT_S


def test_a_call_never_writes_a_file_that_took_the_clients_descriptor(fleet, monkeypatch, tmp_path):
    served = fleet.serve()
    node, write, files = kvlink.connect(served.control), os.eventfd_write, []

    def late(fd, value):
        monkeypatch.undo()
        served.kill()
        node._daemon._stopped.result(WAIT_S)
        files.extend((tmp_path / str(n)).open("wb", buffering=0) for n in range(fd + 1))
        write(fd, value)

    monkeypatch.setattr(os, "eventfd_write", late)
    with pytest.raises(kvlink.ClosedError):
        node.abort([str(n) * 100 for n in range(2000)])  # too long for one packet
    for file in files:
        file.close()
    assert files and not any(Path(file.name).read_bytes() for file in files)


def test_a_socket_that_goes_as_we_connect_is_no_denied_permission(fleet, monkeypatch):
    served, stat = fleet.serve(), os.stat
    served.kill()
    path = served.control.removeprefix("ipc://")

    def then_it_goes(name, *args, **options):
        found = stat(name, *args, **options)
        if name == path:
            os.unlink(path)
        return found

    monkeypatch.setattr(os, "stat", then_it_goes)
    with pytest.raises(kvlink.LinkError, match="no daemon answered"):
        kvlink.connect(served.control, timeout_s=0.2)


def test_a_socket_that_we_may_not_use_is_refused_at_once(fleet):
    served = fleet.serve()
    for path in Path(served.control.removeprefix("ipc://")).parent.iterdir():
        path.chmod(0)
    code = """
import os, sys, kvlink, kvlink.client.standalone
if os.geteuid() == 0:
    os.seteuid(65534)
kvlink.connect(sys.argv[1], timeout_s=60)
"""
    done = subprocess.run([sys.executable, "-c", code, served.control], capture_output=True)
    assert b"AuthError: permission denied" in done.stderr
