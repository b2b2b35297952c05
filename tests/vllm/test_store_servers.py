"""Real servers that share a store, with memory and a disk."""

import json

import pytest

from tests.vllm.servers import Router, Server, Store, new_prompt, until

pytestmark = pytest.mark.full

CHUNK = 256


@pytest.fixture(scope="module")
def trio(model, tmp_path_factory):
    disk = ["--store-path", tmp_path_factory.mktemp("store"), "--store-disk-bytes", "1GiB"]
    with Store(*disk) as store:
        uses = {"kv_role": "kv_both", "kv_connector_extra_config": {"store": store.ready().address}}
        with Server(model, **uses) as tp1, Server(model, "-tp", "2", **uses) as tp2:
            yield store, tp1.ready(), tp2.ready()


def disk(store):
    return json.loads(store.kvlink("store", "--json").stdout)["disk"]


def assert_hits(server, prompt, tokens, right):
    with server.counting() as grown:
        assert server.text(prompt) == right
    assert grown == {"transferred": tokens, "computed": len(prompt.split()) - tokens}


def test_a_server_at_another_tp_computes_only_the_tail(trio):
    _, tp1, tp2 = trio
    for first, second in ((tp1, tp2), (tp2, tp1)):
        prompt, hits = new_prompt(1100), second.metric("external_prefix_cache_hits_total")
        right = first.text(prompt)
        until(first.is_idle)
        assert_hits(second, prompt, 4 * CHUNK, right)
        assert second.metric("external_prefix_cache_hits_total") - hits == 4 * CHUNK


def test_with_prefill_and_decode_split_the_next_turn_finds_the_last_answer(trio):
    _, prefill, decode = trio
    prompt = new_prompt(2 * CHUNK - 5)
    with Router(prefill, decode) as router:
        answer = router.ready().text(prompt, max_tokens=12)
        until(decode.is_idle)
        turn = " ".join([prompt, answer.strip(), new_prompt(20)])
        with prefill.counting() as there, decode.counting() as here:
            text = router.text(turn)
    assert text == prefill.alone(turn)
    assert there == {"transferred": 2 * CHUNK - 480, "computed": 27}  # it had 480 itself
    assert here["computed"] == 1 and not here.keys() & {"failures", "recomputes"}


def test_a_dead_store_is_a_miss_and_its_disk_serves_a_restarted_server(trio):
    store, tp1, tp2 = trio
    prompt = new_prompt(1100)
    right = tp1.text(prompt)
    until(tp1.is_idle)
    until(lambda: not disk(store)["unwritten_chunks"])
    store.kill(), tp1.kill()
    with tp2.counting() as grown:
        assert tp2.text(prompt) == right
    assert grown["computed"] == 1100 and grown["failures"]
    tp2.kill()
    store.start(), tp1.start()
    store.ready()
    assert_hits(tp1.ready(), prompt, 4 * CHUNK, right)
