"""The caches of vllm-ascend, where a layer is a tuple: K and V, MLA's parts, or states."""

from collections.abc import Sequence
from typing import Any

import torch

from kvlink.errors import IncompatibleError

SPECS = (
    "AscendMLAAttentionSpec",
    "AscendSFAIndexerCacheSpec",
    "LegacyMambaSpec",
    "LegacyMLAAttentionSpec",
)
# By class, since several that pack differently are all named CUSTOM.
_K_AND_V = {"AscendAttentionBackend", "AscendFlashAttentionBackend"}
_LATENT = {"AscendMLABackend", "AscendSFABackend", "AscendSFAIndexerBackend"}
_UNTILED = (torch.float16, torch.bfloat16, torch.float32)  # its quantized caches may be tiled


def owns(layer: Any, entry: object) -> bool:
    return not torch.is_tensor(entry) or layer.get_attn_backend().__module__.startswith(
        "vllm_ascend"
    )


def require_supported(vllm_config: Any, spec: Any, layer: Any) -> None:
    """Each of these puts other bytes in a tensor than its shape says."""
    found = {
        "enable_kv_nz": getattr(getattr(layer, "impl", None), "enable_kv_nz", False),
        "enable_kvpp": vllm_config.additional_config.get("enable_kvpp"),
        "sparse KV offload": getattr(spec, "store_on_host", False),
        "a sharded indexer": getattr(spec, "indexer_cp_size", 1) > 1,
    }
    for name, used in found.items():
        if used:
            raise IncompatibleError(f"kvlink cannot move KV with {name}: turn it off")


def token_axis(layout: str, spec: Any, layer: Any, parts: Sequence[torch.Tensor]) -> int | None:
    """1 or 2 if every part is plainly [block, token, head, dim], or head first. Else None."""
    backend = layer.get_attn_backend().__name__
    if backend in _K_AND_V and len(parts) == 2:
        axis = 2 if layout in ("LBHNC", "BLHNC") else 1
    elif backend in _LATENT:
        axis = 1
    else:
        return None
    plain = all(
        part.dtype in _UNTILED and part.ndim == 4 and part.shape[3 - axis] == spec.num_kv_heads
        for part in parts
    )
    return axis if plain else None
