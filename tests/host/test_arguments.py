"""The forms in which engines keep their tensors, and arguments of absurd size."""

import tracemalloc

import numpy as np
import pytest
import torch

import kvlink
from tests.support.nodes import WAIT_S


def copied(node, tensors, like, **told):
    """Block 1 of `tensors` lands in block 0 of `like`."""
    src, dst = node.register(tensors, **told), node.register(like)
    node.copy(src.region([1]), dst.region([0])).result(WAIT_S)


@pytest.mark.parametrize("name", [int, "model.layers.{}.attn".format])
def test_a_dict_of_layers_goes_by_its_keys_in_whatever_order_it_was_built(fleet, name):
    stack, like = torch.rand(12, 2, 8), torch.zeros(12, 2, 8)
    layers = {name(layer): stack[layer] for layer in (10, 2, 1, 11, 0, *range(3, 10))}
    copied(fleet.node(), layers, list(like))
    assert torch.equal(like[:, 0], stack[:, 1]) and not like[:, 1].any()


def test_one_stacked_tensor_has_a_layer_for_each_row(fleet):
    stack, like = torch.rand(3, 2, 8), torch.zeros(3, 2, 8)
    copied(fleet.node(), stack, list(like))
    assert torch.equal(like[:, 0], stack[:, 1]) and not like[:, 1].any()


@pytest.mark.parametrize("axes", ["block *", ("block *", "block token dim")])
def test_an_empty_part_of_a_layer_is_left_out(fleet, axes):
    latent, like = torch.rand(3, 2, 8), torch.zeros(3, 2, 8)
    copied(fleet.node(), [(layer, torch.empty(2, 4, 0)) for layer in latent], like, axes=axes)
    assert torch.equal(like[:, 0], latent[:, 1]) and not like[:, 1].any()


def test_a_view_is_found_among_other_caches_and_not_after_its_cache_is_freed(pair):
    whole, other = (pair.p.allocate(2, (4, 8), torch.uint8) for _ in range(2))
    other.free().result(WAIT_S)
    view = pair.p.register([torch.from_numpy(t.numpy()[2:]) for t in whole.tensors])
    whole.sleep()
    assert {c["id"] for c in pair.p.status()["caches"] if c["asleep"]} == {whole.id, view.id}
    assert pair.p._allocated == {whole.id}


def test_an_absurd_tag_is_refused_by_name(pair):
    cache, tag = pair.p.allocate(1, (2, 8), torch.uint8, tag="t" * 4096), "t" * (20 << 20)
    for call in (
        lambda: pair.p.allocate(1, (2, 8), torch.uint8, tag=tag),
        lambda: pair.p.register(cache.tensors, tag=tag),
        lambda: setattr(cache, "tag", tag),
    ):
        with pytest.raises(kvlink.InvalidRequestError, match="a tag of 20971520 characters"):
            call()
    assert cache.tag == "t" * 4096


@pytest.mark.parametrize("mode", ["standalone"])
def test_a_call_too_long_to_send_is_refused_before_it_is_encoded(pair):
    regions, keys = [pair.source().region(np.zeros(1 << 20, int))] * 100, ["k" * 1000] * 100_000
    tracemalloc.start()
    try:
        for call in (
            lambda: pair.p.publish("k", regions),
            lambda: pair.p.copy(regions, regions).result(WAIT_S),
            lambda: pair.p.abort(keys),
        ):
            with pytest.raises(kvlink.InvalidRequestError, match="over max_message_bytes"):
                call()
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
