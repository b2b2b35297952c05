"""Orders of events that real servers cannot be made to show at will."""

import json
import logging

import pytest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from tests.vllm.engines import full, new_tokens, window
from tests.vllm.servers import has_ticket, until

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
    assert decode.stats["failed_pulls"] == 1


def test_a_prompt_of_one_token_is_not_handed_over(engine):
    prefill = engine()
    assert prefill.prefill(new_tokens(1)) is None
    prefill.drain()


@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "with a draft model"])
@pytest.mark.parametrize("max_tokens", [1, 3])
@pytest.mark.parametrize("how", ["pause", "drain", "close"])
def test_a_worker_that_cannot_publish_leaves_no_ticket(engine, how, max_tokens, drafts):
    prefill = engine(tp=2, drafts=drafts)
    getattr(prefill.nodes[1], how)()
    assert not has_ticket(prefill.prefill(new_tokens(40), max_tokens))
    prefill.drain()
    until(lambda: not prefill.nodes[0].status()["keys"])
    error = "ClosedError" if how == "close" else "BusyError"
    assert prefill.troubles() == {"recomputes.unpublished": 1, f"failures.publish.{error}": 1}


def test_a_key_that_is_aborted_while_prefill_generates_leaves_no_ticket(engine):
    prefill = engine()
    id = prefill.add(new_tokens(40), {"do_remote_decode": True}, max_tokens=4)
    prefill.step()
    prefill.nodes[0].abort(all=True)
    assert not has_ticket(prefill.answer(id))
    prefill.drain()


def test_a_lease_outlasts_long_steps_of_both_engines(engine):
    prefill, decode, tokens = engine(lease_s=1), engine(), new_tokens(40)
    id = prefill.add(tokens, {"do_remote_decode": True}, max_tokens=2)
    prefill.step()
    prefill.step(seconds=1.5)
    decode.add(tokens, prefill.params[id])
    decode.step(seconds=1.5)
    decode.drain()
    prefill.drain()
    assert decode.stats["pulls"] == 1 and not decode.troubles() and not prefill.troubles()


def test_a_ticket_that_reaches_a_paused_decoder_is_renewed(engine):
    prefill, decode, tokens = engine(lease_s=1), engine(), new_tokens(40)
    decode.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    decode.add(tokens, prefill.prefill(tokens))
    while decode.scheduler.has_requests():
        decode.step()
    prefill.step(seconds=1.5)
    decode.scheduler.set_pause_state(PauseState.UNPAUSED)
    decode.drain()
    assert decode.stats["pulls"] == 1 and not decode.troubles()


def test_a_requests_traceparent_is_in_the_log_of_both_sides(engine, caplog):
    prefill, decode, tokens = engine(), engine(), new_tokens(40)
    traced = {"trace_headers": {"traceparent": f"00-{'a1' * 16}-{'b2' * 8}-01"}}
    logger = logging.getLogger("kvlink")
    logger.addHandler(caplog.handler)
    decode.decode(tokens, prefill.prefill(tokens, **traced), **traced)
    for said in ("outcome=pulled", "wire_s="):
        until(lambda s=said: any("a1" * 16 in line and s in line for line in caplog.messages))
    logger.removeHandler(caplog.handler)


@pytest.mark.parametrize(
    ("role", "asked"), [("kv_producer", "do_remote_prefill"), ("kv_consumer", "do_remote_decode")]
)
def test_a_request_for_the_other_role_is_a_counted_recompute(engine, role, asked):
    ours = engine()
    ours.config.kv_transfer_config.kv_role = role
    assert ours.decode(new_tokens(40), {asked: True}) == 40
    assert ours.troubles() == {"recomputes.wrong_role": 1}


def test_a_lease_that_nobody_wants_expires_and_a_late_decoder_is_told_so(engine, log):
    prefill, decode, tokens = engine(lease_s=0.2), engine(), new_tokens(40)
    params = prefill.prefill(tokens)
    prefill.drain()
    assert prefill.troubles() == {"expired_leases": 1}
    assert decode.decode(tokens, params) == 40
    assert "it has expired" in log.text


def test_a_renewal_that_fails_is_counted(engine):
    prefill, decode, tokens = engine(), engine(), new_tokens(40)
    params = prefill.prefill(tokens)
    prefill.nodes[0].abort(all=True)
    decode.add(new_tokens(400), None)  # which fills the steps, so that the ticket queues
    decode.add(tokens, params)
    decode.step(seconds=0.5)
    decode.drain()
    assert decode.troubles() == {f"failures.{op}.NotFoundError": 1 for op in ("renew", "pull")}


