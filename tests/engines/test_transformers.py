import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM

import kvlink
from kvlink.engines.transformers import prefill, pull
from tests.engines.models import HEAD_SIZE, KV_HEADS, LAYERS, VOCABULARY, prompt, republish, tiny
from tests.support.nodes import WAIT_S, keys, until

NEW = 12
KINDS = list(KV_HEADS)


@pytest.fixture
def p(pair):
    return pair.p


@pytest.fixture
def d(pair):
    return pair.d


@pytest.fixture
def alone(fleet):
    node = fleet.node()
    yield node
    assert_freed(node)


def reference(model, ids, **options):
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, max_new_tokens=NEW, **options)


def resume(model, handover, **options):
    return model.generate(**handover.inputs, max_new_tokens=NEW - 1, **options)


def hand_over(p, d, model, ids, **options):
    prefill(p, "request", model, ids, **options)
    return pull(d, p.address, "request", model, ids)


def assert_freed(*nodes):
    until(lambda: not any(node.status()["caches"] for node in nodes), "the caches to go")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_the_decoder_gives_the_logits_of_one_process(p, d, kind, dtype):
    ids, prefiller, decoder = prompt(), tiny(kind).to(dtype), tiny(kind).to(dtype)
    detail = {"return_dict_in_generate": True, "output_logits": True}
    wanted = reference(prefiller, ids, **detail)
    computed = []
    decoder.get_input_embeddings().register_forward_pre_hook(
        lambda _, arguments: computed.extend(arguments[0][0].tolist())
    )

    lease = prefill(p, "request", prefiller, ids)
    handover = pull(d, p.address, "request", decoder, ids)
    assert handover.cache.get_seq_length() == ids.shape[1]
    found = resume(decoder, handover, **detail)

    assert torch.equal(found.sequences, wanted.sequences)
    assert torch.equal(torch.stack(found.logits), torch.stack(wanted.logits[1:]))
    assert computed == wanted.sequences[0, ids.shape[1] : -1].tolist()  # and none of the prompt
    values = LAYERS * 2 * KV_HEADS[kind] * ids.shape[1] * HEAD_SIZE
    assert handover.transfer.nbytes == values * dtype.itemsize
    assert not handover.finished
    assert lease.result(10) == "pulled"
    assert_freed(p, d)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("change", "same"),
    [
        (torch.clone, True),
        (torch.zeros_like, False),
        (lambda kv: kv.flip(0), False),
        (lambda kv: kv.flip(2), False),
        (lambda kv: torch.stack([kv[0], kv[1].roll(1, 2)]), False),
    ],
    ids=["untouched", "zeroed", "K and V swapped", "heads reversed", "V off by one token"],
)
def test_spoiled_kv_changes_the_tokens(p, d, kind, change, same):
    model, ids = tiny(kind), prompt()
    prefill(p, "request", model, ids)
    republish(p, "request", change)
    found = resume(model, pull(d, p.address, "request", model, ids))
    assert torch.equal(found, reference(model, ids)) == same


@pytest.mark.parametrize("tokens", [1, 200])
def test_a_rotary_model_takes_one_token_or_more_than_its_configured_length(p, d, tokens):
    model, ids = tiny("llama"), prompt(tokens)
    assert torch.equal(resume(model, hand_over(p, d, model, ids)), reference(model, ids))


def test_pad_tokens_in_a_prompt_are_tokens(p, d):
    ids = prompt()
    model = tiny("gpt2", pad_token_id=int(ids[0, 3]))
    assert torch.equal(resume(model, hand_over(p, d, model, ids)), reference(model, ids))


@pytest.mark.parametrize("setting", [{"use_cache": False}, {"cache_implementation": "static"}])
def test_the_models_own_cache_settings_give_way(p, d, setting):
    model, ids = tiny("llama"), prompt()
    wanted = reference(model, ids)
    model.generation_config.update(**setting)
    assert torch.equal(resume(model, hand_over(p, d, model, ids)), wanted)


def test_generation_options_choose_the_first_token(p, d):
    model, ids = tiny("llama"), prompt()
    greedy = int(reference(model, ids)[0, ids.shape[1]])
    options = {"suppress_tokens": [greedy], "repetition_penalty": 1.5, "forced_eos_token_id": 7}
    found = resume(model, hand_over(p, d, model, ids, **options), **options)
    assert found[0, ids.shape[1]] != greedy
    assert torch.equal(found, reference(model, ids, **options))


@pytest.mark.parametrize("listed", [False, True])
def test_a_first_token_that_ends_the_sequence_is_finished(p, d, listed):
    model, ids = tiny("gpt2"), prompt()
    first = int(reference(model, ids)[0, ids.shape[1]])
    model.generation_config.eos_token_id = [first ^ 1, first] if listed else first
    handover = hand_over(p, d, model, ids)
    assert handover.finished
    assert torch.equal(handover.inputs["input_ids"], reference(model, ids))


