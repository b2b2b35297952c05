"""Transfer statistics, for vLLM's log and its Prometheus metrics. Each process counts its own."""

import itertools
import logging
import statistics
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvlink.errors import KVLinkError, printable

log = logging.getLogger("vllm.kvlink")

REASONS = (
    *("no_ticket", "used_ticket", "other_prompt", "loopback_ticket"),
    *("other_weights", "other_lora", "other_scales"),
    *("not_transferable", "unpublished", "cache_reset", "wrong_role"),
)
_OPERATIONS = ("publish", "pull", "renew", "release", "match", "load", "save")
_COUNTERS = {
    "pull_bytes": "Bytes of KV that workers have pulled.",
    "failed_pulls": "Pulls that failed, counted by each worker.",
    "expired_leases": "Leases that nobody pulled or released in time, counted by each worker.",
}
_STORE_COUNTERS = {
    "load_bytes": "Bytes of KV that workers have loaded from stores.",
    "save_bytes": "Bytes of KV that workers have saved in a store.",
    "unsaved_tokens": "Tokens that were not saved, because earlier saves held too many blocks.",
}
_BUCKETS_S = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30]


class Stats(KVConnectorStats):
    """`data` has a list of observations under each name. Labels follow a name, after dots."""

    data: dict[str, list[float]]

    def record(self, **observed: float) -> None:
        for name, value in observed.items():
            self.data.setdefault(name, []).append(value)

    def recompute(self, id: str, reason: str, why: str = "") -> None:
        """The decoder computes this request's prompt. `why` is for what should not happen."""
        self.record(**{f"recomputes.{reason}": 1})
        said = f"{reason}: {printable(why)}" if why else reason
        level = logging.WARNING if why else logging.DEBUG
        log.log(level, "the decoder computes the prompt of request %r (%s)", id, said)

    def failure(self, operation: str, what: str, error: Exception) -> None:
        reason = type(error).__name__
        self.record(**{f"failures.{operation}.{reason}": 1})
        bug = None if isinstance(error, KVLinkError) else error
        said = printable(str(error))
        log.error("cannot %s %s: %s: %s", operation, what, reason, said, exc_info=bug)

    def store_answered(self, address: str, error: str | None, before: str | None) -> None:
        """The log has only the changes."""
        if error:
            self.record(**{f"failures.match.{error}": 1})
        if error and error != before:
            log.warning("the store at %s gives no answer (%s), so it has no hits", address, error)
        elif before and not error:
            log.info("the store at %s answers again", address)

    def take(self) -> "Stats | None":
        data, self.data = self.data, {}
        return Stats(data) if data else None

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
        summary |= {name: sum(self.data[name]) for name in _STORE_COUNTERS if name in self.data}
        summary |= {name: len(each) for name, each in self.data.items() if "." in name}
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
            for name, text in (_COUNTERS | _STORE_COUNTERS).items()
        }
        self._by_reason = {
            "recomputes": self._counter_cls(
                name="vllm:kvlink_recomputes",
                documentation="Requests whose prompt the decoder computes without trying a pull.",
                labelnames=[*self._labelnames, "reason"],
            ),
            "failures": self._counter_cls(
                name="vllm:kvlink_failures",
                documentation="Calls of kvlink that failed, counted by each worker.",
                labelnames=[*self._labelnames, "operation", "reason"],
            ),
        }
        for labels in self.per_engine_labelvalues.values():  # so that they start at zero
            for metric in (self._seconds, *self._counters.values()):
                metric.labels(*labels)
            for reason in REASONS:
                self._by_reason["recomputes"].labels(*labels, reason)
            for operation, error in itertools.product(_OPERATIONS, KVLinkError.__subclasses__()):
                self._by_reason["failures"].labels(*labels, operation, error.__name__)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        labels = self.per_engine_labelvalues[engine_idx]
        for seconds in transfer_stats_data.get("pull_seconds", ()):
            self._seconds.labels(*labels).observe(seconds)
        for name, counter in self._counters.items():
            counter.labels(*labels).inc(sum(transfer_stats_data.get(name, ())))
        for name, each in transfer_stats_data.items():
            counted, *more = name.split(".")
            if more:
                self._by_reason[counted].labels(*labels, *more).inc(len(each))
