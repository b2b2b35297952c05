"""The class that vLLM loads, once in its scheduler and once in each worker."""

import logging
from typing import Any

import msgspec
import torch
from vllm import distributed
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

import kvlink
from kvlink.engines.vllm import groups, layouts, options
from kvlink.engines.vllm.messages import Address, Orders
from kvlink.engines.vllm.scheduler import Consumer, Producer
from kvlink.engines.vllm.stats import Metrics, Stats
from kvlink.engines.vllm.worker import Worker

log = logging.getLogger("vllm.kvlink")


class KVLinkConnector(KVConnectorBase_V1, SupportsHMA):
    """Prefill publishes a prompt's KV and answers with a ticket. Decode pulls by that ticket."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        groups.require_supported(vllm_config, kv_cache_config)
        self._options = options.parse(self._kv_transfer_config.kv_connector_extra_config)
        self._orders = Orders()
        self._node: kvlink.Client | None = None
        self._worker: Worker | None = None

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats().aggregate(Stats(data or {}))  # a copy, since the logger adds to it

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # In the scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        lookahead = self._vllm_config.num_prefill_lookahead_tokens
        self._producer = Producer(kv_cache_manager, lookahead, self._options.lease_s)
        self._consumer = Consumer(kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], Address]
    ) -> None:
        self._producer.peers = tuple(metadata[rank].address for rank in sorted(metadata))

    def on_new_request(self, request: Any) -> None:
        params = request.kv_transfer_params or {}
        if params.get("do_remote_prefill") and self._kv_transfer_config.is_kv_consumer:
            self._consumer.arrive(request, self._orders)
        elif params.get("do_remote_decode") and self._kv_transfer_config.is_kv_producer:
            self._producer.arrive(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        count = self._consumer.match(request.request_id, num_computed_tokens)
        return count, bool(count)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """None, so that vLLM still zeroes new blocks: a pull may not fill its last one."""
        return ()

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._consumer.allocated(request.request_id, blocks, num_external_tokens, self._orders)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        orders, self._orders = self._orders, Orders()
        self._producer.step(scheduler_output.num_scheduled_tokens, orders)
        self._consumer.step(orders)
        return orders

    def has_pending_push_work(self) -> bool:
        return bool(self._orders.release)

    def update_connector_output(self, connector_output: Any) -> None:
        for id in connector_output.finished_recving or ():
            self._consumer.pulled(id, self._orders, failed=id in connector_output.failed_recving)

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        self._consumer.finish(request.request_id, self._orders)
        ticket = self._producer.finish(request, block_ids, self._orders)
        if ticket is None:
            return False, None
        params = {"do_remote_prefill": True, "do_remote_decode": False}
        return True, params | {"kvlink": msgspec.to_builtins(ticket)}

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config, tp, pp = self._vllm_config, distributed.get_tp_group(), distributed.get_pp_group()
        dp_rank = config.parallel_config.data_parallel_index
        rank = options.Rank(
            tp.rank_in_group, tp.world_size, pp.rank_in_group, pp.world_size, dp_rank
        )
        ours = layouts.survey(config, self._kv_cache_config, kv_caches, rank)
        stages = [ours] * rank.pp_size
        if rank.pp_size > 1:
            torch.distributed.all_gather_object(stages, ours, group=pp.cpu_group)
        settings = options.daemon_settings(rank, self._kv_transfer_config.kv_role)
        self._node = node = kvlink.start(**settings)
        model = config.model_config.served_model_name
        caches = layouts.Caches(node, model, kv_caches, stages, rank)
        self._worker = Worker(node, caches, rank, self._options)
        log.info("kvlink listens on %s, control at %s", node.address, settings["control"])

    def get_handshake_metadata(self) -> Address | None:
        return Address(self._node.address) if self._node else None

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._worker:
            self._worker.start(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is not scheduled until its pull has ended."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """KV is read where it lies."""

    def wait_for_save(self) -> None:
        if self._worker and self.has_connector_metadata():
            self._worker.publish(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.results() if self._worker else KVConnectorTransferResults()

    def get_kv_connector_stats(self) -> Stats | None:
        return self._worker.stats() if self._worker else None

    def shutdown(self) -> None:
        if self._node:
            self._node.close()
