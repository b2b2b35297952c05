"""Real servers that split the model in different ways."""

import pytest

from tests.sglang.servers import Pair, at_once, new_prompt, until

CHUNKED = " --chunked-prefill-size 128"
DP_ATTENTION = "--tp-size 2 --attn-dp-size 2 --no-enable-tp-lm-head-all-to-all"  # a CUDA kernel


@pytest.mark.parametrize(
    "prefill, decode",
    [
        pytest.param("--tp-size 2 --page-size 16", "--page-size 1", id="tp2-tp1"),
        pytest.param("--pp-size 2 --page-size 4", "--tp-size 2 --page-size 32", id="pp2-tp2"),
        pytest.param("--page-size 16", "--pp-size 2 --page-size 16", id="tp1-pp2"),
        pytest.param(DP_ATTENTION, DP_ATTENTION, id="dp2-dp2"),
    ],
)
def test_the_tokens_are_one_engines(model, alone, prefill, decode):
    prompts = [new_prompt(tokens) for tokens in (1, 31, 32, 100, 129, 300, 301, 500)]
    with Pair(model, prefill + CHUNKED, decode) as pair:
        assert at_once(pair.router.tokens, prompts) == [alone.tokens(each) for each in prompts]
        until(pair.prefill.is_idle)
        if "--pp-size" not in decode:  # such a decoder never answers /flush_cache
            until(pair.decode.is_idle)
        assert pair.router.tokens(prompts[-1]) == alone.tokens(prompts[-1])
        until(lambda: not pair.prefill.keys() and not pair.decode.keys())
