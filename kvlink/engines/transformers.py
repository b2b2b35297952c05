"""Hands a prompt from one Hugging Face transformers model to its copy in another process.

    prefill(node, "request-1", model, input_ids)                   # on the prefill side

    handover = pull(node, address, "request-1", model, input_ids)  # on the decode side
    model.generate(**handover.inputs, max_new_tokens=19)

The prompt's whole KV moves, with the first new token, so the decoder never computes the prompt.
"""

import hashlib
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvlink import Client, Handle, IncompatibleError, InvalidRequestError, Link, TransferResult

__all__ = ["Handover", "prefill", "pull"]

_AXES = "kv batch head token dim"
_SAMPLED = 16  # values of each parameter that go into the tag

# transformers renamed this argument within version 5, and warns about the old name.
_CACHE_ARGUMENT = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Handover:
    """A request that is ready to decode. Its tensors are the caller's own."""

    inputs: dict[str, Any]  # for `generate`: the prompt plus the first new token, a mask, the cache
    cache: DynamicCache  # the prompt's KV
    finished: bool  # the first new token ends the sequence: there is nothing to generate
    transfer: TransferResult


def prefill(
    node: Client,
    key: str,
    model: PreTrainedModel,
    input_ids: torch.Tensor,
    *,
    ttl_s: float = 30,
    **options: Any,
) -> Handle[str]:
    """Compute a prompt of shape [1, tokens], publish it under `key`, and return the lease.

    `model.generate` chooses the first new token, and is given `options`. The memory goes when the
    key is pulled, released or expired.
    """
    _check_model(model)
    _check_prompt(model, input_ids)
    # Without a config every layer keeps all its tokens, sliding-window layers too.
    computed = DynamicCache()
    one_step = {
        "max_new_tokens": 1,
        "forced_eos_token_id": None,  # this token is the first, not the last
        "return_dict_in_generate": False,
    }
    inputs = _generate_inputs(input_ids.to(model.device), computed)
    sequences = model.generate(**(options | one_step | inputs))  # type: ignore[operator]
    layers = _computed_layers(model, computed, input_ids.shape[1])
    like = layers[0][0]
    tag = _tag(model, input_ids)
    cache = node.allocate(len(layers), (2, *like.shape), like.dtype, axes=_AXES, tag=tag)
    try:
        for tensor, (keys, values) in zip(cache.tensors, layers, strict=True):
            tensor[0].copy_(keys)
            tensor[1].copy_(values)
        first_token = int(sequences[0, -1]).to_bytes(8, "little")
        return node.publish(key, cache.batch(0), ttl_s=ttl_s, meta=first_token)
    finally:
        cache.free()  # the key holds it for as long as it lives


def pull(
    node: Client,
    peer: Link | str,
    key: str,
    model: PreTrainedModel,
    input_ids: torch.Tensor,
    *,
    timeout_s: float = 30,
) -> Handover:
    """Take what `prefill` published at `peer` under `key`, which consumes the key.

    A key that holds another prompt, or another model's KV, is refused and stays published.
    """
    _check_model(model)
    _check_prompt(model, input_ids)
    tag = _tag(model, input_ids)
    layout = node.stat(key, peer, timeout_s=timeout_s).layout
    if layout["tag"] != tag:
        raise IncompatibleError(
            f"key {key!r} holds the KV of {layout['tag']!r:.200}, but this side needs {tag!r}"
        )
    dtype = getattr(torch, layout["dtype"])  # under autocast it is not the model's
    cache = node.allocate(len(layout["layers"]), layout["shape"], dtype, axes=_AXES, tag=tag)
    try:
        transfer = node.pull(peer, key, cache.batch(0), timeout_s=timeout_s).result()
        pulled = DynamicCache(config=model.config)
        for layer, tensor in enumerate(cache.tensors):
            pulled.update(tensor[0].to(model.device), tensor[1].to(model.device), layer)  # copies
    finally:
        cache.free()
    first_token = int.from_bytes(transfer.meta, "little")
    sequence = torch.cat([input_ids, input_ids.new_tensor([[first_token]])], dim=1)
    ends = model.generation_config.eos_token_id
    return Handover(
        inputs=_generate_inputs(sequence.to(model.device), pulled),
        cache=pulled,
        finished=first_token in (ends if isinstance(ends, list | tuple) else [ends]),
        transfer=transfer,
    )


def _generate_inputs(input_ids: torch.Tensor, cache: DynamicCache) -> dict[str, Any]:
    return {
        "input_ids": input_ids,
        "attention_mask": torch.ones_like(input_ids),  # or pad tokens would count as padding
        _CACHE_ARGUMENT: cache,
        # Whatever the model's config says. With use_cache off, the prompt would be cached twice.
        "use_cache": True,
        "cache_implementation": None,
    }


