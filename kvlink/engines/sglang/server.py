"""What a worker needs to know of its SGLang server, and the servers that we refuse."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from sglang.srt import runtime_context as context
from sglang.srt.environ import envs
from sglang.srt.utils.network import NetworkAddress

from kvlink.engines import weights
from kvlink.engines.workers import Rank
from kvlink.errors import IncompatibleError


class Server(NamedTuple):
    rank: Rank  # in attention's groups
    tp_group: Any
    pp_group: Any
    pool: Any
    kv_heads: int  # of the whole model
    metadata: Any  # SGLang's `MetadataBuffers`: the first token, its logprobs and so on
    weights: str
    registry: str  # host:port of a prefill server's own bootstrap server
    http_port: int
    dp_size: int
    load_balance_method: str
    labels: dict[str, str]  # of metrics


def describe(queue: Any, kv_args: Any) -> Server:
    """`queue` is the scheduler's queue that is making its manager."""
    parallel, disagg, serving = context.get_parallel(), context.get_disagg(), context.get_serving()
    _require_covered()
    dp_rank = parallel.attn_dp_rank if parallel.dp_size == 1 else kv_args.system_dp_rank
    tp, pp = (parallel.attn_tp_rank, parallel.attn_tp_size), (parallel.pp_rank, parallel.pp_size)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(serving.host, serving.host)
    port = disagg.disaggregation_bootstrap_port
    if parallel.dist_init_addr:  # the first node has the bootstrap server
        host = NetworkAddress.parse(parallel.dist_init_addr).resolved().host
        port = parallel.world_group.broadcast_object(port, src=0)
    labels = {"model_name": serving.served_model_name, "engine_type": disagg.disaggregation_mode}
    return Server(
        Rank(*tp, *pp, dp_rank or 0),
        parallel.attn_tp_group,
        parallel.pp_group,
        queue.token_to_kv_pool,
        queue.scheduler.model_config.get_total_num_kv_heads(),
        queue.metadata_buffers,
        _weights(),
        NetworkAddress(host, port).to_host_port_str(),
        serving.port,
        parallel.num_dp_ranks,
        parallel.load_balance_method,
        labels,
    )


def _require_covered() -> None:
    """SGLang itself refuses what else only its own back ends can do."""
    parallel, disagg, memory = context.get_parallel(), context.get_disagg(), context.get_memory()
    features = {
        "context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
        "--enable-kv-cache-sharding": parallel.enable_kv_cache_sharding,
        "--enable-unified-memory": memory.enable_unified_memory,
        "--enable-hisparse": memory.enable_hisparse,
        "--enable-pd-role-switch": disagg.enable_pd_role_switch,
        "--disaggregation-enable-kv-checksum (use KVLINK_CHECKSUM=true)": (
            disagg.disaggregation_enable_kv_checksum
        ),
        "SGLANG_RUST_SERVER": envs.SGLANG_RUST_SERVER.get(),
    }
    if used := [name for name, on in features.items() if on]:
        raise IncompatibleError(f"kvlink's back end does not cover {' or '.join(used)}")


def _weights() -> str:
    if named := os.environ.get("SGLANG_KVLINK_WEIGHTS"):
        return named
    model = context.get_model()
    overrides = json.loads(model.json_model_override_args or "{}")
    settings = {key: value for key, value in overrides.items() if "rope" in f"{key} {value}"}
    if model.quantization_param_path:  # an fp8 cache's scales
        settings["scales"] = json.loads(Path(model.quantization_param_path).read_bytes())
    found = model.load_format != "dummy" and weights.of_model(
        model.model_path, settings, model.revision, model.download_dir
    )
    return found or str(context.get_serving().served_model_name)
