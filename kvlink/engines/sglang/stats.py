"""The back end's metrics, which SGLang's /metrics sums over a server's workers."""

import itertools
import logging

from prometheus_client import CollectorRegistry, Counter, Histogram

from kvlink.errors import KVLinkError, typed
from kvlink.types import TransferResult

log = logging.getLogger("sglang.kvlink")

_OPERATIONS = {"prefill": ("bootstrap", "push"), "decode": ("bootstrap", "expect")}
_BUCKETS_S = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30]


class Stats:
    def __init__(self, role: str, labels: dict[str, str]) -> None:
        # With --enable-metrics their values lie in files that SGLang collects, in any registry.
        self.registry, self._labels = CollectorRegistry(), tuple(labels.values())
        self._seconds = Histogram(
            "sglang:kvlink_push_seconds",
            "How long each worker's pushes took.",
            labels,
            buckets=_BUCKETS_S,
            registry=self.registry,
        ).labels(*self._labels)
        self._bytes = Counter(
            "sglang:kvlink_push_bytes",
            "Bytes that workers have pushed.",
            labels,
            registry=self.registry,
        ).labels(*self._labels)
        self._failures = Counter(
            "sglang:kvlink_failures",
            "Hand-overs that failed, counted by each worker that found the cause.",
            [*labels, "operation", "reason"],
            registry=self.registry,
        )
        for operation, error in itertools.product(_OPERATIONS[role], KVLinkError.__subclasses__()):
            self._failures.labels(*self._labels, operation, error.__name__)  # to start at zero

    def pushed(self, moved: TransferResult) -> None:
        self._seconds.observe(moved.seconds)
        self._bytes.inc(moved.nbytes)

    def failure(self, operation: str, error: Exception) -> str:
        """Returns the reason for SGLang, which logs it with the request's id."""
        if not isinstance(error, KVLinkError):
            log.error("a hand-over failed unexpectedly", exc_info=error)
        name = type(error := typed(error)).__name__
        self._failures.labels(*self._labels, operation, name).inc()
        return f"kvlink's {operation} failed: {name}: {error}"
