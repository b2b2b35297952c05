"""When a peer's memory is mapped, when it is not, and when the mapping closes."""

import contextlib
import gc
import os
import re
import signal
import socket
import threading
from pathlib import Path

import pytest
import torch
from standin import memory, rules

import kvlink
from tests.support import kv
from tests.support.nodes import WAIT_S, until

PEERS = "len(__import__('standin').memory.mappings)"


@pytest.fixture(autouse=True)
def nothing_stays_mapped():
    gc.collect()
    assert not memory.mappings


def ours_mapped_by(engine, node, device, **how):
    """A cache of ours, which the engine has pulled from."""
    src = kv.source(node, device=device, **how)
    engine("(dst := kv.poisoned(node, device=device)).nbytes")
    pull = f"node.pull({node.address!r}, kvlink.Region({src.cache.id}, [1]), dst.region([2]))"
    assert engine(f"{pull}.result().paths") == ["device_ipc"] and engine(PEERS)
    return src


@pytest.mark.parametrize("ending", ["free", "sleep", "close"])
def test_a_peer_has_unmapped_a_cache_when_this_returns(engine, node, device, ending):
    p, d = node(), engine(device)
    src = ours_mapped_by(d, p, device, allocated=True)
    {"free": lambda: src.cache.free().result(WAIT_S), "sleep": src.cache.sleep, "close": p.close}[
        ending
    ]()
    assert d(PEERS) == 0


@pytest.mark.parametrize("ending", ["unlink", "death", "close"])
def test_our_mappings_go_with_the_link(engine, node, device, pulled, ending):
    p, d = engine(device), node()
    src, dst = p.source(), kv.poisoned(d, device=device)
    d.link(p.address)
    assert len(memory.mappings) == src.spec.layers  # before any transfer, and without the probe
    pulled(d, p.address, src, dst)
    {"unlink": lambda: d.unlink(p.address), "death": p.process.kill, "close": d.close}[ending]()
    until(lambda: not memory.mappings, "the mappings to close")


def test_a_frozen_peer_delays_a_free_only_for_a_while_and_its_memory_waits(engine, node, device):
    p, d = node(peer_timeout_s=3), engine(device)
    src = ours_mapped_by(d, p, device)
    address = src.tensors[0].data_ptr()
    with d.process.stopped():
        src.cache.free().result(WAIT_S)
        del src
        gc.collect()
        assert address in memory.blocks
    until(lambda: address not in memory.blocks, "the memory to go")


def test_a_cache_that_a_frozen_peer_maps_keeps_its_memory_until_that_one_dies(engine, node, device):
    p, d = node(peer_timeout_s=3), engine(device)
    src = ours_mapped_by(d, p, device, allocated=True)
    d.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, d.process.pid, os.WSTOPPED)
    with pytest.raises(kvlink.BusyError, match="still maps the cache"):
        src.cache.sleep()
    assert src.tensors[0].untyped_storage().nbytes()
    d.process.kill()
    until(lambda: not any(t.name == "kvlink-export" for t in threading.enumerate()))
    src.cache.sleep()
    assert not src.tensors[0].untyped_storage().nbytes()


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        ("no-ipc", "IPC|cuIpcGetMemHandle"),
        ("garbled-mappings", "wrong bytes"),
        ("", "peer access|PEER_ACCESS"),
    ],
)
def test_where_a_trial_fails_the_socket_is_used_and_check_says_why(
    engine, node, kind, pulled, monkeypatch, fault, why
):
    monkeypatch.setenv("STANDIN_FAULTS", fault)
    monkeypatch.setattr(rules, "faults", {fault})
    p, d = engine(f"{kind}:{0 if fault else 2}"), node()
    src, dst = p.source(), kv.poisoned(d, device=f"{kind}:0")
    assert pulled(d, p.address, src, dst) == ("socket",)
    assert re.search(f"no device_ipc: .*({why})", d.check(p.address).why)
    push = f"node.push({d.address!r}, src.region([5]), kvlink.Region({dst.cache.id}, [0]))"
    assert p(f"{push}.result().paths") == ["socket"]
    assert re.search(why, p(f"node.check({d.address!r}).why"))
    assert not memory.mappings


def test_a_peer_that_cannot_be_dialled_is_still_read_and_check_says_why(
    engine, node, device, pulled, monkeypatch
):
    def no_descriptor(family=-1, *args, real=socket.socket, **options):
        if family == socket.AF_UNIX:
            raise OSError(24, "Too many open files")
        return real(family, *args, **options)

    p, d = engine(device), node()
    src = p.source()
    d.link(p.address)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "socket", no_descriptor)
        dst = kv.poisoned(d, device=device)
    assert pulled(d, p.address, src, dst) == ("mapped",)
    assert "Too many open files" in d.check(p.address).why


def test_each_of_our_devices_reads_a_peer_whether_or_not_it_can_map_it(engine, node, kind, pulled):
    p, d = engine(f"{kind}:0"), node()
    src = p.source()
    for dst in [kv.poisoned(d, device=f"{kind}:{index}") for index in (2, 1, 0)]:
        assert pulled(d, p.address, src, dst) == ("device_ipc",)


def test_a_read_does_not_wait_while_another_of_the_peers_caches_is_mapped(
    engine, node, device, pulled, monkeypatch
):
    p, d = engine(device, 6), node()
    src, dst = p.source(), kv.poisoned(d, device=device)
    d.link(p.address)
    pinning, go_on, pin = threading.Event(), threading.Event(), memory.pin
    monkeypatch.setattr(
        memory, "pin", lambda *a, **k: pinning.set() or (go_on.wait() and pin(*a, **k))
    )
    try:
        p.source("large", device="cpu", allocated=True)
        assert pinning.wait(WAIT_S)
        assert pulled(d, p.address, src, dst) == ("device_ipc",)
    finally:
        go_on.set()


def test_a_client_and_its_daemon_may_number_their_devices_differently(
    fleet, node, kind, monkeypatch
):
    monkeypatch.setenv(
        {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}[kind], "2,0"
    )
    client = node("standalone")
    cache = client.allocate(1, (4, 8), torch.half, device=f"{kind}:2")
    assert (cache.tensors[0].device.index, client.status()["caches"][0]["device"]) == (
        2,
        f"{kind}:0",
    )
    with pytest.raises(kvlink.InvalidRequestError, match="not among the daemon's 2"):
        client.allocate(1, (4, 8), torch.half, device=f"{kind}:1")


CLIENT = """
import sys, torch, kvlink
node = kvlink.connect(sys.argv[1])
kept, freed = (node.allocate(1, (3, 1 << 20), torch.uint8, device=sys.argv[2]) for _ in range(2))
freed.free().result()
print(0)
sys.stdin.read()
"""


def test_a_killed_clients_caches_are_freed(fleet, device):
    def caches():
        links = [path for path in Path(f"/proc/{served.pid}/fd").iterdir() if path.is_file()]
        with contextlib.suppress(FileNotFoundError):
            return [path.stat().st_size for path in links].count(memory.OFFSET + (3 << 20))

    served = fleet.serve(max_staging_bytes=32 << 20)
    (client := fleet.python("-c", CLIENT, served.control, device)).said()
    assert caches() == 2
    client.kill()
    until(lambda: caches() == 0, "the daemon to free them")
