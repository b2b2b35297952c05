"""Orders of events that real servers cannot be made to show at will."""

import pytest
from vllm.v1.request import RequestStatus

import kvlink
from kvlink.engines.vllm import options
from tests.vllm.engines import full, new_tokens, window
from tests.vllm.servers import until

ABORTED = RequestStatus.FINISHED_ABORTED


def keys(engine):
    return [key for node in engine.nodes for key in node.status()["keys"]]


def test_every_rank_has_published_before_the_ticket_is_out(engine):
    prefill = engine(tp=2, pp=2)
    ticket = prefill.prefill(new_tokens(100))["kvlink"]
    assert [key["key"] for key in keys(prefill)] == [ticket["key"]] * 4


@pytest.mark.parametrize("steps", range(4))
def test_an_abort_at_any_step_of_the_decoder_frees_both_sides(engine, steps):
    prefill, decode, tokens = engine(tp=2), engine(tp=2), new_tokens(100)
    id = decode.add(tokens, prefill.prefill(tokens), max_tokens=10)
    for _ in range(steps):
        decode.step()
    decode.scheduler.finish_requests(id, ABORTED)
    decode.drain()
    prefill.drain()
    assert not keys(prefill)
    decode.decode(tokens, None)  # which reads whatever entered its prefix cache


def test_a_prefill_that_is_aborted_after_its_prompt_leaves_no_key(engine):
    prefill = engine()
    id = prefill.add(new_tokens(20), {"do_remote_decode": True}, max_tokens=10)
    prefill.step()
    assert keys(prefill)
    prefill.scheduler.finish_requests(id, ABORTED)
    prefill.drain()
    until(lambda: not keys(prefill))


def test_a_preempted_prefill_hands_over_its_new_blocks(engine):
    prefill, decode, tokens = engine(), engine(), new_tokens(40)
    id = prefill.add(tokens, {"do_remote_decode": True}, max_tokens=4)
    prefill.step()
    assert prefill.scheduler.reset_prefix_cache(reset_running_requests=True)
    for memory in prefill.memories():
        memory.zero_()
    while id not in prefill.params:
        prefill.step()
    assert decode.decode(tokens, prefill.params[id]) == 1
    prefill.drain()
    until(lambda: not keys(prefill))


def test_a_prefill_with_a_window_stops_before_the_window_moves_on(engine):
    prefill, decode, tokens = engine([window, full]), engine([window, full]), new_tokens(100)
    assert decode.decode(tokens, prefill.prefill(tokens, max_tokens=60)) == 1


def test_a_pull_that_fails_on_one_rank_is_recomputed_on_all(engine):
    prefill, decode, tokens = engine(), engine(tp=2), new_tokens(100)
    params = prefill.prefill(tokens)
    decode.nodes[1].close()
    assert decode.decode(tokens, params) == 100
    assert (decode.stats["pulls"], decode.stats["failed_pulls"]) == (1, 1)
    prefill.drain()


@pytest.mark.parametrize("peers", [["no address"], ["127.0.0.1:1"]])
def test_a_ticket_with_a_wrong_address_fails_only_its_request(engine, peers):
    prefill, decode, tokens = engine(), engine(), new_tokens(100)
    params = prefill.prefill(tokens)
    params["kvlink"]["peers"] = peers
    assert decode.decode(tokens, params) == 100


def test_a_prompt_of_one_token_is_not_handed_over(engine):
    prefill = engine()
    assert prefill.prefill(new_tokens(1)) is None
    prefill.drain()


def test_each_worker_gets_its_own_port_and_control_socket(monkeypatch):
    monkeypatch.setenv("KVLINK_LISTEN", "[::1]:7600")
    monkeypatch.setenv("KVLINK_ADVERTISE", "prefill-0:9600")
    monkeypatch.setenv("KVLINK_CONTROL", "ipc:///run/vllm")
    rank = options.Rank(tp_rank=1, tp_size=2, pp_rank=1, pp_size=2, dp_rank=1)
    settings = options.daemon_settings(rank, "kv_producer")
    assert [settings[name] for name in ("listen", "advertise", "control", "role")] == [
        "[::1]:7607",
        "prefill-0:9607",
        "ipc:///run/vllm-7",
        "prefill",
    ]


@pytest.mark.parametrize("extra", [{"lease": 5}, {"lease_s": 0}, {"timeout_s": "long"}])
def test_a_wrong_option_is_named(extra):
    with pytest.raises(kvlink.InvalidRequestError, match=f"{next(iter(extra))}`"):
        options.parse(extra)
