"""Deadlines. Nothing here reads a clock, so tests jump instead of sleeping."""

import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class Timer:
    action: Callable[[], None] | None


class Timers:
    """A heap of actions. `wake` is called when one becomes due sooner than `next_due` last said."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._heap: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._cancelled = 0
        self._promised = math.inf
        self._urgent: tuple[float, Callable[[], None]] = math.inf, wake

    def urgently_at(self, when: float, action: Callable[[], None]) -> None:
        """The one action that goes before all others that are due, however many they are."""
        self._urgent = when, action
        if when < self._promised:
            self._wake()

    def at(self, when: float, action: Callable[[], None]) -> Timer:
        timer = Timer(action)
        heapq.heappush(self._heap, (when, next(self._order), timer))
        if when < self._promised:
            self._promised = when
            self._wake()
        return timer

    def cancel(self, timer: Timer) -> None:
        if timer.action is None:
            return
        timer.action = None
        self._cancelled += 1
        if self._cancelled > 256 and 2 * self._cancelled > len(self._heap):
            self._heap = [entry for entry in self._heap if entry[2].action is not None]
            heapq.heapify(self._heap)
            self._cancelled = 0

    def pop_due(self, now: float) -> Callable[[], None] | None:
        """The earliest action that is due, taken off the heap."""
        if self.next_due() > now or self._promised == math.inf:
            return None
        if self._urgent[0] <= now and self._urgent[0] != math.inf:
            urgent, self._urgent = self._urgent[1], (math.inf, self._wake)
            return urgent
        timer = heapq.heappop(self._heap)[2]
        action, timer.action = timer.action, None
        return action

    def next_due(self) -> float:
        while self._heap and self._heap[0][2].action is None:
            heapq.heappop(self._heap)
            self._cancelled -= 1
        self._promised = min(self._urgent[0], self._heap[0][0] if self._heap else math.inf)
        return self._promised
