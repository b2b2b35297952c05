"""Pushes whose ranks name layers, or have nothing to send."""

import pytest

from kvlink import Shard
from tests.support import kv
from tests.support.nodes import WAIT_S


def stage(rank):
    ids = [2 * rank, 2 * rank + 1]
    return kv.PAGED.but(layers=2, shard=Shard(4, 2, pp_rank=rank, pp_size=2, layer_ids=ids))


def replica(rank, size):
    return kv.PAGED.but(heads=1, shard=Shard(4, 1, tp_rank=rank, tp_size=size))


def own_layers(cache):
    return cache.region([0], layers=cache.spec.layer_ids)


def test_stages_that_name_their_own_layers_are_matched_by_id(fleet):
    ps, ds = [fleet.node(), fleet.node()], [fleet.node(), fleet.node()]
    sources = [kv.source(node, stage(rank)) for rank, node in enumerate(ps)]
    targets = [kv.poisoned(node, stage(rank)) for rank, node in enumerate(ds)]
    expects = [d.expect("k", own_layers(dst)) for d, dst in zip(ds, targets, strict=True)]
    for p, src in zip(ps, sources, strict=True):
        p.push([d.address for d in ds], own_layers(src), "k").result(WAIT_S)
    for expect, src, dst in zip(expects, sources, targets, strict=True):
        assert expect.result(WAIT_S).nbytes == dst.receives(src, [0], [0])
        dst.verify()


@pytest.mark.parametrize("rank", [0, 1])
def test_by_id_any_replica_sends(fleet, rank):
    p, d = fleet.node(), fleet.node()
    src, dst = kv.source(p, replica(rank, 2)), kv.poisoned(d, replica(0, 1))
    moved = p.push(d.address, src.region([0]), dst.remote([1])).result(WAIT_S)
    assert moved.nbytes == dst.receives(src, [0], [1])
    dst.verify()


def test_a_layer_of_a_rank_with_nothing_to_send_ends_well(fleet):
    p, d = fleet.node(), fleet.node()
    src, dst = kv.source(p, replica(1, 2)), kv.poisoned(d, replica(0, 1))
    push = p.push(d.address, src.region([0]), "k", layered=True)
    layer, expect = push.layer(0), d.expect("k", dst.region([0]))
    assert (layer.result(WAIT_S), push.result(WAIT_S).nbytes) == (None, 0)
    expect.cancel()


def test_a_stage_declines_a_region_whose_layers_the_pusher_names(fleet):
    p, d = fleet.node(), fleet.node()
    src, dst = kv.source(p), kv.poisoned(d, stage(0))
    expect = d.expect("k", [dst.region([0]), dst.region([], layers=[])])
    p.push(d.address, [src.region([0]), src.region([1], layers=[3])], "k").result(WAIT_S)
    assert expect.result(WAIT_S).nbytes == dst.receives(src, [0], [0])
    dst.verify()
