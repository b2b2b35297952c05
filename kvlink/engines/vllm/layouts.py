"""vLLM's KV tensors, as kvlink caches.

Each layer is a [block, head, token, content] view. Whether those axes mean what they say is up to
the attention backend, so only the backends named here are sliced. Others move in whole pages.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.v1 import kv_cache_interface as specs

import kvlink
from kvlink.engines.vllm.groups import STATE, WINDOWED
from kvlink.engines.vllm.messages import Spans
from kvlink.engines.vllm.options import Rank

# A token's K and then its V, in `content`.
_SIDE_BY_SIDE = {
    "FLASH_ATTN",
    "FLASH_ATTN_DIFFKV",
    "FLASHINFER",
    "FLEX_ATTENTION",
    "TRITON_ATTN",
    "TRITON_ATTN_DIFFKV",
}
# A token's latent, in `content`.
_LATENT = {"CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"}
_UNPACKED = (specs.KVQuantMode.NONE, specs.KVQuantMode.FP8_PER_TENSOR)


class Kind(NamedTuple):
    """What layers must share to be one kvlink cache. Equal on all ranks of an engine."""

    group: int
    axes: str
    packing: str  # what the peer's must equal, beyond what kvlink compares itself
    heads: int  # of the whole model
    page: tuple[int, ...]
    dtype: str
    block_size: int  # tokens in one of the tensor's blocks
    split: int  # the tensor's blocks in one of the scheduler's


def survey(
    vllm_config: Any, kv_cache_config: Any, tensors: Mapping[str, torch.Tensor], rank: Rank
) -> dict[str, Kind]:
    """The kind of each layer of this worker, but for those that share another's KV."""
    owners = {name for tensor in kv_cache_config.kv_cache_tensors for name in tensor.layers}
    kinds = {}
    for index, group in enumerate(kv_cache_config.kv_cache_groups):
        for name in owners.intersection(group.layer_names):
            spec, tensor = group.kv_cache_spec, tensors[name]
            if isinstance(spec, specs.UniformTypeKVCacheSpecs):
                spec = spec.kv_cache_specs[name]
            layer = vllm_config.compilation_config.static_forward_context[name]
            split = len(tensor) // kv_cache_config.num_blocks
            if type(spec) is STATE:
                axes, packing = "block *", _state_packing(spec, layer, rank)
                heads, size = 1 if spec.tp_replicated else rank.tp_size, 1
            else:
                axes, packing = _packing(vllm_config.cache_config, spec, layer)
                heads, size = _heads(vllm_config, spec, rank), spec.block_size // split
            page, dtype = tuple(tensor.shape[1:]), str(tensor.dtype)
            kinds[name] = Kind(index, axes, packing, heads, page, dtype, size, split)
    return kinds


def _packing(cache_config: Any, spec: Any, layer: Any) -> tuple[str, str]:
    backend = layer.get_attn_backend().get_name()
    plain = spec.num_head_slots is None and spec.state_content_bytes is None
    plain = plain and spec.kv_quant_mode in _UNPACKED
    if plain and backend in _SIDE_BY_SIDE:
        axes, packing = "block head token dim", f"K {spec.head_size} V {spec.head_size_v}"
    elif plain and backend in _LATENT:
        axes, packing = "block head token dim", "latent"
    elif plain and backend == "CPU_ATTN":  # each kernel packs a (block, head) in its own way
        axes, packing = "block head *", f"{backend} {layer.isa} heads of {spec.block_size} tokens"
    else:
        layout = cache_config.get_resolved_kv_cache_layout().name
        axes, packing = "block *", f"{backend} {layout} pages of {spec.num_kv_heads} heads"
    if spec.kv_quant_mode != specs.KVQuantMode.NONE:  # all stored as bytes
        packing += f" {cache_config.cache_dtype}"
    if type(spec) in WINDOWED:  # a window starts on a block, and what lies before it is gone
        packing += f" windowed in blocks of {spec.block_size}"
    return axes, packing


def _state_packing(spec: Any, layer: Any, rank: Rank) -> str:
    dtypes = "+".join(str(dtype).removeprefix("torch.") for dtype in spec.dtypes)
    sharded = "" if spec.tp_replicated else f" at TP {rank.tp_size}"
    return f"{layer.get_attn_backend().get_name()} {get_conv_state_layout()} {dtypes}{sharded}"


def _heads(vllm_config: Any, spec: Any, rank: Rank) -> int:
    """A spec counts one rank's heads. If that is one, several ranks may hold the same."""
    if isinstance(spec, specs.MLAAttentionSpec):
        return 1
    ranks: int = min(rank.tp_size, spec.max_tp_shards or rank.tp_size)
    if spec.num_kv_heads == 1:
        drafts = vllm_config.speculative_config
        model = drafts.draft_model_config if spec.is_draft else vllm_config.model_config
        ranks = min(ranks, model.get_total_num_kv_heads())
    return ranks * int(spec.num_kv_heads)


def _in_model_order(name: str) -> list[str]:
    return [word.zfill(9) if word.isdigit() else word for word in re.split(r"(\d+)", name)]


class Caches:
    """A cache for each kind of layer in the model, in an order that all ranks agree on."""

    def __init__(
        self,
        node: kvlink.Client,
        model: str,
        tensors: Mapping[str, torch.Tensor],
        stages: Sequence[Mapping[str, Kind]],
        rank: Rank,
    ) -> None:
        """`stages` has the survey of each pipeline stage."""
        everywhere = {name: kind for stage in stages for name, kind in stage.items()}
        layers: dict[Kind, list[str]] = {}
        for name in sorted(everywhere, key=_in_model_order):
            layers.setdefault(everywhere[name], []).append(name)
        self._caches: list[tuple[Kind, kvlink.Cache, bool]] = []
        for kind, names in layers.items():
            ids = [id for id, name in enumerate(names) if name in stages[rank.pp_rank]]
            digest = hashlib.sha256(" ".join(names).encode()).hexdigest()[:6]
            tag = f"{kind.packing}; {len(names)} layers ({digest}); {model}"
            shard = kvlink.Shard(len(names), kind.heads, *rank[:4], layer_ids=ids or [0])
            if ids:
                ours = [tensors[names[id]] for id in ids]
                cache = node.register(
                    ours, axes=kind.axes, block_size=kind.block_size, shard=shard, tag=tag
                )
            else:  # only its tag is used: this stage's regions of the kind are empty
                cache = node.register([torch.zeros(1, 1)], shard=shard, tag=tag)
            self._caches.append((kind, cache, bool(ids)))

    def regions(self, spans: Spans) -> list[kvlink.Region]:
        return [
            _region(cache, kind, spans) if held else cache.region([], layers=[])
            for kind, cache, held in self._caches
        ]


def _region(cache: kvlink.Cache, kind: Kind, spans: Spans) -> kvlink.Region:
    tokens, blocks = spans[kind.group]
    split = np.array(blocks, np.int64)[:, None] * kind.split + np.arange(kind.split)
    unused = np.zeros(tokens.start // kind.block_size, np.int64)
    return cache.region(np.concatenate([unused, split.ravel()]), tokens)
