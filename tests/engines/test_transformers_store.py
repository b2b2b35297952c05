import pytest
import torch

from kvlink.engines.transformers import load, save
from tests.engines.models import KV_HEADS, prompt, tiny
from tests.support.nodes import WAIT_S

STORE = {"store_bytes": "4MiB", "store_chunk_tokens": 4}
TURN = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}


def turn(node, store, model, ids, **how):
    """What it generated, and how many of the prompt's tokens it computed."""
    computed = []
    hook = model.get_input_embeddings().register_forward_pre_hook(
        lambda _, arguments: computed.append(arguments[0].numel())
    )
    with hook:
        inputs = load(node, store.address, model, ids, timeout_s=WAIT_S, **how)
        return model.generate(**inputs, **TURN), computed[0], inputs


def remember(node, store, model, ids):
    output, _, inputs = turn(node, store, model, ids)
    cache = inputs.get("cache", inputs.get("past_key_values"))
    save(node, store.address, model, output.sequences, cache).result(WAIT_S)
    return torch.cat([output.sequences, ids[:, :3]], dim=1)


@pytest.mark.parametrize("kind", KV_HEADS)
def test_a_second_turn_elsewhere_computes_only_its_tail_and_gives_the_same_logits(fleet, kind):
    store, model = fleet.node(**STORE), tiny(kind)
    second = remember(fleet.node(), store, tiny(kind), prompt())
    found, computed, _ = turn(fleet.node(), store, model, second)
    wanted = model.generate(second, attention_mask=torch.ones_like(second), **TURN)
    assert computed == 4 + second.shape[1] % 4
    assert torch.equal(found.sequences, wanted.sequences)
    torch.testing.assert_close(torch.stack(found.logits), torch.stack(wanted.logits))


def test_other_weights_another_salt_and_a_dead_store_are_misses(fleet):
    node, store, model = fleet.node(), fleet.node(**STORE), tiny(next(iter(KV_HEADS)))
    second = remember(node, store, model, prompt())
    assert turn(node, store, model, second)[1] < 8
    assert turn(node, store, model, second, salt="other")[1] == second.shape[1]
    layer = model.get_input_embeddings()
    layer.active_adapters, layer.disable_adapters = ["a"], False  # as PEFT's layers have
    assert turn(node, store, model, second)[1] == second.shape[1]
    del layer.disable_adapters
    with torch.no_grad():
        next(model.parameters()).add_(1)
    assert turn(node, store, model, second)[1] == second.shape[1]
    store.close()
    assert turn(node, store, model, second)[1] == second.shape[1]
