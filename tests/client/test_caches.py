"""Allocate, register, free, tag and copy."""

import gc
import time
import weakref

import pytest
import torch

import kvlink
from kvlink.client import connection
from kvlink.transport.paths import Paths
from tests.support import kv
from tests.support.kv import CONTIGUOUS, LARGE, PAGED
from tests.support.nodes import WAIT_S, until


@pytest.fixture
def node(pair):
    return pair.p


def cache_ids(node):
    return [cache["id"] for cache in node.status()["caches"]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool], ids=str)
def test_allocate_gives_a_zeroed_tensor_a_layer(node, dtype):
    cache = node.allocate(3, (5, 7), dtype, tag="v1")
    assert [(t.shape, t.dtype) for t in cache.tensors] == [((5, 7), dtype)] * 3
    cache.tensors[1].view(torch.uint8).fill_(1)
    assert [bool(t.view(torch.uint8).any()) for t in cache.tensors] == [False, True, False]
    [row] = node.status()["caches"]
    assert (row["id"], row["tag"], row["bytes"]) == (cache.id, "v1", 3 * 5 * 7 * dtype.itemsize)


def test_by_default_the_first_axis_is_blocks_and_the_rest_is_opaque(pair):
    src, dst = (node.allocate(1, (4, 3, 2), torch.int16) for node in (pair.p, pair.d))
    src.tensors[0].copy_(torch.arange(1, 25).view(4, 3, 2))
    transfer = pair.d.pull(pair.to_p(), kvlink.Region(src.id, [3, 0]), dst.region([1, 2]))
    assert transfer.result(WAIT_S).tokens is None
    wanted = torch.zeros_like(dst.tensors[0])
    wanted[[1, 2]] = src.tensors[0][[3, 0]]
    assert torch.equal(dst.tensors[0], wanted)


def test_a_registered_tensor_is_kept_alive_until_its_cache_is_freed(fleet):
    tensor = torch.zeros(4, 8)
    storage = weakref.ref(tensor.untyped_storage())
    cache = fleet.node().register([tensor])
    assert cache.tensors[0].data_ptr() == tensor.data_ptr()
    del tensor
    gc.collect()
    assert storage() is not None
    cache.free().result(WAIT_S)
    del cache
    until(lambda: (gc.collect(), storage())[1] is None, "the memory to go")


def test_a_freed_id_is_refused_and_never_comes_again(pair, verb):
    src, dst = pair.source(), pair.poisoned()
    pair.move(verb, src, ([1],), dst, ([2],))
    dst.receives(src, [1], [2])
    old = src if verb == "pull" else dst
    for _ in range(2):
        old.cache.free().result(WAIT_S)
    assert cache_ids(pair.server(verb)) == []
    assert kv.place(pair.server(verb), PAGED).cache.id != old.cache.id
    with pytest.raises(kvlink.NotFoundError, match=f"no cache {old.cache.id}"):
        pair.move(verb, src, ([3],), dst, ([4],))
    src.verify()  # tensors stay valid while they are referenced
    dst.verify()


def test_a_freed_cache_goes_once_its_last_key_has_ended(pair):
    src, dst = pair.source(), pair.poisoned()
    pair.p.publish("k", src.region([3]))
    freed = src.cache.free()
    assert cache_ids(pair.p) == [src.cache.id] and not freed.done()
    pair.d.pull(pair.to_p(), "k", dst.region([0])).result(WAIT_S)
    freed.result(WAIT_S)
    assert cache_ids(pair.p) == []
    dst.receives(src, [3], [0])
    dst.verify()


def test_a_freed_cache_goes_once_its_last_transfer_has_ended(pair, fleet):
    relay, src, dst = fleet.relay(pair.p.address), pair.source(LARGE), pair.poisoned(LARGE)
    relay.pause(after=1 << 16)
    transfer = pair.start("pull", src, (range(64),), dst, (range(64),), via=relay)
    relay.wait_stalled()
    freed = dst.cache.free()
    assert cache_ids(pair.d) == [dst.cache.id] and not freed.done()
    relay.resume()
    freed.result(WAIT_S)
    assert transfer.result(WAIT_S).nbytes == dst.receives(src, range(64), range(64))
    dst.verify()


def test_a_new_tag_ends_the_keys_and_must_be_matched(pair, verb):
    src, dst = pair.source(), pair.poisoned()
    pair.move(verb, src, ([1],), dst, ([2],))
    lease = pair.p.publish("k", src.region([3]))
    src.cache.tag = "v2"
    assert (src.cache.tag, lease.result(WAIT_S)) == ("v2", "released")
    with pytest.raises(kvlink.IncompatibleError, match=r"tag.*'v2'"):
        pair.move(verb, src, ([3],), dst, ([4],))
    dst.cache.tag = "v2"
    pair.move(verb, src, ([5],), dst, ([6],))
    dst.receives(src, [1, 5], [2, 6])
    dst.verify()


@pytest.mark.parametrize("to_spec", [PAGED, CONTIGUOUS], ids=["paged", "contiguous"])
def test_copy_moves_between_two_caches_of_one_daemon(node, to_spec):
    src, dst = kv.source(node), kv.poisoned(node, to_spec)
    region, into = ([7, 2, 5], range(3, 21), [1, 3]), ([2, 0, 1], range(5, 23), [2, 0])
    result = node.copy(src.region(*region), dst.region(*into)).result(WAIT_S)
    nbytes = dst.receives(src, region[0], into[0], region[1], into[1], region[2], into[2])
    assert (result.nbytes, result.tokens, result.transport) == (nbytes, 18, "copy")
    dst.verify()
    src.verify()


def test_copy_moves_many_blocks_within_one_cache(node):
    cache = kv.source(node, LARGE)
    node.copy(cache.region(range(0, 60, 2)), cache.region(range(63, 3, -2))).result(WAIT_S)
    cache.receives(cache, range(0, 60, 2), range(63, 3, -2))
    cache.verify()


def test_a_copy_onto_itself_is_refused_even_through_an_alias(node):
    cache = kv.source(node)
    alias = node.register(cache.tensors, axes=PAGED.order)
    for into in (cache, alias):
        with pytest.raises(kvlink.InvalidRequestError, match="overlap"):
            node.copy(cache.region([1, 2]), into.region([2, 3])).result(WAIT_S)
    cache.verify()


def test_registration_may_take_as_long_as_allocation(fleet, monkeypatch):
    """It may compile a kernel, pin memory and register it with a fabric."""
    node = fleet.node()
    with monkeypatch.context() as patch:
        patch.setattr(connection.Connection.call, "__defaults__", (0.01,))
        patch.setattr(connection, "_GRACE_S", 0)
        patch.setattr(Paths, "prepare", lambda *_: time.sleep(0.2))
        cache = node.register([torch.zeros(4, 8)])
    assert cache_ids(node) == [cache.id]
