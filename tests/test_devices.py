"""The device tests, each in a process of its own, since a stand-in device is process-wide."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kvlink
from tests.support.kv import PAGED
from tests.support.nodes import ROOT

QUICK = "block_table and embedded and pull"


def run_on(device, *arguments):
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "--device", device]
    done = subprocess.run([*command, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_kv_moves_on_an_npu():
    run_on("npu", "tests/transport/test_contract.py", "-k", QUICK)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_device_paths_hold_in_the_engines_process_on_a_gpu():
    run_on("cuda", "tests/transport/on_device", "-k", "not standalone")


@pytest.mark.full
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("device", ["cuda", "npu"])
def test_the_transport_contract_holds_in_both_modes(device):
    suites = ("on_device", "test_contract.py", "test_interruptions.py", "test_store.py")
    run_on(device, *(f"tests/transport/{suite}" for suite in suites))


@pytest.mark.full
def test_a_released_daemon_takes_and_gives_a_devices_kv():
    run_on("npu", "tests/test_releases.py", "-k", "released_daemon and large")


@pytest.mark.parametrize("device", ["meta", "cuda:99"])
def test_a_device_that_is_not_here_is_refused(fleet, device):
    with pytest.raises(kvlink.InvalidRequestError, match=f"there is no device {device}"):
        fleet.node().allocate(1, (4, 4), torch.half, device=device)


@pytest.mark.parametrize("mode", ["standalone"])
def test_a_daemon_that_moves_only_host_memory_does_not_load_torch(make_pair):
    pair = make_pair()
    src, dst = pair.source(PAGED.but(dim=4)), pair.poisoned(PAGED.but(dim=4))
    pair.move("pull", src, ([1, 3],), dst, ([2, 0],))
    for served in pair.served:
        assert "libtorch" not in Path(f"/proc/{served.pid}/maps").read_text()
