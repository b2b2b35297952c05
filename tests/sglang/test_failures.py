"""Whatever ends a hand-over ends it on both sides, and nothing lands afterwards."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.environ import envs

from tests.sglang.ranks import Request, Side, buffers, new_req
from tests.sglang.servers import new_prompt, until

DEPLOYMENTS = [({}, {}), ({"tp": 2, "pp": 2}, {"tp": 2, "pp": 2}), ({"tp": 4}, {"tp": 1})]


@contextlib.contextmanager
def sides(prefill=(), decode=(), heads=2):
    with (
        Side("prefill", heads, **dict(prefill)) as source,
        Side("decode", heads, **dict(decode)) as target,
    ):
        yield source, target


@pytest.fixture(scope="module", params=DEPLOYMENTS, ids=str)
def deployment(request):
    with sides(*request.param) as both:
        yield both


@pytest.fixture
def pair(deployment):
    yield deployment
    source, target = deployment
    until(lambda: not source.keys() and not target.keys())
    assert not any(manager.rooms for manager in source.managers + target.managers)
    before = target.snapshot()
    Request(source, target).begin().send().lands(before)


def failures(side, operation, reason):
    labels = {"engine_type": "prefill" if side.registry else "decode"}
    labels |= {"operation": operation, "reason": reason}
    name = "sglang:kvlink_failures_total"
    return sum(each.stats.registry.get_sample_value(name, labels) for each in side.managers)


def abort(ends):
    for end in ends:
        end.abort()


def test_a_decoders_abort_before_it_allocates_reaches_prefill(pair):
    request = Request(*pair).reaches_prefill().reaches_decode()
    abort(request.receivers)
    assert "Aborted by AbortReq" in request.decode_ends()
    assert "Aborted by decode" in request.prefill_ends()


def test_a_decoders_abort_reaches_a_prefill_that_gets_the_request_later(pair):
    request = Request(*pair).reaches_decode().allocate()
    abort(request.receivers)
    assert request.decode_ends()
    time.sleep(0.3)
    assert "Aborted by decode" in request.reaches_prefill().prefill_ends()


def test_a_decoders_abort_between_chunks_is_no_failure_of_prefills(pair):
    request = Request(*pair).begin().send(32)
    until(lambda: request.prefill_polls() == KVPoll.WaitingForInput)
    abort(request.receivers)
    assert request.decode_ends()
    until(lambda: request.prefill_polls() == KVPoll.Failed)
    assert request.send().senders[0].failed_by_requested_abort()
    assert "Aborted by decode" in request.prefill_ends()


def test_prefills_abort_turns_away_a_decoder_that_allocates_later(pair):
    request = Request(*pair).reaches_prefill()
    abort(request.senders)
    assert "Aborted by AbortReq" in request.prefill_ends()
    assert "called the hand-over off" in request.reaches_decode().allocate().decode_ends()


def test_prefills_abort_reaches_a_decode_stage_that_allocates_late(pair):
    request = Request(*pair).reaches_prefill().reaches_decode()
    first, *others = request.receivers
    abort(request.allocate([first]).bootstrap().senders)
    assert request.prefill_ends()
    until(lambda: first.poll() == KVPoll.Failed)
    if others:
        request.allocate(others)
    assert "called the hand-over off" in request.decode_ends()


def test_the_room_of_an_aborted_request_can_be_used_again(pair):
    aborted, before = Request(*pair).reaches_prefill(), pair[1].snapshot()
    abort(aborted.senders)
    assert aborted.prefill_ends()
    Request(*pair, room=aborted.room).begin().send().lands(before)


def test_a_second_request_in_a_room_fails_and_spares_the_first(pair):
    first, before = Request(*pair).begin(), pair[1].snapshot()
    second = Request(*pair, room=first.room)
    second.reqs = [new_req(second.prompt, first.room) for _ in first.reqs]
    for manager, req in zip(pair[0].managers, second.reqs, strict=True):
        req.rid = "second"
        until(lambda: manager.sender(req).poll() == KVPoll.Failed)  # noqa: B023
    assert "belongs to another request" in second.reaches_decode().decode_ends()
    first.send().lands(before)


def test_another_prompt_in_the_room_gets_no_kv(pair):
    request, before = Request(*pair).reaches_prefill(), pair[1].snapshot()
    request.reaches_decode(new_req(new_prompt(), request.room)).allocate()
    assert "has the prompt" in request.prefill_ends()
    assert request.decode_ends()
    pair[1].assert_holds(before)


def test_a_chunk_out_of_turn_moves_nothing(pair):
    request, before = Request(*pair).begin(), pair[1].snapshot()
    for req in request.reqs:
        req.start_send_idx = 16
    assert "out of turn" in request.send().prefill_ends()
    assert request.decode_ends()
    pair[1].assert_holds(before)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("worker", [0, -1])
def test_an_operators_abort_on_any_worker_ends_both_sides(pair, side, worker):
    request = Request(*pair).begin().send(32)
    assert pair[side].managers[worker].node.abort(all=True)["aborted"]
    first, second = [request.prefill_ends, request.decode_ends][:: 1 - 2 * side]
    assert first() and second()


def test_a_decoders_timeout_ends_both_sides(pair):
    request = Request(*pair).reaches_prefill().reaches_decode()
    with envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.override(1):
        request.allocate()
    assert "DeadlineError" in request.decode_ends()
    assert request.prefill_ends()


def test_prefill_waits_for_a_decoder_only_until_its_timeout_and_then_turns_it_away(pair):
    before = failures(pair[0], "bootstrap", "DeadlineError")
    with envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.override(1):
        request = Request(*pair).reaches_prefill()
    assert "DeadlineError" in request.prefill_ends()
    assert failures(pair[0], "bootstrap", "DeadlineError") > before
    assert "called the hand-over off" in request.reaches_decode().allocate().decode_ends()


def test_a_rank_that_failed_before_its_timeout_still_turns_a_late_decoder_away(pair):
    """As when another rank's timeout came a moment sooner."""
    with envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.override(1):
        request = Request(*pair).reaches_prefill()
    doors = [sender._door for sender in request.senders]
    request.senders[-1].abort()
    assert all(door.exception(60) for door in doors)
    assert request.prefill_ends()
    with envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.override(10):
        request.reaches_decode().allocate()
    assert "called the hand-over off" in request.decode_ends()


