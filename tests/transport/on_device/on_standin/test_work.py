"""How much work a transfer gives the device, and the host."""

import collections
import functools
import random
import threading

import pytest
import torch
from standin import rules

import kvlink
from kvlink.transport.copy.relay import HostEnd
from tests.support import kv
from tests.support.kv import LARGE, PAGED, Spec
from tests.support.nodes import WAIT_S

embedded = pytest.mark.parametrize("mode", ["embedded"])
LONG = Spec(layers=2, blocks=6, block_size=128, heads=8, dim=64)  # runs of 256 KiB
UPLOAD = "copy host_to_device"


def work_of(transfer):
    rules.counts.clear()
    transfer().result(60)
    return {name: count for name, count in rules.counts.items() if name != "wait"}


@pytest.mark.parametrize("order", [PAGED.order, "block kv head token dim"])
def test_device_ipc_is_one_launch_or_on_an_npu_two_for_each_storage(
    engine, node, device, kind, order
):
    p, d = engine(device), node(stripes=4)
    src, dst = p.source(), kv.poisoned(d, PAGED.but(order=order), device=device)
    link = d.link(p.address)
    work = work_of(lambda: d.pull(link, src.remote([7, 2, 4], 21), dst.region([1, 9, 4], 21)))
    if kind == "cuda":
        assert work == {"kernel": 1, UPLOAD: 1}
    else:  # the last block is short, so its rows are of another length
        assert work["index_select"] == 8 and work["scatter"] <= 8 and work[UPLOAD] == 2
    dst.receives(src, [7, 2, 4], [1, 9, 4], 21)
    dst.verify()


def test_a_copy_within_an_allocation_stays_on_the_device(node, device, kind):
    ours = node(stripes=4)
    src, dst = (make(ours, device=device, allocated=True) for make in (kv.source, kv.poisoned))
    work = work_of(lambda: ours.copy(src.region([7, 1, 4]), dst.region([0, 9, 2])))
    by_rows = {"index_select": 1, "scatter": 1, UPLOAD: 2}
    assert work == ({"kernel": 1, UPLOAD: 1} if kind == "cuda" else by_rows)
    dst.receives(src, [7, 1, 4], [0, 9, 2])
    dst.verify()


@embedded
def test_over_tcp_a_chunk_is_one_kernel_and_one_copy_at_each_end(make_pair, verb, kind):
    pair, spec = make_pair(stripes=1), LARGE.but(layers=16, blocks=8)
    src, dst = pair.source(spec, allocated=True), pair.poisoned(spec, allocated=True)
    pair.to_p(), pair.to_d()
    work = work_of(lambda: pair.start(verb, src, ([7, 0, 5, 2],), dst, ([1, 6, 4, 0],)))  # 4 MiB
    kernels = {"kernel": 8, UPLOAD: 4 + 2}  # and a table for each end
    by_rows = {"index_select": 4, "scatter": 4, UPLOAD: 4 + 8}
    assert work == (kernels if kind == "cuda" else by_rows) | {"copy device_to_host": 4}


@pytest.fixture
def no_host_copy(monkeypatch):
    def forbid():
        for name in ("fill", "empty"):
            monkeypatch.setattr(HostEnd, name, lambda *_: pytest.fail("the host copied"))

    return forbid


@pytest.mark.parametrize("host", ["allocated", "pinned by the engine"])
def test_blocks_swap_out_and_in_with_no_copy_on_the_host(node, device, kind, no_host_copy, host):
    ours, spec = node(), PAGED if kind == "cuda" else LONG
    cache = kv.source(ours, spec, device=device)
    if host == "allocated":
        swap = kv.poisoned(ours, spec, allocated=True)
    else:
        tensors = [
            torch.empty(spec.shape, dtype=spec.dtype, pin_memory=True) for _ in cache.tensors
        ]
        swap = kv.KV(spec, tensors, ours.register(tensors, axes=spec.order)).poison()
    no_host_copy()
    for src, blocks, dst, to in ((cache, [5, 1], swap, [0, 3]), (swap, [0, 3], cache, [4, 2])):
        work = work_of(lambda: ours.copy(src.region(blocks), dst.region(to)))  # noqa: B023
        assert kind != "cuda" or work == {"kernel": 1, UPLOAD: 1}
        dst.receives(src, blocks, to)
        dst.verify()


