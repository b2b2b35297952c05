"""One daemon's Prometheus metrics. Each label takes its values from a fixed set in our code."""

from collections.abc import Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

_BUCKETS_S = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_DIRECTIONS = {
    "pull": "received",
    "push": "sent",
    "save": "sent",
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
