"""One daemon's Prometheus metrics. Each label takes its values from a fixed set in our code."""

from collections import Counter as Tally
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kvlink.cache import layout as layouts
from kvlink.daemon.core import Core
from kvlink.fsm.entity import State

_BUCKETS_S = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_DIRECTIONS = {
    "pull": "received",
    "push": "sent",
    "served_pull": "sent",
    "served_push": "received",
    "copy": "copied",
    "expect": None,  # its bytes are those of the pushes that were served
}
_TIMES = {
    "seconds": "from their start to their end",
    "queue_s": "in line for a connection or a thread",
    "wait_s": "waiting for a peer, a key or a layer",
    "wire_s": "moving bytes",
}


class Counters:
    """Counts as things end."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._transfers = Counter(
            "kvlink_transfers", "Transfers that ended.", ("operation", "outcome"), registry=registry
        )
        self._bytes = Counter(
            "kvlink_bytes", "KV that has landed.", ("direction", "transport"), registry=registry
        )
        self._leases = Counter(
            "kvlink_leases_ended", "Leases that ended.", ("outcome",), registry=registry
        )
        self._times = {
            field: Histogram(
                f"kvlink_transfer_{field.replace('_s', '_seconds')}",
                f"The time of transfers that succeeded, {meaning}.",
                ("operation",),
                buckets=(*_BUCKETS_S, 10, 30),
                registry=registry,
            )
            for field, meaning in _TIMES.items()
        }
        for operation in _DIRECTIONS:  # a rate needs the zero before the first
            self._transfers.labels(operation, "ok")
        for outcome in ("pulled", "released", "expired"):
            self._leases.labels(outcome)
        ProcessCollector(registry=registry)

    def record(self, kind: str, fields: Mapping[str, Any]) -> None:
        if kind == "transfer.ended":
            self._transfer_ended(fields)
        elif kind == "key.ended":
            self._leases.labels(fields["outcome"]).inc()

    def _transfer_ended(self, fields: Mapping[str, Any]) -> None:
        operation = fields["operation"]
        self._transfers.labels(operation, fields["outcome"]).inc()
        if fields["bytes"] and (direction := _DIRECTIONS[operation]):
            self._bytes.labels(direction, fields["transport"]).inc(fields["bytes"])
        if fields["outcome"] == "ok":
            for field, histogram in self._times.items():
                if field in fields:
                    histogram.labels(operation).observe(fields[field])


class Gauges(Collector):
    """Reads the core when it is scraped."""

    def __init__(self, core: Core) -> None:
        self._core = core

    def collect(self) -> Iterator[Metric]:
        core = self._core
        with core.runtime.lock:  # copies only: the counting is done outside
            keys, caches = list(core.keys.live.values()), list(core.caches.caches.values())
            entities = [*core.server.strangers, *(e for link in core.links for e in link.entities)]
            ours, theirs = list(core.links.outbound.values()), len(core.links.inbound)
            errors, running = dict(core.monitor.errors), core.running
        states = Tally({state.group: 0 for state in State})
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

        kinds = Tally(dict.fromkeys(("lease", "prefix", "expect"), 0))
        kinds.update(key.kind for key in keys)
        memory = Tally({"cpu": 0})
        for cache in caches:
            memory[cache.device] += layouts.nbytes(cache.layout)
        yield _gauge("keys", "Live keys.", "kind", kinds)
        yield _gauge("cache_bytes", "The size of the caches.", "device", memory)
        yield GaugeMetricFamily("kvlink_caches", "Caches.", len(caches))


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(f"kvlink_{name}", meaning, labels=(label,))
    for value, count in values.items():
        family.add_metric((value,), count)
    return family