def test_a_peers_device_is_read_into_a_host_cache_with_no_copy_on_the_host(
    node, device, kind, no_host_copy
):
    p, d, spec = node("standalone"), node(devices=device), PAGED if kind == "cuda" else LONG
    src, dst = kv.source(p, spec, device=device), kv.poisoned(d, spec, allocated=True)
    link = d.link(p.address)
    no_host_copy()
    d.pull(link, src.remote([5, 1]), dst.region([0, 3])).result(WAIT_S)
    dst.receives(src, [5, 1], [0, 3])
    dst.verify()


def test_a_gpu_reads_a_peers_host_cache_where_it_lies(node, device, kind, no_host_copy, pulled):
    """An NPU pins only what it may write, which a peer's memory is not."""
    p, d = node("standalone"), node()
    src, dst = kv.source(p), kv.poisoned(d, device=device)
    d.link(p.address)
    if kind == "cuda":
        no_host_copy()
    assert pulled(d, p.address, src, dst) == ("mapped",)


# Tensors, bytes in a block, and blocks that move, as in benchmarks/workloads.py.
WORKLOADS = {
    "contiguous": (64, 32 << 10, 128),
    "paged": (64, 32 << 10, 128),
    "fine": (160, 4 << 10, 256),
}


@pytest.mark.parametrize("way", ["local", "tcp", "to host", "from host"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_takes_python_for_each_chunk_and_not_for_each_run(
    fleet, device, kind, monkeypatch, request, name, way
):
    """It prints the table in docs/benchmarks.md. The device only counts its work."""
    (layers, block_bytes, blocks), calls = WORKLOADS[name], collections.Counter()

    def count(frame, event, _):
        calls[frame.f_globals.get("__name__", "").partition(".")[0]] += event == "call"

    threading.setprofile(count)
    request.addfinalizer(lambda: threading.setprofile(None))
    p, d = fleet.node(stripes=4), fleet.node(stripes=4)
    regions, rng, shape = [], random.Random(0), (2 * blocks, block_bytes)
    ids = [
        range(blocks) if name == "contiguous" else rng.sample(range(2 * blocks), blocks)
        for _ in "pd"
    ]
    for node, table in zip((p, d), ids, strict=True):
        tensors = [torch.empty(shape, dtype=torch.uint8, device=device) for _ in range(layers)]
        regions.append(kvlink.Region(node.register(tensors).id, table))
    if way.endswith("host"):
        regions[0] = d.allocate(layers, shape, torch.uint8).region(ids[0])
        start = functools.partial(d.copy, *(regions[::-1] if way == "to host" else regions))
    else:
        start = functools.partial(d.pull, d.link(p.address, transport=way), *regions)
    add = rules.Stream.add
    monkeypatch.setattr(rules.Stream, "add", lambda stream, what, _: add(stream, what, int))
    start().result(60)
    calls.clear()
    work = work_of(start)
    copies = sum(count for what, count in work.items() if what.startswith("copy"))
    launches = sum(work.values()) - copies
    print(f"\n{kind} {name} {way}: {launches} launches, {copies} copies, {calls['kvlink']} calls")
    chunks = layers * blocks * block_bytes // (8 << 20)
    if kind == "cuda":
        tables = 2 * 4 * (chunks // 16)  # one for each stripe, at each end
        over_tcp = 2 * chunks, 2 * chunks + tables
        assert (launches, copies) == (over_tcp if way == "tcp" else (1, 1))
    else:
        assert launches <= 2 * layers + 2 * chunks
    assert calls["kvlink"] < 1000 + 40 * (launches + copies)
