"""What the back end relies on in SGLang, which has no stable interface for one."""

import inspect
import pkgutil
import re

import sglang

from kvlink.errors import IncompatibleError

_RELEASES = re.compile(r"1\.0\.[1-9]\d*\b.*")
_IN = "sglang.srt."

# What we call or hook, each with the parameters that it must begin with.
_NAMES = {
    "disaggregation.utils.get_kv_class": "transfer_backend class_type",
    "disaggregation.utils.pre_alloc_fill_len": "req",
    "disaggregation.utils.is_abort_failure_reason": "failure_reason",
    "disaggregation.prefill.PrefillBootstrapQueue._init_kv_manager": "self",
    "disaggregation.prefill.PrefillBootstrapQueue.create_sender": "self req",
    "disaggregation.decode.DecodePreallocQueue._init_kv_manager": "self",
    "disaggregation.decode.DecodePreallocQueue._create_receiver_and_enqueue": "self req",
    "disaggregation.base.conn.BaseKVSender.init": "self num_kv_indices aux_index",
    "disaggregation.base.conn.BaseKVSender.send": "self kv_indices state_indices num_kv_tokens",
    "disaggregation.base.conn.BaseKVReceiver.init": "self prefill_dp_rank",
    "disaggregation.base.conn.BaseKVReceiver.send_metadata": (
        "self kv_indices aux_index state_indices decode_prefix_len"
    ),
    "disaggregation.common.conn.CommonKVBootstrapServer": "host port",
    "disaggregation.common.conn.KVTransferError": (
        "bootstrap_room failure_reason is_from_another_rank"
    ),
    "disaggregation.pp_consensus_store.PPConsensusStore": "pp_size pp_rank pp_group",
    "managers.scheduler.Scheduler.on_idle": "self",
}

# The schedulers ask a back end for more than its base classes declare, so we read what they ask.
_ASKS = re.compile(r"\b(?:kv_manager|kv_mgr|(?:kv_)?receiver|(?:disagg_kv_)?sender|poller)\.(\w+)")
_ANSWERED = """
    _ensure_prefill_recompute_executor _next_send_wait_event abort clear deferred_bootstrap
    deregister_buffer_to_engine enable_deferred_decode_kv_release failure_exception
    get_transfer_metric has_parallel_info init kv_args kv_mgr poll poll_pp_consensus
    poll_pp_release pop_decode_prefix_len prefill_info_table register_buffer_to_engine send
    send_metadata submit_prefill_recompute supports_host_destination try_ensure_parallel_info
    bootstrap_room
"""
_ONLY_FOR_WHAT_IS_REFUSED = """
    _staging_handler abort_notified attn_cp_rank attn_cp_size bootstrap_infos
    clear_deferred_abort_state conclude_state ensure_abort_notified is_abort_release_safe
    mark_prefill_complete require_staging set_draft_kv_tensors set_kv_buffer_tensors
    should_verify_kv_checksum transfer_infos kv_shard_size enable_all_cp_ranks_for_transfer
    send_counts
"""


def unfit(why: str) -> IncompatibleError:
    return IncompatibleError(f"kvlink's back end does not fit SGLang {sglang.__version__}: {why}.")


def require_fit() -> None:
    if not _RELEASES.fullmatch(sglang.__version__):
        raise unfit("it needs 1.0.1 or a later 1.0")
    for name, parameters in _NAMES.items():
        try:
            found = list(inspect.signature(pkgutil.resolve_name(_IN + name)).parameters)
        except (ImportError, AttributeError) as error:
            raise unfit(f"{_IN}{name} cannot be found ({error})") from None
        if found[: len(parameters.split())] != parameters.split():
            raise unfit(f"{_IN}{name} now takes ({', '.join(found)})")
    for module in ("disaggregation.prefill", "disaggregation.decode", "disaggregation.utils"):
        asked = set(_ASKS.findall(inspect.getsource(pkgutil.resolve_name(_IN + module))))
        if new := asked.difference(_ANSWERED.split(), _ONLY_FOR_WHAT_IS_REFUSED.split()):
            raise unfit(f"{_IN}{module} asks a back end for {', '.join(sorted(new))}")
