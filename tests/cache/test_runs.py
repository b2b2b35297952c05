import contextlib

import pytest

from kvlink.cache import plan as plans
from kvlink.cache.overlaps import require_apart
from kvlink.cache.runs import BatchCursor
from kvlink.errors import InvalidRequestError
from tests.support.kv import Spec
from tests.support.offline import Offline, runs

PAGED = Spec(dim=4)
BLOCK = 8 * 2 * 4 * 4  # bytes of one block of K


def slice_of(side):
    return plans.gather((side.extent,), side.extent).moves[0].src


def walk(spec, *region):
    world = Offline()
    kv = world.add(spec)
    side = world.region(kv, *region)
    return kv, side.runs(slice_of(side))


def test_adjacent_blocks_merge_into_one_run():
    kv, found = walk(PAGED.but(layers=1), [3, 4, 5, 9, 1, 2])
    assert runs(found) == [
        (plane[first].data_ptr(), count * BLOCK)
        for plane in kv.tensors[0]
        for first, count in ((3, 3), (9, 1), (1, 2))
    ]


def test_k_and_v_inside_adjacent_blocks_are_one_run():
    kv, found = walk(PAGED.but(order="block kv token head dim"), [3, 4, 5])
    assert runs(found) == [(layer[3].data_ptr(), 6 * BLOCK) for layer in kv.tensors]


def test_blocks_in_falling_order_do_not_merge():
    _, found = walk(PAGED.but(layers=1), [5, 4, 3])
    assert [length for _, length in runs(found)] == [BLOCK] * 6


def test_addresses_come_in_batches_that_do_not_grow_with_the_transfer():
    def largest(blocks):
        spec = Spec(layers=1, blocks=2 * blocks, block_size=1, heads=1, dim=1)
        vectors = list(walk(spec, range(0, 2 * blocks, 2))[1].vectors())
        assert sum(len(some) for some in vectors) == 2 * blocks
        return max(len(some) for some in vectors)

    assert largest(400_000) == largest(40_000)


@pytest.mark.parametrize("max_bytes", [100, BLOCK, 1000, 1 << 20])
def test_pieces_give_the_same_bytes_in_the_same_order_a_chunk_at_a_time(max_bytes):
    _, found = walk(PAGED, [3, 4, 9], range(3, 22))
    cursor, taken = BatchCursor(found), []
    for done in range(0, found.nbytes, max_bytes):
        for entry, tensor, offsets, run in cursor.take(min(max_bytes, found.nbytes - done)):
            taken += [found.bases[entry, tensor] + at + i for at in offsets for i in range(run)]
        assert len(taken) == min(done + max_bytes, found.nbytes)
    assert taken == [address + i for address, length in runs(found) for i in range(length)]


def test_a_packed_stream_lies_end_to_end():
    _, found = walk(PAGED, [3, 4, 9], range(3, 22))
    packed = [address + i for address, length in runs(found.packed(64)) for i in range(length)]
    assert packed == list(range(64, 64 + found.nbytes))


@pytest.mark.parametrize("aliased", [False, True])
@pytest.mark.parametrize(
    ("other", "shared"),
    [
        (([3], 4), False),
        (([2], range(4, 8)), False),
        (([2], 4, [1]), False),
        (([2], range(3, 5)), True),
        (([5, 2], 9), True),
    ],
)
def test_two_regions_collide_only_where_they_share_bytes(aliased, other, shared):
    world = Offline()
    kv = world.add()
    a = world.region(kv, [2], 4, [0])
    b = world.region(world.add(tensors=kv.tensors) if aliased else kv, *other)
    with (
        pytest.raises(InvalidRequestError, match="overlap") if shared else contextlib.nullcontext()
    ):
        require_apart([(0, a, slice_of(a)), (1, b, slice_of(b))])
