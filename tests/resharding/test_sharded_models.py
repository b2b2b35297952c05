"""examples/sharded: ranks on torch.distributed must give the tokens of one process."""

import functools
import subprocess
import sys

import pytest
import torch

from examples.sharded import router, weights
from examples.sharded.engine import Engine, Pages
from examples.sharded.weights import Parallel
from tests.engines import models
from tests.support.nodes import ROOT

LAYERS, NEW = 5, 8  # five layers make uneven stages
PROMPT = models.prompt(37)[0].tolist()
KINDS = ("gpt2", "llama")
PAIRS = [
    ("tp2", "tp2"),
    ("pp2", "pp2"),
    ("tp2pp2", "tp2pp2"),
    ("pp2", "tp2"),
    ("tp2", "pp2"),
    ("tp2pp2", "pp2"),
    ("tp2pp2", "tp2"),
    ("tp2", "tp2pp2"),
    ("tp2", "pp4"),
    ("tp1", "tp4"),
    ("tp2", "tp1"),
    ("tp4", "tp1"),
]
QUICK = [
    ("gpt2", "pp2", "tp2", "pull"),
    ("llama", "tp2pp2", "pp2", "push"),
    ("llama", "tp1", "tp4", "pull"),
]
CASES = [(kind, *pair, verb) for kind in KINDS for pair in PAIRS for verb in ("pull", "push")]


@functools.cache
def one_process(kind):
    """A model's weights, and the tokens that transformers generates with them."""
    model = models.tiny(kind, num_hidden_layers=LAYERS)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start as zeros, which would hide one added twice
            torch.nn.init.normal_(parameter, std=0.2)
    tokens = model.generate(torch.tensor([PROMPT]), max_new_tokens=NEW, do_sample=False)
    return weights.read(model), tokens[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize(
    ("kind", "prefill", "decode", "verb"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.full) for case in CASES],
)
def test_sharded_ranks_give_the_tokens_of_one_process(kind, prefill, decode, verb):
    whole, tokens = one_process(kind)
    p, d = Parallel.parse(prefill), Parallel.parse(decode)
    senders, receivers = router.generate(whole, PROMPT, NEW, p, d, push=verb == "push")

    assert [report.tokens for report in receivers] == [tokens] * (d.tp * d.pp)
    a_layer = 2 * len(PROMPT) * max(1, models.KV_HEADS[kind] // d.tp) * models.HEAD_SIZE * 4
    assert [r.nbytes for r in receivers] == [a_layer * len(r.shard.layer_ids) for r in receivers]
    if verb == "pull":
        assert [report.lease for report in senders] == ["pulled"] * (p.tp * p.pp)
    else:
        assert sum(report.nbytes for report in senders) == a_layer * LAYERS * d.tp


@pytest.mark.parametrize("kind", KINDS)
def test_the_tokens_change_if_any_layer_has_its_heads_crossed(kind):
    whole, tokens = one_process(kind)

    def generate(crossed):
        pages = Pages(whole, "kv block token head dim", 8, len(PROMPT) + NEW)
        engine = Engine(whole, pages)
        new = [engine.step(0, PROMPT)]
        for layer in crossed:
            pages.tensors[layer].copy_(pages.tensors[layer].flip(3))
        while len(new) < NEW:
            new.append(engine.step(len(PROMPT) + len(new) - 1, new[-1:]))
        return new

    assert generate([]) == tokens
    for layer in range(LAYERS):
        assert generate([layer]) != tokens, layer


def test_a_rank_has_only_its_own_heads_and_layers():
    whole, _ = one_process("llama")
    parts = whole.split(Parallel(4, 2))
    assert [part.shard.layer_ids for part in parts] == [(0, 1)] * 4 + [(2, 3, 4)] * 4
    for part, head in zip(parts, [0, 0, 1, 1] * 2, strict=True):
        for layer, layer_id in zip(part.layers, part.shard.layer_ids, strict=True):
            assert len(layer.query.weight) == models.HEAD_SIZE
            assert torch.equal(layer.key.weight, whole.layers[layer_id].key.weight.chunk(2)[head])


@pytest.mark.parametrize(
    ("text", "cause"),
    [("tp3", "4 attention heads"), ("pp6", "5 layers"), ("tp0", "such as"), ("", "such as")],
)
def test_a_parallelism_that_does_not_fit_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        one_process("gpt2")[0].split(Parallel.parse(text))


@pytest.mark.full
def test_the_command_runs_a_pretrained_model_from_three_ranks_to_four():
    command = [sys.executable, "-m", "examples.sharded", "--prefill", "tp3", "--decode", "tp4"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("lease pulled") == 3
    assert "The tokens equal those of one process." in done.stdout
