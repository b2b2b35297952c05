"""What every transport must do, in both modes and both directions, on `--device`."""

import random

import pytest
import torch

from tests.support.kv import CONTIGUOUS, KV, LARGE, PAGED, Spec
from tests.support.nodes import WAIT_S

DTYPES = [
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.uint8),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
]


def check(pair, verb, src, region, dst, into):
    """Move by id, and compare both caches and the result with the reference."""
    result = pair.move(verb, src, region, dst, into)
    (blocks, tokens, layers), (to_blocks, to, to_layers) = (
        (*side, None, None)[:3] for side in (region, into)
    )
    to = range(to) if isinstance(to, int) else to
    tokens, layers = tokens or to, layers or to_layers
    assert result.nbytes == dst.receives(src, blocks, to_blocks, tokens, to, layers, to_layers)
    dst.verify()
    src.verify()
    assert_went_the_right_way(pair, result)
    return result


def assert_went_the_right_way(pair, result):
    assert result.transport == pair.transport
    assert result.paths == (pair.path,)


def test_blocks_move_by_block_table(any_pair, verb):
    src, dst = any_pair.source(), any_pair.poisoned(PAGED.but(blocks=20))
    result = check(any_pair, verb, src, ([7, 2, 3, 11, 2],), dst, ([19, 0, 5, 6, 7],))
    assert (result.tokens, result.meta) == (40, b"")
    assert 0 < result.seconds < WAIT_S


def test_a_batch_row_moves_by_index(any_pair, verb):
    pair = any_pair
    src, dst = pair.source(CONTIGUOUS), pair.poisoned(CONTIGUOUS.but(block_size=64))
    if verb == "pull":
        transfer = pair.d.pull(pair.to_p(), src.remote([2]), dst.cache.batch(1, 33))
    else:
        transfer = pair.p.push(pair.to_d(), src.cache.batch(2, 33), dst.remote([1]))
    assert transfer.result(WAIT_S).nbytes == dst.receives(src, [2], [1], 33)
    dst.verify()


def test_contiguous_moves_to_paged(any_pair, verb):
    src, dst = any_pair.source(CONTIGUOUS), any_pair.poisoned()
    check(any_pair, verb, src, ([1], 29), dst, ([9, 3, 4, 0], 29))


def test_paged_moves_to_contiguous(any_pair, verb):
    src, dst = any_pair.source(), any_pair.poisoned(CONTIGUOUS)
    check(any_pair, verb, src, ([9, 3, 4, 0], 29), dst, ([2], 29))


