"""Which way the bytes go."""

import contextlib
import os
import re
import shutil
import subprocess
import threading
import tracemalloc
from pathlib import Path

import pytest

import kvlink
from tests.support import kv
from tests.support.kv import LARGE, Spec
from tests.support.nodes import ROOT, WAIT_S, until

EVERY = (range(64),)
embedded = pytest.mark.parametrize("mode", ["embedded"])

ENGINE = """
import json, sys, kvlink
from tests.support import kv
node = kvlink.start()
src = kv.place(node, kv.LARGE).fill(seed=5)
print(json.dumps([node.address, src.cache.id]))
sys.stdin.read()
"""


@pytest.fixture
def device():
    return "cpu"


def test_auto_chooses_local_on_one_host(pair):
    assert pair.d.link(pair.p.address).transport == "local"
    assert pair.d.check(pair.p.address).transport == "local"


def test_auto_falls_back_to_tcp_and_says_why_where_local_cannot_work(fleet):
    apart = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"]).returncode:
        pytest.skip("process namespaces cannot be made here")
    p, d = (fleet.connect(fleet.serve(under=apart, small_bytes=0)) for _ in range(2))
    with pytest.raises(kvlink.IncompatibleError, match="process namespace"):
        d.link(p.address, transport="local")
    checked, src, dst = d.check(p.address), kv.source(p), kv.poisoned(d)
    assert checked.transport == "tcp" and "process namespace" in checked.why
    assert d.pull(p.address, src.remote([3]), dst.region([0])).result(WAIT_S).paths == ("socket",)
    dst.receives(src, [3], [0])
    dst.verify()


def test_on_a_local_link_only_small_transfers_ride_the_socket(make_pair, mode, verb, fleet):
    pair = make_pair("small")
    relay, src, dst = (
        fleet.relay(pair.server(verb).address),
        pair.source(LARGE),
        pair.poisoned(LARGE),
    )
    large = pair.move(verb, src, (range(4, 64),), dst, (range(60),), via=relay)
    assert large.paths == ("mapped" if mode == "standalone" else "readv",)
    assert relay.carried < large.nbytes / 100
    small = pair.move(verb, src, (range(4),), dst, (range(60, 64),), via=relay)
    assert (small.nbytes, small.paths, small.transport) == (1 << 20, ("socket",), "local")
    assert relay.carried > small.nbytes
    dst.receives(src, [*range(4, 64), *range(4)], range(64))
    dst.verify()


@embedded
@pytest.mark.parametrize("allocated", [True, False])
def test_local_maps_allocated_sources_and_reads_registered_ones(make_pair, verb, allocated):
    pair = make_pair("local")
    src, dst = pair.source(allocated=allocated), pair.poisoned(allocated=not allocated)
    result = pair.move(verb, src, ([3, 1],), dst, ([0, 5],))
    assert result.paths == ("mapped" if allocated else "readv",)
    dst.receives(src, [3, 1], [0, 5])
    dst.verify()


@pytest.mark.slow
def test_local_reads_the_tensors_of_an_engine_in_another_process(fleet):
    address, cache_id = fleet.python("-c", ENGINE).said()
    node = fleet.node()
    src, dst = kv.KV(LARGE, LARGE.tensors()).fill(seed=5), kv.poisoned(node, LARGE)
    blocks = range(63, 3, -1)
    transfer = node.pull(address, kvlink.Region(cache_id, blocks), dst.region(range(60)))
    assert transfer.result(WAIT_S).paths == ("readv",)
    dst.receives(src, blocks, range(60))
    dst.verify()


def test_a_large_transfer_is_striped_over_connections(pair, verb, fleet):
    transfer, relay, src, dst = pair.start_paused(verb, fleet, after=1 << 20)
    until(lambda: sum(stream.stalled for stream in relay.streams) == 3, "three stripes")
    relay.resume()
    assert transfer.result(WAIT_S).nbytes == dst.receives(src, *EVERY, *EVERY)
    assert relay.carried < 1.01 * src.nbytes
    dst.verify()


