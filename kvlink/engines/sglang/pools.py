"""The tensors behind the pointers that SGLang gives a back end."""

from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool

from kvlink.engines.sglang import releases
from kvlink.errors import IncompatibleError

AXES = "block token head dim"

Layers = list[tuple[torch.Tensor, ...]]


def pages(pool: Any, kv_args: Any) -> Layers:
    """Each layer's K and V, or its latent as one head, by `AXES`."""
    if what := _uncovered(pool, kv_args):
        raise IncompatibleError(
            f"kvlink's back end covers the KV of MHA, GQA and MLA, and not {what}"
        )
    kinds = [pool.kv_buffer] if is_mla(pool) else [pool.k_buffer, pool.v_buffer]
    size = pool.page_size
    count = kv_args.kv_data_lens[0] // kv_args.kv_item_lens[0]  # the rest may have no memory
    kinds = [[rows[: count * size].unflatten(0, (count, size)) for rows in kind] for kind in kinds]
    found = [(tensor.data_ptr(), tensor[0].nbytes) for kind in kinds for tensor in kind]
    if found != list(zip(kv_args.kv_data_ptrs, kv_args.kv_item_lens, strict=True)):
        raise releases.unfit(f"it would move other buffers than those of its {type(pool).__name__}")
    return list(zip(*kinds, strict=True))


def is_mla(pool: Any) -> bool:
    return type(pool) is MLATokenToKVPool


def _uncovered(pool: Any, kv_args: Any) -> str:
    """A subclass packs its pages or keeps scales in a way of its own, so only these two will do."""
    if states := dict.fromkeys(kind.name for kind in kv_args.state_types):
        return f"the state {', '.join(states)} of a {type(pool).__name__}"
    if kv_args.num_draft_entries:
        return "a draft model's KV"
    if is_mla(pool):
        return "MLA with scales of its own" if pool.kv_scale_buffer is not None else ""
    if type(pool) is not MHATokenToKVPool:
        return f"a {type(pool).__name__}"
    if pool.is_quantized_kv_cache:
        return f"a cache that is quantized by {pool.quant_method.name}"
    return "" if pool.kv_cache_layout == "nhd" else f"the layout {pool.kv_cache_layout}"


def rows(metadata: Any, kv_args: Any) -> Layers:
    """One layer of all the small buffers, which have a row for each request."""
    tensors = {t.data_ptr(): t for t in vars(metadata).values() if isinstance(t, torch.Tensor)}
    if not tensors.keys() >= set(kv_args.aux_data_ptrs):
        raise releases.unfit("it would move other buffers than those of its MetadataBuffers")
    return [tuple(tensors[pointer].view(torch.uint8) for pointer in kv_args.aux_data_ptrs)]
