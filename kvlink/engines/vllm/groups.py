"""vLLM's cache groups, as the scheduler sees them: which blocks hold what the decoder needs."""

from collections.abc import Sequence
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.utils import clip_ssm_state_blocks
from vllm.v1 import kv_cache_interface as specs

from kvlink.engines.vllm.messages import Span, Spans
from kvlink.errors import IncompatibleError

# Exact types: a subclass may give its block table another meaning.
WHOLE = (specs.FullAttentionSpec, specs.MLAAttentionSpec)
WINDOWED = (specs.SlidingWindowSpec, specs.ChunkedLocalAttentionSpec)
STATE = specs.MambaSpec


def require_supported(vllm_config: Any, kv_cache_config: Any) -> None:
    for name in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if (size := getattr(vllm_config.parallel_config, name)) > 1:
            raise IncompatibleError(f"kvlink cannot move KV with {name} {size}")
    for group in kv_cache_config.kv_cache_groups:
        for spec in specs.iter_layer_specs(group.kv_cache_spec):
            name = type(spec).__name__
            if type(spec) not in (*WHOLE, *WINDOWED, STATE):
                raise IncompatibleError(f"kvlink cannot move a cache of {name}")
            if type(spec) is not STATE and spec.tokens_per_state != 1:
                raise IncompatibleError(
                    f"kvlink cannot move a {name} with tokens_per_state {spec.tokens_per_state}"
                )
        if group.host_resident or not group.enable_kv_transfer:
            raise IncompatibleError(
                f"kvlink cannot move the cache group of {group.layer_names[:1]}, "
                "which is host_resident or not transferable"
            )


class Groups:
    def __init__(self, kv_cache_manager: Any) -> None:
        self._managers = kv_cache_manager.coordinator.single_type_managers

    @property
    def forget(self) -> bool:
        """Whether computing a token destroys KV that computing it again would need."""
        return any(type(manager.kv_cache_spec) not in WHOLE for manager in self._managers)

    def spans(self, tables: Sequence[list[int]], tokens: range) -> Spans:
        """What a decoder that has the tokens before `tokens` needs, to go on after them."""
        return {
            group: _span(manager, table, tokens)
            for group, (manager, table) in enumerate(zip(self._managers, tables, strict=True))
        }


def _span(manager: Any, table: list[int], tokens: range) -> Span:
    spec, stop = manager.kv_cache_spec, tokens.stop
    if type(spec) is STATE:
        # A state counts as its last token, so one of another length is refused.
        blocks = clip_ssm_state_blocks(table, spec.num_speculative_blocks)
        return Span(range(stop - 1, stop), blocks)
    # A window's first block moves whole, since it may enter the decoder's prefix cache.
    first = max(tokens.start, manager.get_num_skipped_tokens(stop)) // spec.block_size
    return Span(range(first * spec.block_size, stop), table[first : -(-stop // spec.block_size)])
