"""Every layout and kind of cache, on tensors shaped by vLLM's own code."""

from functools import partial

import pytest
import torch
from vllm.v1.kv_cache_layout import KVCacheLayout

import kvlink
from kvlink.engines.vllm.groups import require_supported
from tests.vllm.engines import chunked, fp8, full, latent, new_tokens, spec_of, state, window

LAYOUTS = [layout.name for layout in KVCacheLayout]


def halves(tp, block):
    """As on ROCm: all heads' K, and then all heads' V."""
    return full(tp, block, num_head_slots=2, state_content_bytes=64 // tp)


def indexer(tp, block):
    return latent(tp, block, head_size=12, dtype=torch.uint8)


def assert_hands_over(prefill, decode):
    first = new_tokens(150)
    # The lengths put the last token, and a window's first, on both sides of a block's edge.
    for tokens in (first, first + new_tokens(70), *map(new_tokens, (2, 64, 65, 66, 71, 72, 73))):
        assert decode.decode(tokens, prefill.prefill(tokens)) == 1
        prefill.drain()
    assert decode.stats["pulls"] == 9 * len(decode.ranks) and not decode.troubles()
    assert not prefill.troubles()
    decode.assert_wrote_only_its_blocks()


@pytest.mark.parametrize("target", LAYOUTS)
@pytest.mark.parametrize("source", LAYOUTS)
def test_every_layout_maps_to_every_other_across_tp_sizes(engine, source, target):
    prefill, decode = engine(layout=source), engine(layout=target, tp=2)
    tokens = new_tokens(50)
    assert decode.decode(tokens, prefill.prefill(tokens)) == 1
    assert decode.stats["pull_bytes"] == 49 * 4 * spec_of(full(1, 1)).page_size_bytes
    decode.assert_wrote_only_its_blocks()


MLA = {"layers": [latent] * 4, "backend": "FLASHMLA"}
SPARSE = {"layers": [latent, indexer, latent, latent], "backend": "FLASHMLA_SPARSE"}
ROCM = {"layers": [halves] * 4, "backend": "ROCM_ATTN", "layout": "LHBNC"}
CPU = {"backend": "CPU_ATTN", "layout": "LBHNC"}
WINDOWS = {"layers": [window, window, full] * 2}
MAMBA = {"layers": [state, state, state, full]}
UNEVEN = {"layers": [full, partial(full, heads=2, head_size=16)], "heads": [4, 2]}  # as Gemma 4
MAPS = {
    "TP and PP": ({"tp": 2, "pp": 3}, {"tp": 4, "pp": 2}),
    "repeated heads at the source": ({"tp": 8}, {"tp": 2}),
    "repeated heads at the target": ({"tp": 2}, {"tp": 8}),
    "block sizes": ({"block": 64}, {"block": 16, "backend": "TRITON_ATTN"}),
    "kernel blocks": ({"block": 32, "kernel_block": 16}, {"block": 64, "kernel_block": 32}),
    "fp8": ({"layers": [fp8] * 2}, {"layers": [fp8] * 2, "tp": 2}),
    "two names of fp8": (
        {"layers": [fp8] * 2, "kv_dtype": "fp8"},
        {"layers": [fp8] * 2, "kv_dtype": "fp8_e4m3"},
    ),
    "a model with a name and without": ({}, {"served": None}),
    "a composite backend": (
        {"backend": "TRITON_FLASH_ATTN", "tp": 2},
        {"backend": "TRITON_FLASHINFER", "tp": 4},
    ),
    "heads that differ by layer": (UNEVEN | {"tp": 4}, UNEVEN),
    "K and V apart": ({"split_kv": True}, {"split_kv": True, "tp": 2, "layout": "LBHNC"}),
    "MLA": (MLA | {"tp": 2}, MLA | {"tp": 4, "pp": 2, "block": 32}),
    "MLA with an indexer on one stage": (SPARSE | {"pp": 2}, SPARSE | {"tp": 2, "pp": 4}),
    "opaque pages": (ROCM | {"tp": 2}, ROCM | {"tp": 2, "pp": 2}),
    "opaque heads": (CPU | {"tp": 4}, CPU | {"tp": 2}),
    "sliding windows": (WINDOWS | {"pp": 3}, WINDOWS | {"tp": 2, "layout": "BLHNC"}),
    "only windows": ({"layers": [window] * 2}, {"layers": [window] * 2}),
    "local chunks": ({"layers": [chunked, full]}, {"layers": [chunked, full], "tp": 2}),
    "Mamba": (MAMBA | {"tp": 2}, MAMBA | {"tp": 2, "pp": 2}),
}


@pytest.mark.parametrize("case", MAPS)
def test_the_decoder_finds_all_that_it_would_have_computed(engine, case):
    assert_hands_over(*(engine(**side) for side in MAPS[case]))


REFUSALS = {
    "ROCM_ATTN LHBNC pages of 2 heads": (ROCM, ROCM | {"tp": 2}),
    "ROCM_ATTN LBHNC pages": (ROCM, ROCM | {"layout": "LBHNC"}),
    "CPU_ATTN vec heads of 32 tokens": (CPU, CPU | {"block": 32}),
    "K 8 V 8": (CPU, {}),
    "windowed in blocks of 32": (WINDOWS, WINDOWS | {"block": 32}),
    "at TP 2": (MAMBA, MAMBA | {"tp": 2}),
    "another model": ({}, {"served": "another model", "weights": ""}),
    "fp8_e5m2": (
        {"layers": [fp8], "kv_dtype": "fp8"},
        {"layers": [fp8], "kv_dtype": "fp8_e5m2"},
    ),
    "apart (split_kv)": ({}, {"split_kv": True}),
    "3 layers": ({}, {"layers": [full] * 3}),
    "dtype differs": ({}, {"layers": [partial(full, dtype=torch.float16)] * 4}),
}


@pytest.mark.parametrize("named", REFUSALS)
def test_what_cannot_be_mapped_is_refused_by_name_and_recomputed(engine, log, named):
    prefill, decode = (engine(**side) for side in REFUSALS[named])
    tokens = new_tokens(50)
    assert decode.decode(tokens, prefill.prefill(tokens)) == 50
    assert "IncompatibleError" in log.text and named in log.text
    assert decode.troubles() == {"failures.pull.IncompatibleError": len(decode.ranks)}
    assert not decode.stats["pull_bytes"]
    prefill.drain()


@pytest.mark.parametrize(
    ("side", "tag"),
    [
        ({}, "K 8 V 8"),
        ({"split_kv": True}, "K 8 V 8"),
        ({"backend": "TRITON_FLASH_ATTN"}, "TRITON_FLASH_ATTN LBNHC pages of 4 heads"),
        ({"layers": [fp8] * 4, "kv_dtype": "fp8_e4m3"}, "K 8 V 8 fp8_e4m3"),
    ],
)
def test_a_key_holds_what_the_first_release_expects_and_its_tickets_are_taken(engine, side, tag):
    prefill, decode, tokens = engine(**side), engine(**side), new_tokens(50)
    params = prefill.prefill(tokens)
    layout = prefill.nodes[0].stat(params["kvlink"]["key"]).layout
    assert layout["tag"] == f"{tag}; 4 layers (9bc583); tiny"
    del params["kvlink"]["origin"]
    assert decode.decode(tokens, params) == 1
    prefill.drain()


@pytest.mark.parametrize(
    ("named", "layer"),
    [
        ("SinkFullAttention", partial(full, policy="SinkFullAttention", params={"sink_len": 16})),
        ("tokens_per_state 4", partial(latent, tokens_per_state=4)),
    ],
)
def test_a_cache_of_unknown_meaning_is_refused_at_start_up(engine, named, layer):
    with pytest.raises(kvlink.IncompatibleError, match=named):
        engine([layer] * 2)


def test_context_parallelism_is_refused_at_start_up(engine):
    made = engine()
    made.config.parallel_config.decode_context_parallel_size = 2
    with pytest.raises(kvlink.IncompatibleError, match="decode_context_parallel_size 2"):
        require_supported(made.config, made.scheduler.kv_cache_config)
