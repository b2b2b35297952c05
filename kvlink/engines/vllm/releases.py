"""All that differs between the releases of vLLM. Importing it refuses any other release.

The connector reads vLLM's block tables and tensors, whose meaning a new release may change
without changing a name. So a release is added here only after its tests have passed.
"""

from collections.abc import Collection, Mapping
from typing import Any

import vllm

from kvlink.errors import IncompatibleError

KNOWN = ("0.33", "0.34", "0.35")
RELEASE = ".".join(vllm.__version__.split(".")[:2])
if RELEASE not in KNOWN:
    raise IncompatibleError(
        f"this kvlink works with vLLM {KNOWN[0]} to {KNOWN[-1]}, and not with {vllm.__version__}: "
        "install one of those, or a newer kvlink"
    )


def layer_specs(group: Any) -> Mapping[str, Any]:
    """The spec of each of a cache group's layers on this worker."""
    if RELEASE >= "0.35":
        return dict(group.kv_cache_specs)
    spec = group.kv_cache_spec
    return getattr(spec, "kv_cache_specs", dict.fromkeys(group.layer_names, spec))


def group_specs(group: Any) -> Collection[Any]:
    if RELEASE >= "0.35":
        return tuple(group.distinct_specs)
    return [*layer_specs(group).values()] or [group.kv_cache_spec]


def policy(group: Any, spec: Any) -> str:
    """Which of a request's blocks are kept, as "FullAttention", "SlidingWindow" or "Mamba"."""
    if RELEASE >= "0.35":
        name: str = group.manager_cls.__name__.removesuffix("Manager")
        replayed = name == "SlidingWindow" and not group.prefix_cacheable
        return "ReplayedSlidingWindow" if replayed else name
    name = type(spec).__name__.removesuffix("Spec")
    return "FullAttention" if name == "MLAAttention" else name


def skips_external_kv(request: Any) -> bool:
    if RELEASE >= "0.34":
        return bool(request.skip_reading_external_kv)
    return bool(request.get_skip_reading_prefix_cache())


def shorten(request: Any, tokens: int, vllm_config: Any, kv_cache_config: Any) -> None:
    """Make a request that has not run yet end after its first `tokens` tokens."""
    del request.prompt_token_ids[tokens:], request._all_token_ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    if RELEASE >= "0.34":
        request.truncate_block_hashes(
            kv_cache_config.hash_block_size, vllm_config.num_hash_lookahead_tokens
        )


def cache_access(transport: str) -> Any:
    """From 0.34 on, a GPU's cache may be mapped in pieces, which CUDA IPC cannot share."""
    from vllm.config.kv_transfer import KVCacheAccess

    if transport in ("auto", "local"):
        return KVCacheAccess.LEGACY_IPC
    return KVCacheAccess.IN_PROCESS if transport == "tcp" else KVCacheAccess.REGISTERS