@embedded
@pytest.mark.parametrize("way", ["tcp", "local"])
def test_transposed_kv_moves_through_less_staging_than_its_size(make_pair, way, verb):
    pair, spec = make_pair(way, max_staging_bytes=4096), Spec(blocks=40, dim=4)
    src, dst = pair.source(spec), pair.poisoned(spec.but(order="kv block head token dim"))
    pair.move(verb, src, (range(40),), dst, (range(40),))
    dst.receives(src, range(40), range(40))
    dst.verify()


@embedded
@pytest.mark.parametrize(("way", "allocated"), [("tcp", False), ("local", False), ("local", True)])
def test_a_transfer_makes_no_copy_of_its_size(make_pair, way, allocated, verb):
    pair, spec = make_pair(way), LARGE.but(layers=16)
    src, dst = (kv.place(node, spec, allocated=allocated) for node in (pair.p, pair.d))
    tracemalloc.start()
    try:
        result = pair.move(verb, src, (range(63, -1, -1),), dst, EVERY)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.nbytes == 64 << 20 and peak < result.nbytes / 16


def test_nothing_above_the_transport_names_a_path():
    for package in ("cli", "client", "daemon", "engines", "entity", "link", "transfer"):
        for path in (ROOT / "kvlink" / package).rglob("*.py"):
            assert not re.search(r'"(mapped|readv|device_ipc|nixl|mooncake)"', path.read_text())


def memfds(pid="self"):
    """The names of ours that a process has open, and of those that it maps."""
    links = []
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            links.append(os.readlink(fd))
    texts = " ".join(links), Path(f"/proc/{pid}/maps").read_text()
    return [set(re.findall(r"memfd:(kvlink\S+)", text)) for text in texts]


@pytest.mark.parametrize("dialler", ["we", "the peer"])
def test_nothing_of_a_local_link_is_left_when_unlink_returns(fleet, dialler):
    peer, ours = fleet.node("standalone", small_bytes=0), fleet.node(small_bytes=0)
    src, dst = kv.source(peer), kv.poisoned(ours)
    before, threads = memfds(), set(threading.enumerate())
    src.cache.tensors = src.tensors = []  # so that only the link maps it here
    if dialler == "we":
        ours.pull(peer.address, src.remote([3]), dst.region([0])).result(WAIT_S)
    else:
        peer.push(ours.address, src.region([3]), dst.remote([0])).result(WAIT_S)
    assert src.cache.id in {int(name[7:]) for name in memfds()[1] if name[7:].isdigit()}
    ours.unlink(peer.address)
    opened, mapped = memfds()
    assert opened <= before[0] and mapped <= before[1] - {f"kvlink-{src.cache.id}"}
    assert "kvlink-importers" not in {each.name for each in set(threading.enumerate()) - threads}


FORKS = """
import json, os, sys, torch, kvlink
from tests.support import kv
node = kvlink.start(small_bytes=0)
dst = kv.poisoned(node, allocated=True)
pull = node.pull(sys.argv[1], kvlink.Region(int(sys.argv[2]), [3]), dst.region([0]))
assert pull.result().paths == ("mapped",)
if os.fork() == 0:
    print(json.dumps([os.getpid(), dst.cache.id, int(dst.tensors[0].min())]), flush=True)
sys.stdin.read()
os._exit(0)
"""


@pytest.mark.slow
def test_a_forked_child_keeps_only_the_memory_under_its_tensors(fleet):
    src = kv.source(peer := fleet.node("standalone", small_bytes=0))
    parent = fleet.python("-c", FORKS, peer.address, src.cache.id)
    child, cache_id, least = parent.said()
    assert least < 0  # it has read them
    assert memfds(parent.pid)[1] == {f"kvlink-{cache_id}", f"kvlink-{src.cache.id}"}
    assert memfds(child) == [set(), {f"kvlink-{cache_id}"}]
    assert not [fd for fd in Path(f"/proc/{child}/fd").iterdir() if fd.is_socket()]
