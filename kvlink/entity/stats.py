"""The transfers of one link, in figures."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Stats:
    count: int = 0
    failed: int = 0
    nbytes: int = 0
    seconds: float = 0.0
    least_s: float = math.inf
    most_s: float = 0.0

    def add(self, nbytes: int, seconds: float) -> None:
        self.count += 1
        self.nbytes += nbytes
        self.seconds += seconds
        self.least_s, self.most_s = min(self.least_s, seconds), max(self.most_s, seconds)

    def status(self) -> dict[str, Any]:
        times = (self.least_s, self.seconds / self.count, self.most_s) if self.count else [None] * 3
        counts = {"count": self.count, "failed": self.failed, "bytes": self.nbytes}
        return counts | dict(zip(("min_s", "mean_s", "max_s"), times, strict=True))
