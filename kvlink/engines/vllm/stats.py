"""Transfer statistics, for vLLM's log and its Prometheus metrics. Each worker counts its own."""

import statistics
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

_COUNTERS = {
    "pull_bytes": "Bytes of KV that workers have pulled.",
    "failed_pulls": "Pulls that failed, counted by each worker.",
    "expired_leases": "Leases that nobody pulled or released in time, counted by each worker.",
}
_BUCKETS_S = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30]


class Stats(KVConnectorStats):
    """`data` has a list of observations under each name."""

    data: dict[str, list[float]]

    def record(self, **observed: float) -> None:
        for name, value in observed.items():
            self.data.setdefault(name, []).append(value)

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> Self:
        for name, values in other.data.items():
            self.data.setdefault(name, []).extend(values)
        return self

    def reduce(self) -> dict[str, float]:
        seconds = self.data.get("pull_seconds", [])
        summary: dict[str, float] = {"pulls": len(seconds)}
        summary |= {name: sum(self.data.get(name, ())) for name in _COUNTERS}
        if seconds:
            summary["mean_ms"] = round(1e3 * statistics.fmean(seconds), 2)
            summary["max_ms"] = round(1e3 * max(seconds), 2)
        return summary


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._seconds = self._histogram_cls(
            name="vllm:kvlink_pull_seconds",
            documentation="How long each worker's pulls took.",
            labelnames=self._labelnames,
            buckets=_BUCKETS_S,
        )
        self._counters = {
            name: self._counter_cls(
                name=f"vllm:kvlink_{name}", documentation=text, labelnames=self._labelnames
            )
            for name, text in _COUNTERS.items()
        }
        for labels in self.per_engine_labelvalues.values():  # so that they start at zero
            for metric in (self._seconds, *self._counters.values()):
                metric.labels(*labels)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        labels = self.per_engine_labelvalues[engine_idx]
        for seconds in transfer_stats_data.get("pull_seconds", ()):
            self._seconds.labels(*labels).observe(seconds)
        for name, counter in self._counters.items():
            counter.labels(*labels).inc(sum(transfer_stats_data.get(name, ())))
