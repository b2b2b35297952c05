import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvlink
from kvlink.engines.transformers import make_pool, prefill, pull, store
from tests.engines.models import HEAD_SIZE, KV_HEADS, LAYERS, prompt, tiny
from tests.support.devices import standin_environment
from tests.support.nodes import ROOT, WAIT_S, keys, until

BLOCKS, SIZE, NEW = 24, 4, 6


@pytest.fixture
def node(fleet):
    return fleet.node()


def turn(p, d, model, pool, ids, salt=""):
    """The tokens that moved, and the whole sequence, which is that of one process."""
    lease = prefill(p, "request", model, ids)
    handover = pull(d, p.address, "request", model, ids, pool=pool, salt=salt)
    sequence = model.generate(**handover.inputs, max_new_tokens=NEW - 1)
    store(pool, model, sequence, handover.cache, salt=salt)
    alone = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW)
    assert torch.equal(sequence, alone)
    assert (lease.result(WAIT_S), pool.available) == ("pulled", BLOCKS)
    values = LAYERS * 2 * KV_HEADS[model.config.model_type] * HEAD_SIZE
    assert handover.transfer.nbytes == handover.transfer.tokens * values * model.dtype.itemsize
    return handover.transfer.tokens, sequence


@pytest.mark.parametrize("kind", KV_HEADS)
def test_a_second_turn_moves_only_what_follows_the_last_full_block(pair, kind):
    model = tiny(kind)
    pool = make_pool(pair.d, model, BLOCKS, SIZE)
    moved, said = turn(pair.p, pair.d, model, pool, prompt(21))
    assert moved == 21
    longer = torch.cat([said, prompt(9, seed=1)], dim=1)
    assert turn(pair.p, pair.d, model, pool, longer)[0] == 27 + 9 - 24


def test_a_prompt_that_is_all_there_moves_nothing_unless_the_salt_differs(node):
    model, ids = tiny("llama"), prompt(20)
    pool = make_pool(node, model, BLOCKS, SIZE)
    moved = [turn(node, node, model, pool, ids, salt)[0] for salt in ("a", "a", "b")]
    assert moved == [20, 0, 20]


def test_the_decoder_reads_its_prefix_from_the_pool(node):
    model, ids = tiny("llama"), prompt(21)
    pool = make_pool(node, model, BLOCKS, SIZE)
    turn(node, node, model, pool, ids)
    for tensor in pool.cache.tensors:
        tensor.zero_()
    prefill(node, "request", model, ids)
    for layer in pull(node, node.address, "request", model, ids, pool=pool).cache.layers:
        assert layer.keys.any(dim=(0, 1, 3)).tolist() == [False] * 20 + [True]


def test_tokens_that_left_a_sliding_window_are_not_stored(node):
    model, ids = tiny("mistral"), prompt(21)
    pool = make_pool(node, model, BLOCKS, SIZE)
    output = model.generate(ids, max_new_tokens=NEW, return_dict_in_generate=True)
    store(pool, model, output.sequences, output.past_key_values)
    assert turn(node, node, model, pool, ids)[0] == 21


def test_a_pull_that_is_cut_off_leaves_nothing_in_the_pool(node):
    model, decoder, ids = tiny("llama"), tiny("llama"), prompt(21)
    pool = make_pool(node, decoder, BLOCKS, SIZE)

    def cancel(*_):
        until(lambda: node.status()["caches"][0]["holds"], "the pull to begin")
        node.release("cut").result(WAIT_S)

    model.model.layers[-1].register_forward_pre_hook(cancel)
    with ThreadPoolExecutor(1) as threads:
        pulling = threads.submit(
            pull, node, node.address, "cut", decoder, ids, wait=True, pool=pool
        )
        prefill(node, "cut", model, ids)
        with pytest.raises(kvlink.NotFoundError):
            pulling.result(WAIT_S)
    assert turn(node, node, decoder, pool, ids)[0] == 21


def test_a_pool_that_cannot_serve_is_refused_and_the_key_stays(node):
    model, ids = tiny("llama"), prompt(21)
    prefill(node, "request", model, ids)
    small, other = make_pool(node, model, 5, SIZE), make_pool(node, tiny("llama", seed=1), BLOCKS)
    for pool, error, cause in (
        (small, kvlink.CapacityError, "21 tokens need 6 more blocks"),
        (other, kvlink.IncompatibleError, "make a new one"),
        (small.cache, kvlink.InvalidRequestError, "make_pool"),
    ):
        with pytest.raises(error, match=cause):
            pull(node, node.address, "request", model, ids, pool=pool)
    assert keys(node) == ["request"]
    handover = pull(node, node.address, "request", model, ids)
    with pytest.raises(kvlink.IncompatibleError, match="make a new one"):
        store(other, model, ids, handover.cache)
    with pytest.raises(kvlink.InvalidRequestError, match="holds 21 tokens"):
        store(small, model, ids[:, :8], handover.cache)


def test_the_cache_of_a_beam_search_is_not_stored(node):
    model = tiny("llama")
    out = model.generate(prompt(), max_new_tokens=4, num_beams=3, return_dict_in_generate=True)
    with pytest.raises(kvlink.InvalidRequestError, match="3 sequences"):
        store(make_pool(node, model, 8), model, out.sequences, out.past_key_values)


def test_a_model_whose_positions_depend_on_the_length_gets_no_pool(node):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    with pytest.raises(kvlink.InvalidRequestError, match="dynamic rotary"):
        make_pool(node, tiny("llama", rope_parameters=rope), 8)


@pytest.mark.slow
def test_a_pool_on_a_device_serves_a_second_turn():
    chat = """if True:
        import torch, kvlink
        from tests.engines.test_transformers_pool import *
        model, ids = tiny("llama").to("npu:0"), prompt(21).to("npu:0")
        with kvlink.start() as node:
            pool = make_pool(node, model, BLOCKS, SIZE, device=model.device)
            first, said = turn(node, node, model, pool, ids)
            print(pool.cache.tensors[0].device, first, turn(node, node, model, pool, said)[0])
    """
    env = os.environ | standin_environment("npu")
    done = subprocess.run([sys.executable, "-c", chat], cwd=ROOT, env=env, capture_output=True)
    assert done.stdout == b"npu:0 21 3\n", done.stderr.decode()
