"""Device memory over a fabric that reaches it."""

import pytest
import torch
from standin import rules

from tests.support import kv, mooncake, store
from tests.support.kv import KV, LARGE, Spec
from tests.support.nodes import Pair

LONG = Spec(layers=2, blocks=4, block_size=128, heads=8, dim=64)  # runs of 256 KiB, layers of 2 MiB


@pytest.fixture
def seen(monkeypatch, kind):
    return mooncake.install(monkeypatch, lambda: rules.thread.device, ascend=kind == "npu")


@pytest.fixture
def ends(seen, node, kind):
    p, d = (node(fabrics="mooncake") for _ in range(2))
    return Pair(p, d, "auto", "mooncake", f"{kind}:1", [])


def reads_of(seen, ends, verb, src, blocks, dst, to):
    ends.to_p(), ends.to_d()
    seen.reads.clear()
    seen.registered.clear()
    assert ends.move(verb, src, (blocks,), dst, (to,)).paths == ("mooncake",)
    assert not seen.registered
    dst.receives(src, blocks, to)
    dst.verify()
    return seen.reads


def test_short_runs_are_packed_on_the_device(seen, ends, verb):
    src, dst = ends.source(LARGE), ends.poisoned(LARGE)
    reads = reads_of(seen, ends, verb, src, range(63, 0, -2), dst, range(0, 64, 2))
    assert reads == [(ends.device, ends.device, 1 << 20)] * 8  # in place of 256 of 32 KiB


def aligned(node, device):
    """As vllm-ascend makes a cache: a view from the storage's first multiple of 2 MiB."""
    stored = [torch.empty(4 << 20, dtype=torch.uint8, device=device) for _ in range(LONG.layers)]
    views = [raw[-raw.data_ptr() % (2 << 20) :][: 2 << 20] for raw in stored]
    tensors = [view.view(LONG.dtype).view(LONG.shape) for view in views]
    return KV(LONG, tensors, node.register(tensors, axes=LONG.order))


def test_long_runs_go_straight_between_the_caches(seen, ends, verb):
    src, dst = aligned(ends.p, ends.device).fill(), aligned(ends.d, ends.device).poison()
    rules.counts.clear()
    assert (
        reads_of(seen, ends, verb, src, [3, 1], dst, [0, 2])
        == [(ends.device, ends.device, 256 << 10)] * 8
    )
    assert not rules.counts.keys() & {"kernel", "index_select", "scatter"}


def test_long_runs_that_an_npu_cannot_register_are_packed(seen, ends, verb, kind):
    src, dst = ends.source(LONG), ends.poisoned(LONG)
    reads = reads_of(seen, ends, verb, src, [3, 1], dst, [0, 2])
    assert len(reads) == (2 if kind == "npu" else 8)


def test_a_device_that_the_library_refuses_goes_through_pinned_buffers(seen, ends, verb):
    ends.to_p(), ends.to_d()
    seen.refused.add(ends.device)
    if ends.device.startswith("npu"):  # on which even the link's trial lies
        ends.source(), seen.refused.add(other := "npu:0")
        seen.refused.remove(ends.device)
        ends.device = other
    src, dst = ends.source(LONG), ends.poisoned(LONG)
    assert reads_of(seen, ends, verb, src, [3, 1], dst, [0, 2]) == [("*", "*", 1 << 20)] * 2


def test_host_and_device_meet_over_a_fabric(seen, ends, verb):
    ends.source()  # or its buffers would be made, and registered, when they are first needed
    host, device = kv.source(ends.p, LARGE), ends.poisoned(LARGE)
    reads_of(seen, ends, verb, host, [9, 3, 5], device, [0, 8, 2])
    reads_of(seen, ends.reversed(), verb, device, [0, 8, 2], host, [1, 2, 7])


def test_a_device_saves_to_a_store_and_loads_over_a_fabric(seen, node, kind):
    engine = node(fabrics="mooncake", devices=f"{kind}:1")
    keeper = node(fabrics="mooncake", devices=f"{kind}:1", **store.settings())
    assert store.reshard(engine, keeper, f"{kind}:1", "mooncake") == ({"mooncake"}, {"mooncake"})
