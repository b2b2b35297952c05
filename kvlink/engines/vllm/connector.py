"""The class that vLLM loads, once in its scheduler and once in each worker."""

import functools
import logging
import os
import re
from typing import Any

import torch
from vllm import distributed
from vllm.distributed import kv_transfer
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

import kvlink
from kvlink.engines import vllm_plugin, workers
from kvlink.engines.vllm import groups, identity, options, releases
from kvlink.engines.vllm.caches import Stages
from kvlink.engines.vllm.consumer import Consumer
from kvlink.engines.vllm.layouts import Survey, Tensors
from kvlink.engines.vllm.messages import Greeting, Orders, Report
from kvlink.engines.vllm.producer import Producer
from kvlink.engines.vllm.stats import Metrics, Stats
from kvlink.engines.vllm.store import naming
from kvlink.engines.vllm.store.loads import Loads
from kvlink.engines.vllm.store.scheduler import Reuse
from kvlink.engines.vllm.worker import Worker
from kvlink.settings import Role

log = logging.getLogger("vllm.kvlink")

_ROLES: dict[str, Role] = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "mixed"}
_GIVES_TICKETS = re.compile(r"KVLink|Nixl|MoRIIO|Mooncake(?!Store)")

vllm_plugin.register()  # MultiConnector needs the name even where VLLM_PLUGINS leaves ours out


