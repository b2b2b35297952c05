"""Turns of a conversation in a store, so that the next one computes only what is new."""

import hashlib
import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from kvlink import Client, InvalidRequestError, KVLinkError, Link, Match, Prefix, Transfer
from kvlink.engines.transformers.model import (
    AXES,
    check_model,
    check_prompt,
    check_reusable,
    generate_inputs,
    layers_of_turn,
    model_tag,
)

log = logging.getLogger("kvlink")


def save(
    node: Client,
    store: Link | str,
    model: PreTrainedModel,
    sequence: torch.Tensor,
    cache: DynamicCache,
    *,
    salt: str = "",
) -> Transfer:
    """Start to save a finished turn. `generate` gave `sequence`, and left its KV in `cache`."""
    check_model(model)
    check_reusable(model)
    layers, tokens, tag = layers_of_turn(sequence, cache), cache.get_seq_length(), _tag(model)
    if not tokens or any(layer.keys.shape[2] < tokens for layer in layers):
        raise InvalidRequestError("the cache is empty, or a sliding window has dropped its start")
    keys = layers[0].keys
    kv = node.allocate(len(layers), (2, *keys.shape), keys.dtype, axes=AXES, tag=tag)
    try:
        for tensor, layer in zip(kv.tensors, layers, strict=True):
            tensor[0].copy_(layer.keys.detach())
            tensor[1].copy_(layer.values.detach())
        return node.save(store, Prefix(sequence[0, :tokens], tag=tag, salt=salt), kv.batch(0))
    finally:
        kv.free()


def load(
    node: Client,
    stores: Link | str | Sequence[Link | str],
    model: PreTrainedModel,
    input_ids: torch.Tensor,
    *,
    salt: str = "",
    timeout_s: float = 5,
) -> dict[str, Any]:
    """The inputs for `generate`, with whatever start of the prompt a store has in their cache."""
    check_model(model)
    check_reusable(model)
    check_prompt(model, input_ids)
    prefix = Prefix(input_ids[0, :-1], tag=_tag(model), salt=salt)  # the last gives the logits
    deadline, cache = time.monotonic() + timeout_s, DynamicCache()
    match = node.match(stores, prefix, timeout_s=timeout_s / 5).result()
    try:
        for layer, kv in enumerate(_pulled(node, match, prefix.tag, deadline)):
            cache.update(kv[0].to(model.device), kv[1].to(model.device), layer)
    except KVLinkError as error:
        log.warning("computing %d tokens that a store could not give: %s", match.tokens, error)
    return generate_inputs(input_ids.to(model.device), cache)


def _pulled(node: Client, match: Match, tag: str, deadline: float) -> list[torch.Tensor]:
    def left_s() -> float:
        return max(1e-3, deadline - time.monotonic())

    if match.key is None or match.peer is None:
        return []
    with ExitStack() as stack:
        stack.callback(node.release, match.key, match.peer)
        stored = node.stat(match.key, match.peer, timeout_s=left_s()).layout
        (planes, _, heads, _, dim), dtype = stored["shape"], getattr(torch, stored["dtype"])
        shape = planes, 1, heads, match.tokens, dim
        kv = node.allocate(len(stored["layers"]), shape, dtype, axes=AXES, tag=tag)
        stack.callback(kv.free)
        node.pull(match.peer, match.key, kv.batch(0), timeout_s=left_s()).result()
        return kv.tensors


def _tag(model: PreTrainedModel) -> str:
    """A store outlives a process, so its tag covers the settings that change the KV too."""
    if model.config.get_text_config(decoder=True) is not model.config:
        raise InvalidRequestError("a store takes only text models: tokens do not name an image")
    names = "rope_parameters", "sliding_window", "layer_types"
    settings = [getattr(model.config, name, None) for name in names]
    adapters = [  # the layers of PEFT
        (each.active_adapters, each.disable_adapters, getattr(each, "scaling", None))
        for each in model.modules()
        if isinstance(getattr(each, "disable_adapters", None), bool)
    ]
    digest = hashlib.sha256(repr((settings, adapters)).encode()).hexdigest()[:32]
    return f"{model_tag(model)}, settings {digest}"
