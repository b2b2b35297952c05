"""KV is taken from equal weights wherever they lie, and from no others."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from vllm.config import LoadConfig, ModelConfig
from vllm.lora.request import LoRARequest

from kvlink.engines import weights
from kvlink.engines.vllm import identity
from tests.vllm.engines import fp8, new_tokens
from tests.vllm.servers import save_model


def recomputes(prefill, decode, there=(), here=()):
    """Why the decoder computed a prompt, if it did. Prefill is released either way."""
    tokens = new_tokens(40)
    decode.stats.clear()
    computed = decode.decode(tokens, prefill.prefill(tokens, **dict(there)), **dict(here))
    prefill.drain()
    assert computed == (40 if decode.troubles() else 1)
    return [name.removeprefix("recomputes.") for name in decode.troubles()]


def test_weights_match_at_another_path_and_in_other_shards(engine, tmp_path):
    copy = str(save_model(tmp_path, max_shard_size="1MB"))
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert recomputes(engine(), engine(model=copy, served=copy)) == []


def test_other_weights_under_the_same_name_do_not(engine, tmp_path):
    other = str(save_model(tmp_path, seed=1))
    assert recomputes(engine(), engine(model=other)) == ["other_weights"]
    assert recomputes(engine(weights="v2"), engine(model=other, weights="v2")) == []


def test_equal_weights_under_two_chosen_names_do_not(engine):
    prefill, decode, tokens = engine(served="base"), engine(served="edited"), new_tokens(40)
    assert decode.decode(tokens, prefill.prefill(tokens)) == 40
    assert decode.troubles() == {"failures.pull.IncompatibleError": 1}


@pytest.mark.parametrize(
    "flag",
    [
        {"quantization": "fp8"},
        {"hf_overrides": {"rms_norm_eps": 0.5}},
        {"hf_overrides": lambda config: config},
        {"disable_sliding_window": True},
    ],
    ids=lambda flag: next(iter(flag)),
)
def test_a_flag_that_changes_the_kv_changes_the_fingerprint(model, flag):
    config, load = ModelConfig(model), LoadConfig()
    plain = identity.fingerprint(config, load)
    vars(config).update(flag)
    assert identity.fingerprint(config, load) not in (plain, "")


def test_the_length_counts_only_where_rope_depends_on_it(model):
    def at(length, rope):
        config = ModelConfig(model, max_model_len=length)
        config.hf_text_config.rope_parameters["rope_type"] = rope
        return identity.fingerprint(config, LoadConfig())

    assert at(256, "default") == at(512, "default")
    assert at(256, "longrope") != at(512, "longrope")


def fingerprint(model, **settings):
    return weights.of_model(str(model), settings)


def test_a_fingerprint_follows_the_hub_cache_and_the_config(model, tmp_path, monkeypatch):
    repo = tmp_path / "models--org--tiny"
    snapshot = shutil.copytree(model, repo / "snapshots" / ("a" * 40))
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert fingerprint("org/tiny") == fingerprint(model) != ""
    assert fingerprint(model, rope_parameters={"rope_theta": 5}) != fingerprint(model)
    config = json.loads((snapshot / "config.json").read_text())
    (snapshot / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 1}))
    assert fingerprint("org/tiny") not in (fingerprint(model), "")
    (snapshot / "model.safetensors").write_bytes(b"damaged")
    assert fingerprint("org/tiny") == fingerprint("org/absent") == ""


def test_a_lora_is_known_by_its_weights(engine, tmp_path):
    def lora(id, value):
        (tmp_path / str(id)).mkdir()
        save_file({"a": torch.full((4,), value)}, tmp_path / f"{id}/adapter_model.safetensors")
        return {"lora_request": LoRARequest("one name", id, str(tmp_path / str(id)))}

    prefill, decode, first = engine(), engine(), lora(1, 1.0)
    assert recomputes(prefill, decode, first, lora(2, 1.0)) == []
    assert recomputes(prefill, decode, first, lora(3, 2.0)) == ["other_lora"]


def test_a_lora_whose_files_change_matches_nothing_until_the_cache_is_cleared(engine, tmp_path):
    prefill, decode = engine(), engine()
    lora = {"lora_request": LoRARequest("one name", 1, str(tmp_path))}
    for value, reasons in ((1.0, []), (2.0, ["other_lora"])):
        save_file({"a": torch.full((4,), value)}, tmp_path / "adapter_model.safetensors")
        assert recomputes(prefill, decode, lora, lora) == reasons
    for side in (prefill, decode):
        assert side.scheduler.reset_prefix_cache(reset_connector=True)
    assert recomputes(prefill, decode, lora, lora) == []


def test_fp8_scales_are_compared(engine):
    assert recomputes(engine([fp8]), engine([fp8], scale=0.5)) == ["other_scales"]


@pytest.mark.parametrize(
    ("identifier", "reason"),
    [("renderer0-mm-7-image-0", "not_transferable"), ("b", "other_prompt")],
)
def test_a_ticket_for_media_that_cannot_be_matched_is_released(engine, identifier, reason):
    prefill, decode, tokens = engine(), engine(), new_tokens(40)
    params = prefill.prefill(tokens)
    request = decode.scheduler.requests[decode.add(tokens, None)]
    request.kv_transfer_params = params
    request.mm_features = [SimpleNamespace(identifier=identifier)]
    decode.scheduler.connector.on_new_request(request)
    request.mm_features = []  # this model could not compute them
    decode.drain()
    prefill.drain()
    assert decode.troubles() == {f"recomputes.{reason}": 1}


@pytest.mark.parametrize("header", ["", "00-xyz", f"00-{'0' * 32}-{'1' * 16}-01"])
def test_a_malformed_traceparent_is_left_out(header):
    assert identity.traceparent(SimpleNamespace(trace_headers={"traceparent": header})) is None
