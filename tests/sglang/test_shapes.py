"""Every byte that lands, for the shapes and deployments that no server here runs."""

import random

import pytest
import torch

from tests.sglang.ranks import Request, Side, new_req
from tests.sglang.servers import until

MLA = None
FP8 = {"dtype": torch.float8_e4m3fn}


@pytest.mark.parametrize(
    "heads, prefill, decode",
    [
        (8, {"page": 1}, {"page": 1}),
        (8, {"tp": 2, "page": 64}, {"tp": 4, "page": 1}),
        (8, {"tp": 4, "page": 3}, {"tp": 2, "page": 16}),
        (12, {"tp": 3}, {"tp": 4}),
        (2, {"tp": 4}, {"tp": 1}),
        (2, {"tp": 1}, {"tp": 4}),
        (1, {"tp": 2}, {"tp": 3}),
        (4, {"pp": 3}, {"tp": 2}),
        (4, {"tp": 2}, {"pp": 2}),
        (4, {"tp": 2, "pp": 2, "page": 32}, {"pp": 3, "page": 8}),
        (4, {"tp": 2, **FP8}, FP8),
        (4, {"v_head_dim": 8}, {"tp": 2, "v_head_dim": 8}),
        (4, {"head_size": 1024}, {"tp": 2, "head_size": 1024}),  # large enough for stripes
        (MLA, {"page": 64}, {"page": 64}),
        (MLA, {"tp": 4, "page": 64}, {"tp": 1, "page": 1}),
        (MLA, {"tp": 2, "pp": 2}, {"tp": 3, "page": 32}),
    ],
    ids=str,
)
def test_each_rank_gets_its_share_and_nothing_else(heads, prefill, decode):
    chance = random.Random(0)
    with Side("prefill", heads, **prefill) as source, Side("decode", heads, **decode) as target:
        page = target.page
        for tokens, prefix in [(1, 0), (200, 0), (201, page), (333, 5 * page), (3 * page,) * 2]:
            request, before = Request(source, target, tokens, prefix), target.snapshot()
            request.begin()
            for stop in sorted(chance.sample(range(tokens), min(3, tokens))):
                request.send(stop)
            request.send().lands(before)
        until(lambda: not source.keys() and not target.keys())


@pytest.mark.parametrize("heads", [4, MLA])
@pytest.mark.parametrize("balance", ["follow_bootstrap_room", "round_robin"])
def test_any_dp_rank_hands_over_to_any_other(heads, balance):
    with (
        Side("prefill", heads, tp=2, dp=2, balance=balance) as source,
        Side("decode", heads, dp=3) as target,
    ):
        for room in range(600, 606):
            theirs = room % 2 if balance == "follow_bootstrap_room" else (room + 1) % 2
            request = Request(source, target, room=room, dp_ranks=(theirs, room % 3))
            before = target.snapshot()
            request.begin().send().lands(before)


def test_a_chunk_lands_before_the_next_is_computed():
    with Side("prefill") as source, Side("decode") as target:
        request = Request(source, target).begin().send(32)
        landed = target.managers[0].server.pool.k_buffer[0].view(torch.uint8)
        until(lambda: torch.equal(landed[request.slots[:32]], request.values[0, 0][:32]))


def test_a_chunk_is_read_only_after_its_forward_pass():
    class Forward:
        done = False

        def query(self):
            return self.done

    with Side("prefill") as source, Side("decode") as target:
        request, before = Request(source, target).begin(), target.snapshot()
        request.senders[0]._next_send_wait_event = forward = Forward()
        request.send()
        other = Request(source, target)
        other.reaches_prefill().reaches_decode().allocate()
        until(lambda: other.prefill_polls() > 1)  # so the first has had its time
        target.assert_holds(before)
        forward.done = True
        request.lands(before)


def test_a_retracted_request_comes_again_in_its_room_with_its_output():
    with Side("prefill", pp=2) as source, Side("decode", tp=2) as target:
        first, before = Request(source, target, 40), target.snapshot()
        first.begin().send().lands(before)
        again = Request(source, target, 50, room=first.room)
        again.prompt[:40] = first.prompt
        again.reaches_decode(new_req(first.prompt, first.room, [*again.prompt[40:], 7]))
        again.allocate().reaches_prefill().bootstrap().send().lands(before)


def test_memory_that_was_released_and_taken_back_is_used_again():
    with Side("prefill") as source, Side("decode") as target:
        for manager in source.managers + target.managers:
            manager.deregister_buffer_to_engine()
            assert len(manager.node.status()["caches"]) == 1  # the one byte of ours
            manager.register_buffer_to_engine()
        before = target.snapshot()
        Request(source, target).begin().send().lands(before)
