"""vLLM's cache groups, as the scheduler sees them: which blocks hold what the decoder needs."""

from collections.abc import Sequence
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.utils import clip_ssm_state_blocks
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from kvlink.engines.vllm import ascend, releases
from kvlink.engines.vllm.messages import Span, Spans
from kvlink.errors import IncompatibleError

WHOLE, WINDOWED, STATE = "FullAttention", ("SlidingWindow", "ChunkedLocalAttention"), "Mamba"
_FAR = 1 << 40  # tokens, beyond any window
# Exact types: a subclass may give its block table another meaning.
_SPECS = {
    "AttentionSpec",
    "ChunkedLocalAttentionSpec",
    "FullAttentionSpec",
    "MambaSpec",
    "MLAAttentionSpec",
    "SlidingWindowSpec",
    *ascend.SPECS,
}


def require_supported(vllm_config: Any, kv_cache_config: Any) -> None:
    for name in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if (size := getattr(vllm_config.parallel_config, name)) > 1:
            raise IncompatibleError(f"kvlink cannot move KV with {name} {size}")
    for group in kv_cache_config.kv_cache_groups:
        for spec in releases.group_specs(group):
            _require_known(releases.policy(group, spec), spec)
        if group.host_resident or not group.enable_kv_transfer:
            raise IncompatibleError(
                f"kvlink cannot move the cache group of {group.layer_names[:1]}, "
                "which is host_resident or not transferable"
            )


def _require_known(policy: str, spec: Any) -> None:
    name = type(spec).__name__
    known = (WHOLE,) if isinstance(spec, MLAAttentionSpec) else (WHOLE, *WINDOWED, STATE)
    if name not in _SPECS or policy not in known:
        raise IncompatibleError(f"kvlink cannot move a {policy} cache of {name}")
    if policy != STATE and spec.tokens_per_state != 1:
        raise IncompatibleError(
            f"kvlink cannot move a {name} with tokens_per_state {spec.tokens_per_state}"
        )


class Groups:
    def __init__(self, kv_cache_config: Any, kv_cache_manager: Any) -> None:
        self._managers = kv_cache_manager.coordinator.single_type_managers
        self._policies = [
            releases.policy(group, next(iter(releases.group_specs(group))))
            for group in kv_cache_config.kv_cache_groups
        ]

    @property
    def forget(self) -> bool:
        """Whether computing a token destroys KV that computing it again would need."""
        return any(policy != WHOLE for policy in self._policies)

    @property
    def recurrent(self) -> bool:
        return STATE in self._policies

    @property
    def block_sizes(self) -> list[int]:
        return [manager.block_size for manager in self._managers]

    def window(self, group: int) -> int | None:
        """The most tokens that a span of the group has, or None if it has them all."""
        if self._policies[group] == WHOLE:
            return None
        manager = self._managers[group]
        reach = getattr(manager, "attention_chunk_size", 0)
        return int((reach or _FAR - manager.get_num_skipped_tokens(_FAR)) + manager.block_size)

    def spans(self, tables: Sequence[list[int]], tokens: range) -> Spans:
        """What a decoder that has the tokens before `tokens` needs, to go on after them."""
        groups = zip(self._policies, self._managers, tables, strict=True)
        return {index: _span(*group, tokens) for index, group in enumerate(groups)}


def _span(policy: str, manager: Any, table: list[int], tokens: range) -> Span:
    size, stop = manager.block_size, tokens.stop
    if policy == STATE:
        # A state counts as its last token, so one of another length is refused.
        blocks = clip_ssm_state_blocks(table, manager.num_speculative_blocks)
        return Span(range(stop - 1, stop), blocks)
    # A window's first block moves whole, since it may enter the decoder's prefix cache.
    first = max(tokens.start, manager.get_num_skipped_tokens(stop)) // size
    return Span(range(first * size, stop), table[first : -(-stop // size)])
