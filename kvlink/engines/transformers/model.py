"""What the adapter asks of a model: whether its KV can move, what names it, and how it is fed."""

import hashlib
import inspect
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvlink import BlockPool, IncompatibleError, InvalidRequestError

AXES = "kv batch head token dim"
_SAMPLED = 16  # values of each parameter that go into the tag

# transformers renamed this argument within version 5, and warns about the old name.
_CACHE_ARGUMENT = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


def cannot_carry(model: PreTrainedModel, why: str) -> InvalidRequestError:
    return InvalidRequestError(f"cannot hand over the KV of {type(model).__name__}: {why}")


def check_pool(pool: BlockPool, tag: str) -> None:
    if not isinstance(pool, BlockPool):
        raise InvalidRequestError(f"pool must come from make_pool, not be {pool!r:.80}")
    if pool.cache.tag != tag:
        raise IncompatibleError(
            f"the pool holds the KV of {pool.cache.tag!r:.200}, not of {tag!r}: make a new one"
        )


def check_model(model: PreTrainedModel) -> None:
    if not isinstance(model, GenerationMixin):
        raise cannot_carry(model, "it cannot generate; load it with AutoModelForCausalLM")
    if model.config.is_encoder_decoder:
        raise cannot_carry(model, "it is an encoder-decoder model")
    if getattr(model, "_is_stateful", False):  # later versions show this in the cache's layers
        raise cannot_carry(model, "it keeps a recurrent state")
    if not model._supports_default_dynamic_cache():  # type: ignore[misc]
        raise cannot_carry(model, "it has a cache class of its own")
    if not {"cache", "past_key_values"} & inspect.signature(type(model).forward).parameters.keys():
        raise cannot_carry(model, "it takes no KV cache")
    for index, layer in enumerate(DynamicCache(config=model.config).layers):
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise cannot_carry(model, f"its layer {index} is cached as {type(layer).__name__}")
    devices = sorted({str(parameter.device) for parameter in model.parameters()})
    if len(devices) > 1 or "meta" in devices:
        raise cannot_carry(model, f"its weights are split or offloaded ({', '.join(devices)})")


def check_prompt(model: PreTrainedModel, input_ids: object) -> None:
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


def check_reusable(model: PreTrainedModel) -> None:
    rope = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    for setting in (rope, *rope.values()):  # one for the model, or one for each kind of layer
        if isinstance(setting, dict) and setting.get("rope_type") in ("dynamic", "longrope"):
            raise InvalidRequestError(
                f"{setting['rope_type']} rotary positions depend on a sequence's length, "
                "so this model's prefixes cannot be reused: use no pool and no store"
            )


def layers_of_turn(sequence: torch.Tensor, cache: DynamicCache) -> list[Any]:
    """`generate` gave `sequence`, and left its KV in `cache`."""
    tokens = cache.get_seq_length()
    if sequence.ndim != 2 or len(sequence) != 1 or not 0 <= sequence.shape[1] - tokens <= 1:
        raise InvalidRequestError(
            f"the cache holds {tokens} tokens, so it is not that of a sequence "
            f"of shape {list(sequence.shape)}"
        )
    layers: list[Any] = cache.layers
    if tokens and (rows := len(layers[0].keys)) != 1:
        raise InvalidRequestError(f"the cache holds {rows} sequences (beams), and a turn is one")
    return layers


def generate_inputs(input_ids: torch.Tensor, cache: DynamicCache) -> dict[str, Any]:
    return {
        "input_ids": input_ids,
        "attention_mask": torch.ones_like(input_ids),  # or pad tokens would count as padding
        _CACHE_ARGUMENT: cache,
        # Whatever the model's config says. With use_cache off, the prompt would be cached twice.
        "use_cache": True,
        "cache_implementation": None,
    }


def model_tag(model: PreTrainedModel) -> str:
    """A model's name would miss a weight update, and vary with its path."""
    weights = (parameter.detach().flatten() for parameter in model.parameters())
    sample = torch.cat([flat[:: len(flat) // _SAMPLED + 1].float() for flat in weights])
    return f"{model.config.model_type} in {model.dtype}, weights {digest(sample)}"


def digest(tensor: torch.Tensor) -> str:
    return hashlib.blake2b(tensor.cpu().numpy().tobytes(), digest_size=16).hexdigest()
