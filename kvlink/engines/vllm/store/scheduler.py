"""All that a scheduler does with its stores."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from kvlink.engines import workers
from kvlink.engines.vllm import identity
from kvlink.engines.vllm.groups import Groups
from kvlink.engines.vllm.messages import Label, Orders, Report, Ticket
from kvlink.engines.vllm.options import Options
from kvlink.engines.vllm.stats import Stats
from kvlink.engines.vllm.store.loads import Loads
from kvlink.engines.vllm.store.naming import Naming
from kvlink.engines.vllm.store.saves import Saves
from kvlink.engines.vllm.store.stores import Stores

log = logging.getLogger("vllm.kvlink")


class Reuse:
    def __init__(
        self, vllm_config: Any, kv_cache_manager: Any, options: Options, server: identity.Server,
        groups: Groups, labels: Sequence[Label], stats: Stats,
    ) -> None:  # fmt: skip
        self._server, self._naming = server, Naming(vllm_config, server, labels)
        self._stores = stores = Stores(options.stores, workers.load(log), options.lease_s, stats)
        self.loads = Loads(stores, groups, kv_cache_manager)
        self.saves = Saves(stores, self._naming, groups, kv_cache_manager, len(server.peers), stats)

    def arrive(self, request: Any, ticket: Ticket | None) -> None:
        self._stores.probe()
        if ticket and not self._server.vouches(request, ticket):
            self._naming.doubt()
        if (name := self._naming.name(request)) is None:
            return
        self.saves.arrive(name)
        if ticket is None:
            self.loads.arrive(name)

    def step(self, scheduler_output: Any, orders: Orders) -> None:
        self._stores.poll()
        self.saves.step(scheduler_output.num_scheduled_tokens, orders)

    def update(self, report: Report | None, received: Iterable[str]) -> None:
        if report:
            self.saves.ended(report.saved)
            self.loads.failed(report.unloaded)
            if not all(succeeded for _, succeeded in report.saved):
                self._stores.probe(first=True)
        for id in received:
            self.loads.loaded(id)

    def finish(self, request: Any, orders: Orders) -> None:
        self.loads.finish(request.request_id, orders)
        self.saves.finish(request, orders)

    def reset(self, *, emptied: bool) -> None:
        log.info("the weights may have changed, so kvlink shares no more KV through the store")
        self._naming.reset(emptied=emptied)
        self.loads.reset()
        self.saves.reset()

    def close(self) -> None:
        self._stores.close()
