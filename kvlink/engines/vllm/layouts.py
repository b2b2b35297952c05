"""What the axes of vLLM's KV tensors mean.

Each layer is a [block, head, token, content] view. Whether those axes mean what they say is up to
the attention backend, so only the backends named here are sliced. Others move in whole pages.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.v1.kv_cache_interface import KVQuantMode, MLAAttentionSpec

from kvlink.engines.vllm import ascend, releases
from kvlink.engines.vllm.groups import STATE, WINDOWED
from kvlink.engines.vllm.messages import KV_DTYPE
from kvlink.engines.workers import Rank

Tensors = Mapping[str, torch.Tensor | tuple[torch.Tensor, ...]]  # by layer

# A token's K and then its V, in `content`.
_SIDE_BY_SIDE = {
    "FLASH_ATTN",
    "FLASH_ATTN_DIFFKV",
    "FLASHINFER",
    "FLEX_ATTENTION",
    "TRITON_ATTN",
    "TRITON_ATTN_DIFFKV",
}
_COMPOSITES = {"TRITON_FLASH_ATTN", "TRITON_FLASHINFER"}  # of two of those, over one cache
# A token's latent, in `content`.
_LATENT = {"CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"}
_UNPACKED = (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR)
_SLICED = "block head token dim"


class Kind(NamedTuple):
    """What layers must share to be one kvlink cache. Equal on all ranks of an engine."""

    axes: str
    packing: str  # what the peer's must equal, beyond what kvlink compares itself
    heads: int  # of the whole model
    block_size: int  # tokens in one of the tensor's blocks
    split: int  # the tensor's blocks in one of the scheduler's
    cut: int = 0  # where `content` is cut into K and V, if it is
    token_first: bool = False  # the tensors are [block, token, head, dim]
    group: int = 0
    pages: tuple[tuple[tuple[int, ...], str], ...] = ()  # the shape and dtype of each part

    def views(self, entry: Any) -> tuple[torch.Tensor, ...]:
        """A layer's tensors, with the axes in `axes`."""
        parts = _parts(entry)
        if self.cut:
            return parts[0][..., : self.cut], parts[0][..., self.cut :]
        return tuple(part.transpose(1, 2) for part in parts) if self.token_first else parts


def _parts(entry: Any) -> tuple[torch.Tensor, ...]:
    return (entry,) if torch.is_tensor(entry) else tuple(entry)


