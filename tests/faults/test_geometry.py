"""Destinations that overlap, unequal block sizes, and pieces too long for 32 bits."""

import pytest
import torch

import kvlink
from tests.support import kv
from tests.support.nodes import WAIT_S


@pytest.mark.parametrize("aliased", [False, True], ids=["one cache", "two caches of one memory"])
def test_a_push_by_id_to_regions_that_overlap_is_refused_whole(any_pair, aliased):
    pair = any_pair
    src, dst, link = pair.source(), pair.poisoned(), pair.to_d()
    id = pair.d.register(dst.tensors, axes=dst.spec.order).id if aliased else dst.cache.id
    ours = [src.region([8]), src.region([4, 5], 12), src.region([6, 7], range(12, 16))]

    def push(tokens):
        theirs = [dst.remote([9]), dst.remote([0, 1]), kvlink.Region(id, [2, 1], tokens)]
        return pair.p.push(link, ours, theirs).result(WAIT_S)

    with pytest.raises(kvlink.InvalidRequestError, match="regions 1 and 2 overlap"):
        push(range(11, 15))
    dst.verify()
    push(range(12, 16))  # the same block, but none of the same tokens
    dst.receives(src, [8], [9])
    dst.receives(src, [4, 5], [0, 1], 12)
    dst.receives(src, [6, 7], [2, 1], range(12, 16))
    dst.verify()


def test_40_tokens_cross_block_sizes_and_spare_the_rest_of_the_last_block(any_pair, verb):
    tables = {32: [3, 1], 16: [2, 0, 3]}
    for ours, theirs in ((32, 16), (16, 32)):
        src = any_pair.source(kv.PAGED.but(blocks=4, block_size=ours))
        dst = any_pair.poisoned(kv.PAGED.but(blocks=4, block_size=theirs))
        any_pair.move(verb, src, (tables[ours], 40), dst, (tables[theirs], 40))
        dst.receives(src, tables[ours], tables[theirs], 40)
        dst.verify()


@pytest.mark.full
@pytest.mark.parametrize("gib", [2, 4])
@pytest.mark.parametrize("transport", ["tcp", "local"])
def test_one_piece_of_exactly_2_or_4_gib_lands_whole(fleet, mode, transport, gib):
    p, d, count, step = fleet.node(mode, stripes=1), fleet.node(mode, stripes=1), gib << 27, 1 << 20

    def one_block(node):
        """With one block, one layer and no token axis, the piece cannot be split."""
        if mode == "standalone":
            return node.allocate(1, (1, count), torch.int64)
        return node.register([torch.empty((1, count), dtype=torch.int64)])

    src, dst = one_block(p), one_block(d)
    torch.arange(count, out=src.tensors[0][0])
    to_p, to_d = d.link(p.address, transport=transport), p.link(d.address, transport=transport)
    for start in (
        lambda: d.pull(to_p, kvlink.Region(src.id, [0]), dst.region([0]), timeout_s=120),
        lambda: p.push(to_d, src.region([0]), kvlink.Region(dst.id, [0]), timeout_s=120),
    ):
        dst.tensors[0].fill_(kv.POISON)
        result = start().result()
        assert (result.nbytes, result.transport) == (gib << 30, transport)
        assert (result.paths == ("socket",)) == (transport == "tcp")
        for at in range(0, count, step):
            assert torch.equal(dst.tensors[0][0, at : at + step], torch.arange(at, at + step)), at
    for cache in (src, dst):
        cache.free().result(WAIT_S)
        cache.tensors.clear()
