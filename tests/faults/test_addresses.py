"""Every daemon has an address of its own that peers can dial."""

import subprocess
import sys

import pytest

from tests.support.nodes import ROOT

EVERYWHERE = """
import subprocess, kvlink
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
with kvlink.start("0.0.0.0:0", secret="s") as p, kvlink.start(secret="s") as d:
    print(d.check(p.address).address)
"""


def test_8_daemons_on_port_0_each_answer_at_their_own_address(fleet):
    nodes = [fleet.node("embedded" if n > 1 else "standalone", name=f"n{n}") for n in range(8)]
    assert [nodes[0].check(node.address).name for node in nodes] == [f"n{n}" for n in range(8)]


def test_a_daemon_on_every_interface_advertises_an_address_that_can_be_dialled():
    alone = ["unshare", "--map-root-user", "--net"]  # so that it listens on loopback only
    if subprocess.run(["sh", "-c", f"{' '.join(alone)} ip link"], capture_output=True).returncode:
        pytest.skip("needs a network namespace and ip")
    command = [*alone, sys.executable, "-c", EVERYWHERE]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.stdout.startswith("127."), done.stderr
