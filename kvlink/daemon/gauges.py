"""The metrics that are read from the core when it is scraped. `monitoring/` has the counters."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kvlink.cache import layout as layouts
from kvlink.daemon.core import Core
from kvlink.fsm.entity import State
from kvlink.store.index import COUNTS


class Gauges(Collector):
    def __init__(self, core: Core) -> None:
        self._core = core

    def collect(self) -> Iterator[Metric]:
        core = self._core
        with core.runtime.lock:  # copies only: the counting is done outside
            keys, caches = list(core.keys.live.values()), list(core.caches.caches.values())
            entities = [*core.server.strangers, *(e for link in core.links for e in link.entities)]
            ours, theirs = list(core.links.outbound.values()), len(core.links.inbound)
            errors, running = dict(core.monitor.errors), core.running
            store = core.store.index.status() if core.store else None
        states = Counter({state.group: 0 for state in State})
        states.update(entity.state.group for entity in entities)
        yield _gauge("entities", "Connections, by their state.", "state", states)

        up = sum(link.is_up() for link in ours)
        links = GaugeMetricFamily("kvlink_links", "Links.", labels=("direction", "state"))
        links.add_metric(("out", "up"), up)
        links.add_metric(("out", "down"), len(ours) - up)
        links.add_metric(("in", "up"), theirs)
        yield links

        counts = CounterMetricFamily("kvlink_errors", "Errors of any request.", labels=("kind",))
        for kind, count in errors.items():
            counts.add_metric((kind,), count)
        yield counts

        queued = sum(link.queued for link in ours)
        yield GaugeMetricFamily("kvlink_running", "Our pulls, pushes and copies now.", running)
        yield GaugeMetricFamily("kvlink_queued", "Exchanges in line for a connection.", queued)
        yield GaugeMetricFamily(
            "kvlink_staging_bytes", "Staging buffers.", core.paths.staging_bytes
        )
        yield GaugeMetricFamily("kvlink_healthy", "1 while /healthz says ok.", core.healthy())

        kinds = Counter(dict.fromkeys(("lease", "prefix", "expect"), 0))
        kinds.update(key.kind for key in keys)
        memory = Counter({"cpu": 0})
        for cache in caches:
            memory[cache.device] += layouts.nbytes(cache.layout)
        yield _gauge("keys", "Live keys.", "kind", kinds)
        yield _gauge("cache_bytes", "The size of the caches.", "device", memory)
        yield GaugeMetricFamily("kvlink_caches", "Caches.", len(caches))
        if store is not None:
            yield from _store(store)


def _store(state: Mapping[str, Any]) -> Iterator[Metric]:
    for name, meaning in COUNTS.items():
        yield CounterMetricFamily(f"kvlink_store_{name}", meaning, state[name])
    tiers = {name: state[name] for name in ("memory", "disk") if state[name]}
    for field, meaning in (("bytes", "Bounds."), ("used_bytes", "Use."), ("chunks", "Chunks.")):
        yield _gauge(f"store_{field}", meaning, "tier", {n: t[field] for n, t in tiers.items()})


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(f"kvlink_{name}", meaning, labels=(label,))
    for value, count in values.items():
        family.add_metric((value,), count)
    return family