def test_a_request_that_lost_its_room_as_it_timed_out_leaves_the_door_to_the_next(pair):
    with envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.override(1):
        request = Request(*pair).reaches_prefill()
    with contextlib.ExitStack() as locks:  # so that no callback hears of the timeout first
        for sender in request.senders:
            locks.enter_context(sender._lock)
        for sender in request.senders:
            assert sender._door.exception(60)
            del sender.kv_mgr.rooms[sender.bootstrap_room]  # its lease's cancel is on the way
            assert sender.poll() == KVPoll.Failed
            sender._lease.cancel()
            assert sender._door is None


@pytest.mark.parametrize("transport", ["tcp", "local"])
@pytest.mark.parametrize("aborts", ["senders", "receivers"])
def test_no_page_is_touched_once_sglang_may_free_it(monkeypatch, transport, aborts):
    """Both sides reuse the pages the moment that they may, while megabytes are on their way."""
    monkeypatch.setenv("KVLINK_TRANSPORT", transport)
    large, chance, cut = {"head_size": 1024}, random.Random(0), 0
    with sides(large, large) as (source, target):
        theirs, ours = (buffers(side.managers[0]) for side in (source, target))
        for wait_s in [0, 0, *(chance.uniform(0, 0.03) for _ in range(10))]:
            request = Request(source, target, 900).begin().send()
            time.sleep(wait_s)
            abort(getattr(request, aborts))
            if aborts == "senders":
                for tensor in theirs.values():
                    tensor.zero_()
            if request.decode_ends():
                cut += 1
            else:
                assert torch.equal(ours[4, 1][request.slots], request.values[4, 1])
            for tensor in ours.values():
                tensor.zero_()
            request.prefill_ends()
            until(lambda: not target.managers[0].node.status()["running"])
            assert not any(tensor.any() for tensor in ours.values())
    assert cut


@pytest.mark.parametrize("transport", ["tcp", "local"])
def test_a_rank_that_is_failed_by_another_writes_nothing_once_it_has_raised(monkeypatch, transport):
    monkeypatch.setenv("KVLINK_TRANSPORT", transport)
    large = {"head_size": 1024}
    with sides(large, large) as (source, target):
        for wait_s in (0, 0.001, 0.002, 0.005, 0.01, 0.02):
            request = Request(source, target, 900).begin().send()
            time.sleep(wait_s)
            (receiver,) = request.receivers
            with pytest.raises(KVTransferError):
                receiver.failure_exception()
            assert receiver._expect.done()
            before = target.snapshot()
            receiver.clear()
            request.prefill_ends()
            target.assert_holds(before)


def test_a_prefill_that_dies_when_only_the_first_rank_has_its_share_fails_the_rest():
    with Side("decode", tp=2) as target:
        with Side("prefill", tp=2) as source:
            request = Request(source, target).begin()
            del request.senders[1:], request.reqs[1:]
            request.send()
            until(lambda: request.receivers[0].poll() == KVPoll.Success)
        assert "called the hand-over off" in request.decode_ends()