@pytest.mark.parametrize("late", [False, True], ids=["together", "one much later"])
def test_the_choices_of_one_request_lend_once(engine, late):
    prefill, decode, tokens = engine(), engine(), new_tokens(40)
    ids = [f"{n}_cmpl-x-0-0123abcd" for n in range(4)]
    for n, id in enumerate(ids):
        prefill.add(tokens, {"do_remote_decode": True}, 1 + n // 3, id)
    prefill.answer(ids[2])
    for loan in prefill.scheduler.connector._producer._loans.values():
        loan.since -= 20 * late
    params = prefill.answer(ids[3])  # the answer has the last one's
    for id in ids:
        decode.add(tokens, params, id=id)
    decode.drain()
    prefill.drain()
    assert decode.stats["pulls"] == 1 and not decode.troubles() and not prefill.troubles()


def test_only_the_first_prompt_of_a_batch_lends(engine):
    prefill = engine()
    assert prefill.prefill(new_tokens(40), id="cmpl-x-1-0123abcd") is None
    prefill.drain()
    assert prefill.prefill(new_tokens(40), id="cmpl-x-1-0-0123abcd")


def test_a_ticket_survives_a_router_that_makes_every_number_a_float(engine):
    prefill, decode, tokens = engine(), engine(), new_tokens(90)
    params = json.loads(json.dumps(prefill.prefill(tokens)), parse_int=float)
    assert decode.decode(tokens, params) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": 1.5},
        {"tokens": 1 << 62},
        {"lease_s": float("nan")},
        {"peers": []},
        {"origin": "text"},
        {"origin": {"model": "m" * 5000, "kv_dtype": ""}},
    ],
    ids=str,
)
def test_a_damaged_ticket_is_a_counted_recompute(engine, change):
    prefill, decode, tokens = engine(), engine(), new_tokens(40)
    params = prefill.prefill(tokens)
    params["kvlink"] |= change
    assert decode.decode(tokens, params) == 40
    assert [*decode.troubles()] in (["recomputes.no_ticket"], ["recomputes.other_prompt"])


def test_a_loopback_ticket_from_another_host_is_explained(engine, log):
    prefill, decode, tokens = engine(), engine(), new_tokens(40)
    params = prefill.prefill(tokens)
    assert params["kvlink"]["origin"]["network"]
    params["kvlink"]["origin"]["network"] = "another host's"
    assert decode.decode(tokens, params) == 40
    assert decode.troubles() == {"recomputes.loopback_ticket": 1} and "KVLINK_LISTEN" in log.text


def test_a_bug_in_a_worker_fails_only_its_request(engine, monkeypatch):
    prefill, decode, tokens = engine(), engine(), new_tokens(40)
    params = prefill.prefill(tokens)
    monkeypatch.setattr("kvlink.engines.vllm.caches._region", lambda *_: 1 / 0)
    assert decode.decode(tokens, params) == 40
    assert decode.troubles() == {"failures.pull.ZeroDivisionError": 1}
    assert not has_ticket(prefill.prefill(tokens))
    prefill.drain()


def test_no_ticket_from_before_a_reset_is_used_after_it(engine):
    prefill, decode, prompts = engine(), engine(), [new_tokens(40), new_tokens(40)]
    queued, on_its_way = map(prefill.prefill, prompts)
    decode.add(prompts[0], queued)
    assert decode.scheduler.reset_prefix_cache(reset_connector=True)
    decode.drain()
    prefill.scheduler.reset_prefix_cache(reset_connector=True)
    prefill.drain()
    assert decode.decode(prompts[1], on_its_way) == 40
    assert decode.troubles() == {"recomputes.cache_reset": 1, "failures.pull.NotFoundError": 1}


def test_workers_let_go_of_their_caches_to_sleep_and_hand_over_when_woken(engine):
    prefill, decode, tokens = engine(tp=2), engine(), new_tokens(40)
    before = prefill.prefill(tokens)
    for worker in (*prefill.workers, *decode.workers) * 2:
        worker.sleep()
    assert not any(node.status()["caches"] for node in prefill.nodes + decode.nodes)
    for worker in (*prefill.workers, *decode.workers) * 2:
        worker.wake()
    assert decode.decode(tokens, before) == 40
    tokens = new_tokens(40)
    assert decode.decode(tokens, prefill.prefill(tokens)) == 1
    prefill.drain()