def _tag(model: PreTrainedModel, input_ids: torch.Tensor) -> str:
    """What the KV depends on. A model's name would miss a weight update, and vary with its path."""
    weights = (parameter.detach().flatten() for parameter in model.parameters())
    sample = torch.cat([flat[:: len(flat) // _SAMPLED + 1].float() for flat in weights])
    return (
        f"{model.config.model_type} in {model.dtype}, weights {_digest(sample)}, "
        f"prompt {_digest(input_ids.long())} of {input_ids.shape[1]} tokens"
    )


def _digest(tensor: torch.Tensor) -> str:
    return hashlib.blake2b(tensor.cpu().numpy().tobytes(), digest_size=16).hexdigest()


def _cannot_carry(model: PreTrainedModel, why: str) -> InvalidRequestError:
    return InvalidRequestError(f"cannot hand over the KV of {type(model).__name__}: {why}")


def _check_model(model: PreTrainedModel) -> None:
    if not isinstance(model, GenerationMixin):
        raise _cannot_carry(model, "it cannot generate; load it with AutoModelForCausalLM")
    if model.config.is_encoder_decoder:
        raise _cannot_carry(model, "it is an encoder-decoder model")
    if getattr(model, "_is_stateful", False):  # later versions show this in the cache's layers
        raise _cannot_carry(model, "it keeps a recurrent state")
    if not model._supports_default_dynamic_cache():  # type: ignore[misc]
        raise _cannot_carry(model, "it has a cache class of its own")
    if not {"cache", "past_key_values"} & inspect.signature(type(model).forward).parameters.keys():
        raise _cannot_carry(model, "it takes no KV cache")
    for index, layer in enumerate(DynamicCache(config=model.config).layers):
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise _cannot_carry(model, f"its layer {index} is cached as {type(layer).__name__}")
    devices = sorted({str(parameter.device) for parameter in model.parameters()})
    if len(devices) > 1 or "meta" in devices:
        raise _cannot_carry(model, f"its weights are split or offloaded ({', '.join(devices)})")


def _check_prompt(model: PreTrainedModel, input_ids: object) -> None:
    if not isinstance(input_ids, torch.Tensor):
        raise InvalidRequestError(f"input_ids must be a tensor, not {type(input_ids).__name__}")
    if input_ids.ndim != 2 or len(input_ids) != 1:
        raise InvalidRequestError(
            f"input_ids must have the shape [1, tokens], not {list(input_ids.shape)}: "
            "give each prompt of a batch a key of its own"
        )
    tokens = input_ids.shape[1]
    if not tokens:
        raise InvalidRequestError("the prompt is empty")
    if input_ids.dtype not in (torch.int32, torch.int64):
        raise InvalidRequestError(f"input_ids must hold token ids, not {input_ids.dtype}")
    config = model.config.get_text_config(decoder=True)
    for token in (int(input_ids.min()), int(input_ids.max())):
        if not 0 <= token < config.vocab_size:
            raise InvalidRequestError(
                f"token {token} is outside the model's vocabulary of {config.vocab_size}"
            )
    # Rotary positions go on past the configured length; a table of learned ones does not.
    limit = getattr(config, "max_position_embeddings", tokens)
    if tokens > limit and not getattr(config, "rope_parameters", None):
        raise InvalidRequestError(f"the prompt has {tokens} tokens, but the model takes {limit}")


def _computed_layers(
    model: PreTrainedModel, cache: Any, tokens: int
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each layer's keys and values, all [1, heads, tokens, dim] and alike."""
    layers = [(layer.keys, layer.values) for layer in cache.layers]
    if not layers or any(keys is None for keys, _ in layers):
        raise _cannot_carry(model, "it leaves layers of the cache empty")
    forms = {(tuple(tensor.shape), tensor.dtype) for pair in layers for tensor in pair}
    if len(forms) > 1:
        found = " and ".join(sorted(f"{list(shape)} {dtype}" for shape, dtype in forms))
        raise _cannot_carry(model, f"its keys and values are not all alike ({found})")
    sequences, _, held, _ = layers[0][0].shape
    if sequences != 1:
        why = f"num_beams or num_return_sequences makes {sequences} sequences, and a key holds one"
        raise _cannot_carry(model, why)
    if held != tokens:
        raise _cannot_carry(model, f"it caches {held} tokens for a prompt of {tokens}")
    return layers
