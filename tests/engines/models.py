"""Tiny models with random weights, and a way to spoil what they publish."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 256
LAYERS, HEAD_SIZE = 3, 16
KV_HEADS = {"gpt2": 4, "llama": 2, "mistral": 2}

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 4 * HEAD_SIZE,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.3,  # large, so that every token depends on its context
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 96}
_OWN = {"llama": _GROUPED, "mistral": _GROUPED | {"sliding_window": 8}}


def tiny(kind, seed=0, **changes):
    """The same arguments give the same weights."""
    config = AutoConfig.for_model(kind, **_COMMON | _OWN.get(kind, {}) | changes)
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config).eval()


def prompt(tokens=21, seed=0):
    return torch.randint(VOCABULARY, (1, tokens), generator=torch.Generator().manual_seed(seed))


def republish(node, key, change):
    """Replace the KV of `key`, at `node`, with what `change` makes of each layer's tensor."""
    layout, of_token = node.stat(key, node.address).layouts
    layers, tag = len(layout["layers"]), layout["tag"]
    dtype, axes = getattr(torch, layout["dtype"]), "kv batch head token dim"
    cache = node.allocate(layers, layout["shape"], dtype, axes=axes, tag=tag)
    token = node.allocate(layers + 1, (1, 1), torch.int64, tag=of_token["tag"])
    regions = [cache.batch(0), token.batch(0, layers=[layers])]
    node.pull(node.address, key, regions, consume=False).result()
    node.release(key).result()
    for tensor in cache.tensors:
        tensor.copy_(change(tensor))
    node.publish(key, regions, ttl_s=300)
    cache.free()
    token.free()
