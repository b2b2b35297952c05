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

ONLY_IPV6 = """
import subprocess, kvlink
for words in ("link set lo up", "address add fd00:77::5/64 dev lo nodad"):
    subprocess.run(["ip", *words.split()], check=True)
with kvlink.start("[::]:0", secret="s") as p, kvlink.start(secret="s") as d:
    print(d.check(p.address).address)
try:
    kvlink.start("0.0.0.0:0", secret="s")
except kvlink.InvalidRequestError as error:
    print(error)
"""


def test_8_daemons_on_port_0_each_answer_at_their_own_address(fleet):
    nodes = [fleet.node("embedded" if n > 1 else "standalone", name=f"n{n}") for n in range(8)]
    assert [nodes[0].check(node.address).name for node in nodes] == [f"n{n}" for n in range(8)]


def run_alone(program):
    """In a network namespace, so that it listens on loopback only."""
    alone = ["unshare", "--map-root-user", "--net"]
    if subprocess.run(["sh", "-c", f"{' '.join(alone)} ip link"], capture_output=True).returncode:
        pytest.skip("needs a network namespace and ip")
    command = [*alone, sys.executable, "-c", program]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert not done.returncode, done.stderr
    return done.stdout


def test_a_daemon_on_every_interface_advertises_an_address_that_can_be_dialled():
    assert run_alone(EVERYWHERE).startswith("127.")


def test_a_host_with_only_ipv6_advertises_that_or_asks_what_to_advertise():
    reached, refusal = run_alone(ONLY_IPV6).splitlines()
    assert reached.startswith("[fd00:77::5]:") and "set advertise" in refusal
