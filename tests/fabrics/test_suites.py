"""The libraries open ports of their own, so they run only where there is nothing but loopback."""

import importlib.util
import os
import subprocess
import sys

import pytest

import kvlink
from kvlink.settings import FABRICS
from tests.support.nodes import ROOT
from tests.support.tiers import tiered

MODULES = {"nixl": ["nixl_cu12", "nixl_cu13"], "mooncake": ["mooncake"]}
TCP_MODES = {"UCX_TLS": "tcp", "MC_FORCE_TCP": "1", "GLOG_minloglevel": "2"}
SUITES = [
    "tests/fabrics/on_fabric",
    "tests/transport/test_contract.py",
    "tests/transport/test_interruptions.py",
    "tests/transport/test_store.py",
    "tests/resharding",
    "tests/faults",
]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", tiered(FABRICS, quick=0, slow=1))
def test_the_contract_store_resharding_and_fault_tests_pass_over(name):
    if not any(map(importlib.util.find_spec, MODULES[name])) and "CI" not in os.environ:
        pytest.skip(f"needs the {name} extra")
    alone = ["unshare", "-rn" if os.getuid() else "-n", "sh", "-c", 'ip link set lo up; exec "$@"']
    command = [
        "sh",
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-m",
        "not slow",
    ]
    done = subprocess.run(
        [*alone, *command, "--fabric", name, *SUITES],
        cwd=ROOT,
        env=os.environ | TCP_MODES,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", FABRICS)
def test_a_missing_library_is_an_error_that_names_the_extra(fleet, monkeypatch, name):
    for module in ("nixl_cu12._bindings", "nixl_cu13._bindings", "mooncake.engine"):
        monkeypatch.setitem(sys.modules, module, None)
    p, d = fleet.node(), fleet.node()
    with pytest.raises(kvlink.InvalidRequestError, match=rf"\.\[{name}\]"):
        d.link(p.address, transport=name)
    assert d.link(p.address, transport="tcp").transport == "tcp"


def test_an_unknown_fabric_in_the_settings_is_refused():
    with pytest.raises(kvlink.InvalidRequestError, match="fabrics is 'nixl,rdma'"):
        kvlink.start(fabrics="nixl,rdma")
