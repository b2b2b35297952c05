"""Real servers with the options that change how SGLang's schedulers call a back end."""

import pytest

from tests.sglang.servers import Pair, at_once, new_prompt, until

TRACE = "3f1c9a7e5b2d4c68a0e1f2d3c4b5a697"


@pytest.fixture(scope="module")
def pair(model):
    both = " --page-size 4 --enable-trace --otlp-traces-endpoint 127.0.0.1:4317"
    prefill = "--chunked-prefill-size 64 --optimistic-prefill-attempts 2"
    env = {"SGLANG_TEST_RETRACT": "1", "KVLINK_LOG_LEVEL": "debug", "KVLINK_TRANSPORT": "tcp"}
    with Pair(model, prefill + both, both, overlap=True, **env) as pair:
        yield pair


def test_the_tokens_are_one_engines_with_overlap_early_prefill_and_retraction(pair, alone):
    shared = new_prompt(100)  # which prefill sends from its cache, ahead of the forward pass
    prompts = [shared + new_prompt(tokens) for tokens in range(0, 200, 13)]
    ours = at_once(lambda prompt: pair.router.tokens(prompt, 20), prompts)
    assert ours == [alone.tokens(prompt, 20) for prompt in prompts]
    assert pair.decode.metric("sglang:num_retracted_requests_total")
    pair.assert_nothing_is_held()


def test_both_sides_transfers_carry_the_requests_trace(pair):
    traced = {"traceparent": f"00-{TRACE}-5d2e8f1a7c3b9e04-01"}
    request = {"input_ids": new_prompt(), "sampling_params": {"max_new_tokens": 2}}
    request |= pair.prefill.room()
    sides = {pair.prefill: "operation=push", pair.decode: "operation=expect"}
    at_once(lambda each: each.http.post("/generate", json=request, headers=traced), sides)
    for server, said in sides.items():
        until(lambda: any(said in s and TRACE in s for s in server.log().splitlines()))  # noqa: B023