@pytest.mark.parametrize("side", [0, 1])
def test_a_drain_finishes_what_has_begun_and_refuses_the_rest(side):
    with sides() as both, ThreadPoolExecutor() as pool:
        node, before = both[side].managers[0].node, both[1].snapshot()
        begun = Request(*both).begin().send(32)
        drained = pool.submit(node.drain, 600)
        until(lambda: node.status()["draining"])
        refused = Request(*both).reaches_prefill().reaches_decode().allocate()
        assert "is draining" in refused.decode_ends()
        assert refused.prefill_ends()
        begun.send().lands(before)
        assert drained.result(60) == {"aborted": []}


@pytest.mark.parametrize("step", ["queued", "allocated", "sending"])
def test_a_decoder_outlives_prefill_and_takes_its_successor(step):
    with Side("decode", tp=2, pp=2) as target:
        with Side("prefill", tp=2) as source:
            request = Request(source, target).reaches_prefill().reaches_decode()
            until(lambda: len(source.managers[1].node.status()["links"]))
            if step != "queued":
                request.allocate().bootstrap()
            if step == "sending":
                request.send(32)
        if step == "queued":  # SGLang fails all stages of a request that has no pages
            until(lambda: request.receivers[0].poll() == KVPoll.Failed)
            abort(request.receivers)
        assert "LinkError" in request.decode_ends()
        time.sleep(1)  # no server restarts sooner than every worker has noticed its death
        with Side("prefill", pp=3, port=source.port) as source:
            before = target.snapshot()
            Request(source, target).begin().send().lands(before)
        assert not target.keys()


def test_prefill_outlives_a_decoder_and_serves_its_successor(monkeypatch):
    with Side("prefill", tp=2, pp=2) as source:
        monkeypatch.setenv("KVLINK_LISTEN", "127.0.0.1:7600")
        with Side("decode") as target:
            request = Request(source, target).begin()
        assert "LinkError" in request.prefill_ends()
        until(lambda: not source.keys())
        time.sleep(1)  # no server restarts sooner than every worker has noticed its death
        with Side("decode") as target:
            before = target.snapshot()
            Request(source, target).begin().send().lands(before)


def test_a_prefill_server_that_is_not_there_fails_the_request_at_once():
    with sides() as (source, target):
        source.registry.close()
        assert "no answer from" in Request(source, target).reaches_decode().decode_ends()
        assert failures(target, "bootstrap", "LinkError") == 1


def test_a_wrong_secret_is_named_in_every_requests_failure(monkeypatch):
    monkeypatch.setenv("KVLINK_SECRET", "prefill's secret")
    with Side("prefill") as source:
        monkeypatch.setenv("KVLINK_SECRET", "the decoder's secret")
        with Side("decode") as target:
            for _ in range(3):
                assert "AuthError" in Request(source, target).reaches_decode().decode_ends()
                time.sleep(0.3)


@pytest.mark.parametrize(
    "decode, named",
    [
        ({"weights": "tuned"}, "weights tuned"),
        ({"dtype": torch.float16}, "KV in torch.float16"),
    ],
)
def test_another_model_is_refused_before_prefill_computes(decode, named):
    with sides(decode=decode) as (source, target):
        request = Request(source, target).reaches_prefill().reaches_decode().allocate()
        assert named in request.decode_ends()
        assert request.prefill_ends()


def test_another_head_size_is_refused_before_a_byte_moves():
    with sides(decode={"head_size": 32}) as (source, target):
        before, request = target.snapshot(), Request(source, target).begin().send()
        assert "head size (dim) differs" in request.prefill_ends()
        assert request.decode_ends()
        target.assert_holds(before)


def test_a_room_on_the_wrong_dp_rank_is_refused():
    with sides({"dp": 2}) as (source, target):
        request = Request(source, target, room=700, dp_ranks=(1, 0)).reaches_prefill()
        assert "came to DP rank 1" in request.prefill_ends()


def test_a_refused_invitation_fails_a_request_whose_recompute_is_still_queued():
    with sides() as (source, target), ThreadPoolExecutor(1) as busy:
        request = Request(source, target).reaches_decode()
        (receiver,), (prefill,) = request.receivers, source.managers
        busy.submit(until, lambda: receiver._failed)
        receiver.recompute(busy, {})
        prefill.node.pause()
        request.allocate()
        assert "is paused" in request.decode_ends()
        assert receiver._recompute.cancelled()
