"""What holds on any accelerator. These need `--device`."""

import random

import pytest
import torch

import kvlink
from tests.support import kv
from tests.support.kv import CONTIGUOUS, KV, PAGED, Spec
from tests.support.nodes import WAIT_S


def copy(node, src, blocks, dst, to_blocks, tokens=None):
    result = node.copy(src.region(blocks, tokens), dst.region(to_blocks, tokens)).result(WAIT_S)
    assert result.nbytes == dst.receives(src, blocks, to_blocks, tokens)
    dst.verify()


@pytest.mark.parametrize("way", ["tcp", "local"])
def test_kv_moves_between_host_and_device(make_pair, way, verb, device):
    pair = make_pair(way)
    for there, here in (("cpu", device), (device, "cpu")):
        src, dst = kv.source(pair.p, device=there), kv.poisoned(pair.d, CONTIGUOUS, device=here)
        pair.move(verb, src, ([9, 3, 4, 0], 29), dst, ([2], 29))
        dst.receives(src, [9, 3, 4, 0], [2], 29)
        dst.verify()


def test_blocks_swap_out_and_in_and_move_within_a_cache(pair, device):
    ours, host = pair.source(), kv.poisoned(pair.p)
    copy(pair.p, ours, [7, 2, 3], host, [0, 9, 4])
    copy(pair.p, host, [9, 4, 0], ours, [1, 11, 5])
    copy(pair.p, ours, [0, 8], ours, [10, 6], 11)


def test_any_layout_and_alignment_crosses_the_smallest_staging(fleet, device):
    node, rng = fleet.node(max_staging_bytes=4096), random.Random(3)
    last = f"{torch.device(device).type}:{torch.accelerator.device_count() - 1}"
    orders = ["kv block token head dim", "block kv head token dim", "block head token dim"]
    for _ in range(24):
        dtype = rng.choice([torch.float8_e4m3fn, torch.bfloat16, torch.float64])
        spec = Spec(layers=2, blocks=6, heads=3, dim=rng.choice([1, 3, 8, 70]), dtype=dtype)
        src, dst = (
            make(node, spec.but(order=rng.choice(orders), block_size=rng.choice([4, 5])), device=on)
            for make, on in zip(
                (kv.source, kv.poisoned), rng.sample(["cpu", device, device, last], 2), strict=True
            )
        )
        copy(node, src, rng.sample(range(6), 3), dst, rng.sample(range(6), 3), rng.randint(1, 12))
        assert 0 < node.status()["staging_bytes"] <= 4096


def test_padded_views_at_an_odd_offset_move_and_spare_their_padding(fleet, device):
    node, spec = fleet.node(), Spec(layers=1, dim=12, dtype=torch.int8)
    stored = torch.full((*spec.shape[:-1], 15), 7, dtype=torch.int8, device=device)
    views = [stored[..., 1:13]]
    dst = KV(spec, views, node.register(views, axes=spec.order)).poison()
    copy(node, kv.source(node, spec), [3, 1], dst, [11, 0])
    copy(node, dst, [11, 0], kv.poisoned(node, spec, device=device), [5, 6])
    assert stored.cpu()[..., [0, 13, 14]].unique().tolist() == [7]


def test_a_cache_made_in_inference_mode_is_written(fleet, device):
    node = fleet.node()
    with torch.inference_mode():
        dst = kv.poisoned(node, device=device)
    dst.snapshot()
    src = kv.source(node)
    copy(node, src, [3, 1], dst, [0, 7])
    copy(node, src, [4], dst, [2])


def test_an_allocated_cache_is_zeroed_and_outlives_free(pair, device):
    cache = pair.p.allocate(2, (4, 8), torch.bfloat16, device=device)
    assert {tensor.device.type for tensor in cache.tensors} == {torch.device(device).type}
    assert [c["device"] for c in pair.p.status()["caches"]] == [str(cache.tensors[0].device)]
    assert not any(tensor.cpu().any() for tensor in cache.tensors)
    cache.tensors[1].fill_(3)
    cache.free().result(WAIT_S)
    pair.p.allocate(2, (4, 8), torch.bfloat16, device=device)
    assert cache.tensors[1].cpu().unique().tolist() == [3]


def test_views_outlive_the_cache_that_they_were_registered_from(pair, device):
    whole = pair.d.allocate(PAGED.layers, (3, *PAGED.shape), PAGED.dtype, device=device)
    views = [layer[1] for layer in whole.tensors]
    src, dst = pair.source(), KV(PAGED, views, pair.d.register(views, axes=PAGED.order)).poison()
    whole.free().result(WAIT_S)
    pair.move("pull", src, ([4, 1],), dst, ([0, 11],))
    dst.receives(src, [4, 1], [0, 11])
    dst.verify()
    assert not any(layer.cpu()[[0, 2]].any() for layer in whole.tensors)


def test_two_caches_over_one_tensor_cannot_copy_onto_each_other(pair, device):
    one = pair.source()
    other = KV(PAGED, one.tensors, pair.p.register(one.tensors, axes=PAGED.order))
    with pytest.raises(kvlink.InvalidRequestError, match="overlap"):
        pair.p.copy(one.region([1, 2]), other.region([2, 3])).result(WAIT_S)
    twins = pair.p.register([one.tensors[0]] * PAGED.layers, axes=PAGED.order)
    with pytest.raises(kvlink.InvalidRequestError, match="the same tensor"):
        pair.p.copy(pair.source().region([1]), twins.region([2])).result(WAIT_S)
    one.verify()


@pytest.mark.parametrize("mode", ["standalone"])
def test_a_standalone_daemon_refuses_the_engines_own_tensors(pair):
    with pytest.raises(kvlink.InvalidRequestError, match="cannot reach this process's memory"):
        pair.source(allocated=False)


def test_a_cache_larger_than_the_device_is_a_capacity_error(pair, device):
    with pytest.raises(kvlink.CapacityError, match="no room for 17592186044416 bytes"):
        pair.p.allocate(16, (1 << 20, 1 << 20), torch.uint8, device=device)


def test_a_missing_device_and_mixed_devices_are_refused(fleet, device):
    node = fleet.node()
    with pytest.raises(kvlink.InvalidRequestError, match=r"no device \w+:99"):
        node.allocate(1, (4, 4), torch.half, device=f"{torch.device(device).type}:99")
    with pytest.raises(kvlink.InvalidRequestError, match="one device"):
        node.register([torch.empty(4, 4), torch.empty(4, 4, device=device)])