class Survey(NamedTuple):
    """Finds the kind of each layer. With `first`, as kvlink 0.1 did."""

    vllm_config: Any
    kv_cache_config: Any
    rank: Rank
    split_kv: bool = False
    first: bool = False

    def kinds(self, tensors: Tensors) -> dict[str, Kind]:
        """Of this worker's layers, but for those that share another's KV."""
        plan = self.kv_cache_config
        owners = {name for tensor in plan.kv_cache_tensors for name in tensor.layers}
        return {
            name: self._kind(name, releases.policy(group, spec), spec, tensors[name])._replace(
                group=index,
                pages=tuple((tuple(t.shape[1:]), str(t.dtype)) for t in _parts(tensors[name])),
            )
            for index, group in enumerate(plan.kv_cache_groups)
            for name, spec in releases.layer_specs(group).items()
            if name in owners
        }

    def scales(self) -> dict[str, tuple[float, float]]:
        """By which the bytes of each fp8 layer are multiplied."""
        layers = self.vllm_config.compilation_config.static_forward_context
        return {
            name: (layers[name]._k_scale_float, layers[name]._v_scale_float)
            for group in self.kv_cache_config.kv_cache_groups
            for name, spec in releases.layer_specs(group).items()
            if getattr(spec, "kv_quant_mode", None) == KVQuantMode.FP8_PER_TENSOR
            and hasattr(layers.get(name), "_k_scale_float")
        }

    def _kind(self, name: str, policy: str, spec: Any, entry: Any) -> Kind:
        layer = self.vllm_config.compilation_config.static_forward_context[name]
        if policy == STATE:
            heads = 1 if spec.tp_replicated else self.rank.tp_size
            return Kind("block *", self._state_packing(spec, layer), heads, 1, 1)
        describe = self._ascend if ascend.owns(layer, entry) else self._stock
        kind = describe(spec, layer, _parts(entry), self._heads(name, spec, layer))
        packing = kind.packing
        if spec.kv_quant_mode != KVQuantMode.NONE:  # all stored as bytes
            packing += f" {KV_DTYPE}"
        if policy in WINDOWED:  # a window starts on a block, and what lies before it is gone
            packing += f" windowed in blocks of {spec.block_size}"
        return kind._replace(packing=packing)

    def _stock(self, spec: Any, layer: Any, parts: tuple[torch.Tensor, ...], heads: int) -> Kind:
        backend, size = layer.get_attn_backend().get_name(), parts[0].shape[2]
        sizes = heads, size, spec.block_size // size
        plain = spec.num_head_slots is None and spec.state_content_bytes is None
        plain = plain and spec.kv_quant_mode in _UNPACKED
        if plain and (backend in _SIDE_BY_SIDE or (backend in _COMPOSITES and not self.first)):
            cut = spec.head_size if self.split_kv and not self.first else 0
            return Kind(_SLICED, _k_and_v(spec, apart=bool(cut)), *sizes, cut=cut)
        if plain and backend in _LATENT:
            return Kind(_SLICED, "latent", *sizes)
        if plain and backend == "CPU_ATTN":  # each kernel packs a (block, head) in its own way
            packing = f"{backend} {layer.isa} heads of {spec.block_size} tokens"
            return Kind("block head *", packing, *sizes)
        return Kind("block *", f"{backend} {self._pages(spec)}", *sizes)

    def _ascend(self, spec: Any, layer: Any, parts: tuple[torch.Tensor, ...], heads: int) -> Kind:
        ascend.require_supported(self.vllm_config, spec, layer)
        backend = layer.get_attn_backend().__name__
        if axis := ascend.token_axis(self._layout, spec, layer, parts):
            latent, size = isinstance(spec, MLAAttentionSpec), parts[0].shape[axis]
            packing = f"{backend} latent" if latent else _k_and_v(spec, apart=True)
            split = spec.block_size // size
            return Kind(_SLICED, packing, heads, size, split, token_first=axis == 1)
        split = len(parts[0]) // self.kv_cache_config.num_blocks
        packing = f"{backend} {type(getattr(layer, 'impl', layer)).__name__} {self._pages(spec)}"
        return Kind("block *", packing, heads, spec.block_size // split, split)

    @property
    def _layout(self) -> str:
        return str(self.vllm_config.cache_config.get_resolved_kv_cache_layout().name)

    def _pages(self, spec: Any) -> str:
        return f"{self._layout} pages of {spec.num_kv_heads} heads"

    def _state_packing(self, spec: Any, layer: Any) -> str:
        dtypes = "+".join(str(dtype).removeprefix("torch.") for dtype in spec.dtypes)
        sharded = "" if spec.tp_replicated else f" at TP {self.rank.tp_size}"
        return f"{layer.get_attn_backend().get_name()} {get_conv_state_layout()} {dtypes}{sharded}"

    def _heads(self, name: str, spec: Any, layer: Any) -> int:
        """A spec counts one rank's heads. If that is one, several ranks may hold the same."""
        if isinstance(spec, MLAAttentionSpec):
            return 1
        ranks: int = min(self.rank.tp_size, spec.max_tp_shards or self.rank.tp_size)
        if spec.num_kv_heads == 1:
            config = self.vllm_config
            drafts = config.speculative_config if layer.is_draft_layer else None
            model = (drafts.draft_model_config if drafts else config.model_config).model_arch_config
            number = re.search(r"layers\.(\d+)", name)
            if number and int(number[1]) < len(model.per_layer_overrides or ()) and not self.first:
                model = model[int(number[1])]
            ranks = min(ranks, model.total_num_kv_heads)
        return ranks * int(spec.num_kv_heads)


def _k_and_v(spec: Any, *, apart: bool) -> str:
    return f"K {spec.head_size} V {spec.head_size_v}" + (" apart (split_kv)" if apart else "")