def test_a_handover_owns_its_tensors(p, d, monkeypatch):
    model, ids = tiny("llama"), prompt()
    caches, allocate = [], type(d).allocate

    def remember(*args, **kwargs):
        caches.append(list((cache := allocate(*args, **kwargs)).tensors))
        return cache

    monkeypatch.setattr(type(d), "allocate", remember)
    handover = hand_over(p, d, model, ids)
    for tensor in (tensor for cache in caches for tensor in cache):
        tensor.zero_()
    assert torch.equal(resume(model, handover), reference(model, ids))


@pytest.mark.parametrize(
    "other",
    [
        lambda: (tiny("llama"), prompt(seed=1)),
        lambda: (tiny("llama"), prompt()[:, :-1]),
        lambda: (tiny("llama", seed=1), prompt()),
        lambda: (tiny("llama").to(torch.bfloat16), prompt()),
        lambda: (tiny("gpt2"), prompt()),
    ],
    ids=["prompt", "length", "weights", "dtype", "architecture"],
)
def test_the_kv_of_something_else_is_refused_and_stays(p, d, other):
    model, ids = tiny("llama"), prompt()
    prefill(p, "request", model, ids)
    with pytest.raises(kvlink.IncompatibleError, match=r"holds the KV of 'llama in torch\.float32"):
        pull(d, p.address, "request", *other())
    found = resume(model, pull(d, p.address, "request", model, ids))
    assert torch.equal(found, reference(model, ids))
    assert_freed(p, d)


def test_a_key_is_pulled_once(p, d):
    model, ids = tiny("gpt2"), prompt()
    lease = prefill(p, "request", model, ids)
    pull(d, p.address, "request", model, ids)
    lease.result(10)
    with pytest.raises(kvlink.NotFoundError, match="request"):
        pull(d, p.address, "request", model, ids)


def before_layer(model, layer, action):
    model.model.layers[layer].register_forward_pre_hook(lambda *_: action() and None)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def test_a_waiting_decoder_has_each_layer_before_the_next_is_computed(p, d, pool, monkeypatch):
    model, decoder, ids = tiny("llama"), tiny("llama"), prompt()
    wanted, transfers, start = reference(model, ids), [], type(d).pull

    def remember(*args, **kwargs):
        transfers.append(start(*args, **kwargs))
        return transfers[-1]

    def has_landed(layer):
        until(lambda: transfers)[0].layer(layer).result(WAIT_S)
        assert not transfers[0].layer(layer + 1).done()
        landed.append(layer)

    landed = []
    monkeypatch.setattr(type(d), "pull", remember)
    for layer in range(1, LAYERS):
        before_layer(model, layer, lambda layer=layer: has_landed(layer - 1))
    pulling = pool.submit(pull, d, p.address, "request", decoder, ids, wait=True)
    lease = prefill(p, "request", model, ids)
    assert torch.equal(resume(decoder, pulling.result(WAIT_S)), wanted)
    assert landed == list(range(LAYERS - 1))
    assert lease.result(WAIT_S) == "pulled"
    assert_freed(p, d)


@pytest.mark.parametrize("where", ["a layer", "the head"])
def test_a_failed_forward_pass_releases_the_key_and_its_decoder(p, d, pool, where):
    model, decoder, ids = tiny("llama"), tiny("llama"), prompt()

    def fail(*_):
        until(lambda: any(cache["holds"] for cache in d.status()["caches"]), "the pull to begin")
        raise ZeroDivisionError

    (model.lm_head if where == "the head" else model.model.layers[1]).register_forward_hook(fail)
    pulling = pool.submit(pull, d, p.address, "request", decoder, ids, wait=True, timeout_s=200)
    with pytest.raises(ZeroDivisionError):
        prefill(p, "request", model, ids, ttl_s=200)
    assert keys(p) == []
    with pytest.raises(kvlink.NotFoundError, match="request"):
        pulling.result(WAIT_S)
    assert_freed(p, d)


def test_only_a_pull_that_was_asked_to_wait_waits_for_a_key(alone):
    model, ids = tiny("gpt2"), prompt()
    with pytest.raises(kvlink.NotFoundError, match="no key 'request'"):
        pull(alone, alone.address, "request", model, ids, timeout_s=1000)
    with pytest.raises(kvlink.DeadlineError, match=r"within 0\.3 s|did not end within"):
        pull(alone, alone.address, "request", model, ids, timeout_s=0.3, wait=True)


def test_a_key_that_expires_during_the_forward_pass_is_there_after_it(alone):
    model, decoder, ids = tiny("llama"), tiny("llama"), prompt()
    before_layer(model, 1, lambda: until(lambda: not keys(alone)))
    lease = prefill(alone, "request", model, ids, ttl_s=1.5)
    handover = pull(alone, alone.address, "request", decoder, ids)
    assert torch.equal(resume(decoder, handover), reference(decoder, ids))
    assert lease.result(WAIT_S) == "pulled"