class KVLinkConnector(KVConnectorBase_V1, SupportsHMA):
    """Prefill publishes a prompt's KV and answers with a ticket. Decode pulls by that ticket."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        groups.require_supported(vllm_config, kv_cache_config)
        self._options = options.parse(self._kv_transfer_config.kv_connector_extra_config)
        self._orders, self._stats = Orders(), Stats()
        self._node: kvlink.Client | None = None
        self._worker: Worker | None = None
        self._reuse: Reuse | None = None

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return releases.cache_access(workers.load(log).transport)

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats().aggregate(Stats(data or {}))  # a copy, since the logger adds to it

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def get_kv_connector_stats(self) -> Stats | None:
        return (self._worker.stats if self._worker else self._stats).take()

    # In the scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        clear = kv_cache_manager.reset_prefix_cache
        kv_cache_manager.reset_prefix_cache = lambda: self._distrust_weights(emptied=clear())
        config, plan = self._vllm_config, self._kv_cache_config
        workers.load(log)
        self._server = identity.Server(config, self._options.weights)
        self._groups = groups.Groups(plan, kv_cache_manager)
        shared = self._server, self._groups, self._stats
        self._consumer = Consumer(*shared, caches=config.cache_config.enable_prefix_caching)
        self._producer = Producer(
            *shared,
            lookahead=config.num_prefill_lookahead_tokens,
            lease_s=self._options.lease_s,
            tables=kv_cache_manager.get_block_ids,
            shorten=functools.partial(releases.shorten, vllm_config=config, kv_cache_config=plan),
        )

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], Greeting]
    ) -> None:
        if not all(isinstance(each, Greeting) for each in metadata.values()):
            raise kvlink.IncompatibleError(
                f"vLLM {releases.RELEASE} gives MultiConnector one handshake, which another "
                "connector has taken: leave that one out, or upgrade vLLM"
            )
        self._server.greeted(greetings := [metadata[rank] for rank in sorted(metadata)])
        if self._reuse or not self._options.stores:  # vLLM shakes hands again at each wake
            return
        config, known = self._vllm_config, (self._server, self._groups, greetings[0].labels)
        if why := naming.obstacle(config, *known):
            log.warning("kvlink does not use the store, since %s", why)
        else:
            self._reuse = Reuse(config, self._kv_cache_manager, self._options, *known, self._stats)

    def on_new_request(self, request: Any) -> None:
        if request.lora_request:  # so that we notice when it is replaced
            self._server.loras.look(request.lora_request)
        params = request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}
        ours = self._kv_transfer_config
        if params.get("do_remote_prefill") and ours.is_kv_consumer:
            self._consumer.arrive(request, self._orders)
        elif params.get("do_remote_decode") and ours.is_kv_producer:
            self._producer.arrive(request)
        elif params.get("do_remote_prefill") or params.get("do_remote_decode"):
            self._stats.recompute(request.request_id, "wrong_role", f"we are a {ours.kv_role}")
        if self._reuse:
            self._reuse.arrive(request, self._consumer.ticket_of(request.request_id))

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        count = self._source(request).match(request.request_id, num_computed_tokens)
        return count, bool(count)

    def _source(self, request: Any) -> Consumer | Loads:
        if self._reuse and request.request_id in self._reuse.loads:
            return self._reuse.loads
        return self._consumer

    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        pulled = self._source(request) is self._consumer
        tier = CacheHitSource.P2P if pulled else CacheHitSource.HOST
        return {tier: num_external_tokens} if num_external_tokens else {}

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """None, so that vLLM still zeroes new blocks: a pull may not fill its last one."""
        return ()

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._source(request).allocated(request, blocks, num_external_tokens, self._orders)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        orders, self._orders = self._orders, Orders()
        self._producer.step(scheduler_output.num_scheduled_tokens, orders)
        if self._reuse:
            self._reuse.step(scheduler_output, orders)
        return orders

    def has_pending_push_work(self) -> bool:
        orders, saving = self._orders, self._reuse and self._reuse.saves.busy
        return bool(orders.keep or orders.release or orders.withdraw or orders.pulled or saving)

    def update_connector_output(self, connector_output: Any) -> None:
        if report := connector_output.kv_connector_worker_meta:
            self._producer.unpublished(report.unpublished, self._orders)
        if self._reuse:
            self._reuse.update(report, connector_output.finished_recving or ())
        for id in connector_output.finished_sending or ():
            self._producer.returned(id)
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
        if self._reuse:
            self._reuse.finish(request, self._orders)
        return self._producer.finish(request, block_ids, self._orders)

    def reset_cache(self) -> bool:
        """vLLM calls it also when blocks were in use, and it could not clear its own cache."""
        self._producer.reset(self._orders)
        self._consumer.reset(self._orders)
        return True

    def _distrust_weights(self, *, emptied: bool) -> bool:
        """After any try to clear the prefix cache. vLLM tells connectors of only some of them."""
        self._server.reset(emptied=emptied)
        if self._reuse:
            self._reuse.reset(emptied=emptied)
        return emptied

    # In a worker

    def register_kv_caches(self, kv_caches: Tensors) -> None:
        """vLLM calls it again if it resizes the cache after its warm-up."""
        _require_one_ticket()
        config, tp, pp = self._vllm_config, distributed.get_tp_group(), distributed.get_pp_group()
        dp_rank = config.parallel_config.data_parallel_index
        rank = workers.Rank(
            tp.rank_in_group, tp.world_size, pp.rank_in_group, pp.world_size, dp_rank
        )

        def stages(survey: Survey) -> Stages:
            found = [ours := survey.kinds(kv_caches)] * rank.pp_size
            if rank.pp_size > 1:
                torch.distributed.all_gather_object(found, ours, group=pp.cpu_group)
            return found

        if self._worker:
            self._worker.sleep()
            self._worker.close()
        if self._node is None:
            role = _ROLES[self._kv_transfer_config.kv_role]
            self._node = workers.start(rank, role, os.environ.get("VLLM_HOST_IP"), log)
        survey = Survey(config, self._kv_cache_config, rank, self._options.split_kv)
        self._worker = Worker(self._node, survey, kv_caches, self._options, stages)

    def unregister_kv_caches(self) -> None:
        if self._worker:
            self._worker.sleep()

    def restore_kv_caches(self) -> None:
        if self._worker:
            self._worker.wake()

    def get_handshake_metadata(self) -> Greeting | None:
        return self._worker.greeting if self._worker else None

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.begin(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._worker:
            self._worker.pull(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is not scheduled until its pull has ended."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """KV is read where it lies."""

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.publish()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.results() if self._worker else KVConnectorTransferResults()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.report() if self._worker else None

    def shutdown(self) -> None:
        if self._reuse:
            self._reuse.close()
        if self._worker:
            self._worker.close()
        if self._node:
            self._node.close()


def _require_one_ticket() -> None:
    """Whatever their roles, two of them would take up one request, and vLLM would end."""
    children = getattr(kv_transfer.get_kv_transfer_group(), "_connectors", ())
    names = [name for each in children if _GIVES_TICKETS.search(name := type(each).__name__)]
    if len(names) > 1:
        raise kvlink.IncompatibleError(
            f"{' and '.join(names)} would both read kv_transfer_params: leave one of them out"
        )