def test_token_offsets_and_layer_ranges_apply_on_either_side(any_pair, verb):
    sources = [any_pair.source(spec) for spec in (PAGED, CONTIGUOUS)]
    destinations = [any_pair.poisoned(spec.but(layers=6)) for spec in (PAGED, CONTIGUOUS)]
    rng = random.Random(2)

    def region(kv, tokens, layers):
        start, spec = rng.randint(0, 40 - tokens), kv.spec
        blocks = rng.sample(range(spec.blocks), 40 // spec.block_size)
        return blocks, range(start, start + tokens), rng.sample(range(spec.layers), layers)

    for src in sources:
        for dst in destinations * 3:
            size = rng.randint(1, 40), rng.randint(1, 4)
            check(any_pair, verb, src, region(src, *size), dst, region(dst, *size))


def test_an_unset_source_range_copies_the_destinations(any_pair, verb):
    src, dst = any_pair.source(), any_pair.poisoned()
    check(any_pair, verb, src, ([-1, 5, 1, 99],), dst, ([99, 2, 8], range(11, 21), range(1, 3)))


def test_any_dtype_moves_bit_for_bit(any_pair, verb):
    for dtype in DTYPES:
        spec = PAGED.but(layers=2, blocks=8, dtype=dtype, dim=512 // dtype.itemsize + 1)
        src, dst = any_pair.source(spec), any_pair.poisoned(spec)
        assert dst.cache.tensors[0].dtype == dtype
        check(any_pair, verb, src, ([4, 1], 13), dst, ([0, 7], 13))


def test_a_kv_axis_and_a_tuple_are_interchangeable(any_pair, verb):
    apart, inside = PAGED.but(order="block token head dim"), Spec(order="block kv token head dim")
    for one, other in ((apart, apart), (apart, PAGED), (inside, apart), (inside, inside)):
        check(any_pair, verb, any_pair.source(one), ([4, 1],), any_pair.poisoned(other), ([0, 7],))


def test_a_permuted_view_moves_by_its_strides(any_pair, verb):
    spec = PAGED.but(dim=256)
    stored = any_pair.source(spec.but(order="kv block head token dim"))
    views = [tensor.transpose(2, 3) for tensor in stored.tensors]
    src = KV(spec, views, any_pair.p.register(views, axes=PAGED.order)).fill()
    check(any_pair, verb, src, ([4, 1], 13), any_pair.poisoned(spec), ([0, 7], 13))


def test_opaque_blocks_move_whole(any_pair, verb):
    spec = PAGED.but(order="block kv token head dim", axes="block *")
    src, dst = any_pair.source(spec), any_pair.poisoned(spec)
    result = any_pair.move(verb, src, ([4, 1, 2], 17), dst, ([0, 7, 3], 17))
    assert result.nbytes == dst.receives(src, [4, 1, 2], [0, 7, 3])
    dst.verify()


def test_a_published_key_is_pulled(any_pair):
    pair = any_pair
    src, dst = pair.source(), pair.poisoned(CONTIGUOUS)
    lease = pair.p.publish("request", src.region([6, 2, 9], 21), meta=b"first token")
    result = pair.d.pull(pair.to_p(), "request", dst.cache.batch(1)).result(WAIT_S)
    assert (result.tokens, result.meta, lease.result(WAIT_S)) == (21, b"first token", "pulled")
    assert result.nbytes == dst.receives(src, [6, 2, 9], [1], 21)
    dst.verify()
    assert_went_the_right_way(pair, result)


def test_an_expected_key_is_pushed(any_pair):
    pair = any_pair
    src, dst = pair.source(CONTIGUOUS), pair.poisoned()
    expected = pair.d.expect("request", dst.region([6, 2, 9]))
    pushed = pair.p.push(pair.to_d(), src.cache.batch(1, 21), "request", meta=b"first token")
    result = expected.result(WAIT_S)
    assert (result.tokens, result.meta) == (21, b"first token")
    assert result.nbytes == pushed.result(WAIT_S).nbytes == dst.receives(src, [1], [6, 2, 9], 21)
    dst.verify()
    assert_went_the_right_way(pair, result)


def test_an_empty_transfer_succeeds_and_writes_nothing(any_pair, verb):
    src, dst = any_pair.source(), any_pair.poisoned()
    for region in (([],), ([3], 0)):
        result = any_pair.move(verb, src, region, dst, region)
        assert (result.nbytes, result.tokens) == (0, 0)
    dst.verify()


@pytest.mark.parametrize("way", ["tcp", "local"])
def test_a_large_transfer_lands_whole(make_pair, way, verb):
    pair = make_pair(way)
    src, dst = pair.source(LARGE), pair.poisoned(LARGE)
    blocks, to_blocks = (random.Random(seed).sample(range(64), 60) for seed in (1, 2))
    check(pair, verb, src, (blocks, 955), dst, (to_blocks, 955))


@pytest.mark.parametrize("way", ["tcp", "local"])
@pytest.mark.parametrize(("blocks", "dim"), [(50_000, 1), (4000, 256)], ids=["4 B", "1 KiB"])
def test_more_runs_than_one_system_call_takes_land_in_order(make_pair, way, verb, blocks, dim):
    pair, spec = make_pair(way), Spec(layers=1, blocks=blocks, block_size=1, heads=1, dim=dim)
    if pair.path != "mapped" and pair.device == "cpu" and dim == 1:
        pair.path = "socket"  # which is faster for runs this short
    tables = [random.Random(seed).sample(range(blocks), blocks - 9) for seed in (1, 2)]
    check(pair, verb, pair.source(spec), tables[:1], pair.poisoned(spec), tables[1:])


def test_many_transfers_run_at_once_in_both_directions(any_pair):
    pair, spec = any_pair, PAGED.but(layers=2, blocks=120, block_size=2)
    p_src, d_dst = pair.source(spec), pair.poisoned(spec)
    back = pair.reversed()
    d_src, p_dst = back.source(spec), back.poisoned(spec)
    transfers = []
    for block in range(0, 120, 2):
        verb, blocks, to = ("pull", "push")[block % 4 // 2], [119 - block, 7], [block, block + 1]
        for ends, src, dst in ((pair, p_src, d_dst), (back, d_src, p_dst)):
            transfers.append(ends.start(verb, src, (blocks,), dst, (to,)))
            dst.receives(src, blocks, to)
    for transfer in transfers:
        assert_went_the_right_way(pair, transfer.result(WAIT_S))
    d_dst.verify()
    p_dst.verify()