def test_a_key_that_is_released_during_the_forward_pass_stays_released(alone):
    model = tiny("llama")
    before_layer(model, 1, lambda: alone.release("request").result(WAIT_S))
    assert prefill(alone, "request", model, prompt()).result(WAIT_S) == "released"
    assert keys(alone) == []


def test_a_prefill_under_a_live_key_leaves_that_key_alone(alone):
    model, ids = tiny("llama"), prompt()
    prefill(alone, "request", model, ids)
    with pytest.raises(kvlink.InvalidRequestError, match="already live"):
        prefill(alone, "request", model, prompt(seed=1))
    handover = pull(alone, alone.address, "request", model, ids)
    assert torch.equal(resume(model, handover), reference(model, ids))


def test_a_prompt_may_be_computed_in_chunks(alone):
    model, ids = tiny("llama"), prompt()
    handover = hand_over(alone, alone, model, ids, prefill_chunk_size=8)
    assert torch.equal(resume(model, handover), reference(model, ids))


def test_a_decoder_may_have_fewer_layers_than_the_encoder_it_came_with(alone):
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 96}
    model, ids = tiny("bart", forced_eos_token_id=None, **sizes), prompt()
    assert torch.equal(resume(model, hand_over(alone, alone, model, ids)), reference(model, ids))


def test_memory_goes_when_nobody_pulls(p):
    model, ids = tiny("gpt2"), prompt()
    expiring = prefill(p, "expiring", model, ids, ttl_s=0.05)
    released = prefill(p, "released", model, ids)
    p.release("released")
    assert (expiring.result(10), released.result(10)) == ("expired", "released")
    assert_freed(p)


def test_memory_goes_when_the_key_is_refused(p):
    with pytest.raises(kvlink.InvalidRequestError, match="key is empty"):
        prefill(p, "", tiny("gpt2"), prompt())
    assert_freed(p)


def test_memory_goes_when_the_key_ends_just_before_the_pull(p, d, monkeypatch):
    model, ids = tiny("gpt2"), prompt()
    prefill(p, "request", model, ids)
    stat = type(d).stat

    def stat_then_release(*args, **kwargs):
        info = stat(*args, **kwargs)
        p.release("request").result(10)
        return info

    monkeypatch.setattr(type(d), "stat", stat_then_release)
    with pytest.raises(kvlink.NotFoundError):
        pull(d, p.address, "request", model, ids)
    assert_freed(p, d)


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([[1, 2]], "must be a tensor, not list"),
        (torch.tensor([1, 2]), "[1, tokens], not [2]"),
        (torch.tensor([[1], [2]]), "a key of its own"),
        (torch.tensor([[]]), "empty"),
        (torch.tensor([[1.0]]), "not torch.float32"),
        (torch.tensor([[-1]]), "token -1 is outside"),
        (torch.tensor([[VOCABULARY]]), f"token {VOCABULARY} is outside"),
        (prompt(129), "129 tokens, but the model takes 128"),
    ],
)
def test_a_bad_prompt_is_refused_on_both_sides(alone, ids, cause):
    model = tiny("gpt2")
    with pytest.raises(kvlink.InvalidRequestError, match=re.escape(cause)):
        prefill(alone, "request", model, ids)
    with pytest.raises(kvlink.InvalidRequestError, match=re.escape(cause)):
        pull(alone, alone.address, "request", model, ids)


def t5():
    sizes = {"vocab_size": VOCABULARY, "d_model": 16, "d_ff": 16, "num_layers": 1}
    return AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("t5", **sizes))


def latent_attention():
    sizes = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16, "kv_lora_rank": 32}
    dense = {"first_k_dense_replace": LAYERS, "intermediate_size": 96, "num_key_value_heads": 4}
    return tiny("deepseek_v3", q_lora_rank=16, **sizes, **dense)


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (t5, {}, "T5ForConditionalGeneration: it is an encoder-decoder"),
        (lambda: tiny("mamba"), {}, "cannot hand over the KV of MambaForCausalLM"),
        (lambda: tiny("lfm2", num_key_value_heads=2, full_attn_idxs=[1]), {}, "Lfm2ForCausalLM"),
        (lambda: tiny("rwkv"), {}, "cannot hand over the KV of RwkvForCausalLM"),
        (lambda: tiny("openai-gpt"), {}, "OpenAIGPTLMHeadModel: it takes no KV cache"),
        (latent_attention, {}, "keys and values are not all alike"),
        (lambda: AutoModel.from_config(tiny("gpt2").config), {}, "GPT2Model: it cannot generate"),
        (lambda: tiny("gpt2").to("meta"), {}, "split or offloaded (meta)"),
        (lambda: tiny("gpt2"), {"num_beams": 2}, "num_beams"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(alone, make, options, cause):
    with pytest.raises(kvlink.InvalidRequestError, match=re.escape(cause)):
        prefill(alone, "request", make(), prompt(), **options)
