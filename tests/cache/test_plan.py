"""Plans, carried out run by run and compared with torch indexing."""

import random

import pytest
import torch

from kvlink.cache import plan as plans
from kvlink.cache.layout import Form, describe
from kvlink.errors import IncompatibleError, InvalidRequestError
from kvlink.types import Shard
from kvlink.wire.peer import Extent
from tests.support.kv import CONTIGUOUS, PAGED, Spec
from tests.support.offline import Offline, carry

OPAQUE = PAGED.but(axes="kv block *")
ORDERS = [
    "kv block token head dim",
    "block kv token head dim",
    "block kv head token dim",
    "block token head dim",
]


@pytest.fixture
def world():
    return Offline()


def gather(source, into):
    return plans.gather((source,), into)


def share(source, into):
    return plans.share(source, into, False)


both_ways = pytest.mark.parametrize("planner", [gather, share])


def run(planner, src, dst, stripes=1):
    plan = planner(src.extent, dst.extent)
    for move in plan.moves:
        for stripe in move.split(stripes):
            carry(stripe, src, dst)
    return sum(move.nbytes for move in plan.moves)


@both_ways
@pytest.mark.parametrize("seed", range(40))
def test_any_tokens_and_layers_land_where_indexing_puts_them(world, planner, seed):
    rng = random.Random(seed)
    order, count = rng.choice(ORDERS), rng.randint(1, 4)
    length = rng.randint(1, 50)

    def end(fill):
        size, start = rng.choice([1, 3, 8, 16, 80]), rng.randint(0, 20)
        needed = -(-(start + length) // size)
        kv = fill(world.add(Spec(blocks=needed + 2, block_size=size, dim=3, order=order)))
        table = rng.sample(range(needed + 2), needed)
        return kv, table, range(start, start + length), rng.sample(range(4), count)

    src, blocks, tokens, layers = end(lambda kv: kv.fill())
    dst, to_blocks, to, to_layers = end(lambda kv: kv.poison())
    sides = world.region(src, blocks, tokens, layers), world.region(dst, to_blocks, to, to_layers)
    nbytes = run(planner, *sides, stripes=rng.randint(1, 7))
    assert nbytes == dst.receives(src, blocks, to_blocks, tokens, to, layers, to_layers)
    dst.verify()
    src.verify()


@pytest.mark.parametrize("order", ORDERS[1:])
def test_one_axis_order_maps_to_another(world, order):
    src, dst = world.add().fill(), world.add(PAGED.but(order=order)).poison()
    run(gather, world.region(src, [5, 2], 13), world.region(dst, [0, 9], 13))
    dst.receives(src, [5, 2], [0, 9], 13)
    dst.verify()


def test_long_batch_rows_move_at_an_offset(world):
    spec = CONTIGUOUS.but(layers=1, block_size=3000, dim=4, order="kv batch head token dim")
    src, dst = world.add(spec).fill(), world.add(spec).poison()
    tokens, to = range(7, 2907), range(50, 2950)
    run(gather, world.region(src, [2], tokens), world.region(dst, [1], to), stripes=3)
    dst.receives(src, [2], [1], tokens, to)
    dst.verify()


@both_ways
@pytest.mark.parametrize("stripes", [1, 2, 3, 9])
def test_with_no_token_axis_the_end_rounds_up_to_a_block(world, planner, stripes):
    src, dst = world.add(OPAQUE.but(layers=1)).fill(), world.add(OPAQUE.but(layers=1)).poison()
    sides = world.region(src, [4, 1, 7, 3], range(8, 27)), world.region(dst, [2, 0, 5, 6], 19)
    assert run(planner, *sides, stripes) == dst.receives(src, [1, 7, 3], [2, 0, 5])
    dst.verify()


@both_ways
def test_an_unset_source_range_copies_the_destinations(world, planner):
    plan = planner(world.extent(PAGED, [0, 1]), world.extent(PAGED, [2, 3], range(3, 11), [2]))
    assert (plan.src_tokens, plan.moves[0].src.layers) == ((3, 11), (2,))


@both_ways
def test_an_empty_range_moves_nothing(world, planner):
    assert planner(world.extent(PAGED, [0, 1]), world.extent(PAGED, [], 0)).moves == ()
    assert planner(world.extent(PAGED, []), world.extent(PAGED, [])).moves == ()


@both_ways
@pytest.mark.parametrize(
    ("source", "into", "cause"),
    [
        (([0, 1],), ([0],), "sizes differ"),
        (([0],), ([0, 1],), "sizes differ"),
        (([0, 1], 9), ([0, 1], 10), "9 tokens at the source, 10 at the destination"),
        (([0],), ([0, 1], 9), "0..9 are outside the source"),
        (([0, 1], 9), ([0], 9), "0..9 are outside the destination"),
        (([0], 8, [0, 1]), ([0], 8, [0]), "2 at the source, 1 at the destination"),
        (([0], 8, [0, 1]), ([0], 8), "2 at the source, 4 at the destination"),
    ],
)
def test_ranges_that_do_not_match_are_refused(world, planner, source, into, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        planner(world.extent(PAGED, *source), world.extent(PAGED, *into))


@both_ways
@pytest.mark.parametrize(
    ("source", "into", "cause"),
    [
        (Spec(dtype=torch.float16), Spec(dtype=torch.bfloat16), "float16 at the source, bfloat16"),
        (Spec(heads=2, dim=4), Spec(heads=4, dim=2), "head size"),
        (Spec(heads=2), Spec(heads=4), "2 and 4 KV heads"),
        (Spec(layers=4), Spec(layers=5), "needs layer 4"),
        (PAGED, Spec(order="block token head dim", planes=1), "tensors a layer"),
        (PAGED, OPAQUE, "axes"),
        (OPAQUE, OPAQUE.but(heads=4, dim=64), "opaque axes"),
    ],
)
def test_caches_that_mean_different_things_are_refused(world, planner, source, into, cause):
    with pytest.raises(IncompatibleError, match=cause):
        planner(world.extent(source, [0]), world.extent(into, [0]))


@both_ways
def test_heads_are_compared_when_only_a_later_tensor_has_them(planner):
    def extent(heads):
        forms = [Form.dense("float16", 2, shape) for shape in ((4, 8), (4, heads, 8))]
        layout = describe(forms, 1, ("block dim", "block head dim"), None, None)
        return Extent(layout, None, None, (0, 1), (0,))

    with pytest.raises(IncompatibleError, match="2 and 4 KV heads"):
        planner(extent(2), extent(4))


def rank(spec, index, size, heads=6):
    return spec.but(shard=Shard(4, heads, index, size))


@both_ways
@pytest.mark.parametrize(("source", "into"), [((0, 2), (0, 3)), ((0, 3), (0, 2)), ((0, 1), (1, 2))])
def test_opaque_pages_with_partly_the_same_heads_are_refused(world, planner, source, into):
    extents = (world.extent(rank(OPAQUE, *at), [0]) for at in (source, into))
    with pytest.raises(IncompatibleError, match="heads"):
        planner(*extents)


def test_opaque_pages_are_not_pieced_together_from_two_ranks(world):
    ranks = tuple(world.extent(rank(OPAQUE, i, 2), [0]) for i in range(2))
    with pytest.raises(IncompatibleError, match="moves whole"):
        plans.gather(ranks, world.extent(rank(OPAQUE, 1, 3), [0]))


def test_opaque_pages_go_only_to_the_rank_with_the_same_heads(world):
    first, second = (world.extent(rank(OPAQUE, i, 2), [0]) for i in range(2))
    assert [move.peer for move in plans.gather((first, second), second).moves] == [1]
    plans.require_a_taker(first, [second, first])
    with pytest.raises(IncompatibleError, match="heads"):
        plans.require_a_taker(first, [second])
    with pytest.raises(IncompatibleError, match="heads"):
        gather(first, second)


def test_a_gather_takes_each_head_from_the_rank_that_holds_it(world):
    ranks = [world.add(rank(Spec(heads=3), i, 2)).fill() for i in range(2)]
    dst = world.add(rank(Spec(heads=2), 1, 3)).poison()
    sides, into = [world.region(kv, [3, 1]) for kv in ranks], world.region(dst, [0, 2])
    for move in plans.gather(tuple(s.extent for s in sides), into.extent).moves:
        carry(move, sides[move.peer], into)
    for kv in ranks:
        assert dst.receives(kv, [3, 1], [0, 2])
    dst.verify()
