"""Jobs in line for a link's connections."""

import heapq
import itertools
from collections import OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")


class Queue(Generic[T]):
    """Takes the oldest job and the shortest transfer's in turn, so that neither starves."""

    def __init__(self, single: bool = False) -> None:
        """`single`: its jobs run one at a time."""
        self._single = single
        self.jobs: OrderedDict[T, None] = OrderedDict()
        self.running = 0
        self._by_size: list[tuple[int, int, T]] = []  # some have left `jobs`
        self._order, self._oldest_next = itertools.count(), False

    def room(self, most: int) -> int:
        """How many of its jobs could start now, if `most` may run at once."""
        return min(len(self.jobs), (1 if self._single else most) - self.running)

    def add(self, job: T, size: int) -> None:
        if len(self._by_size) >= 2 * len(self.jobs):
            self._by_size = sorted(entry for entry in self._by_size if entry[2] in self.jobs)
        self.jobs[job] = None
        heapq.heappush(self._by_size, (size, next(self._order), job))

    def take(self) -> T:
        self._oldest_next = not self._oldest_next
        job = next(iter(self.jobs)) if self._oldest_next else None
        while job is None or job not in self.jobs:
            job = heapq.heappop(self._by_size)[2]
        self.remove(job)
        return job

    def remove(self, job: T) -> None:
        self.jobs.pop(job, None)
        if not self.jobs:
            self._by_size.clear()  # a job keeps its transfer's caches
