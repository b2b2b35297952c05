"""Deadlines. Nothing here reads a clock, so tests jump instead of sleeping."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from sortedcontainers import SortedList


@dataclass(slots=True, eq=False)
class Timer:
    when: float
    order: int
    action: Callable[[], None] | None


class Timers:
    """`wake` is called when an action becomes due sooner than `next_due` last said.

    A heap would have to sweep out cancelled ones all at once, and a plain list would move all the
    others for each one that goes.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._sorted: SortedList[tuple[float, int, Timer]] = SortedList()
        self._order = itertools.count()
        self._promised = math.inf
        self._urgent: tuple[float, Callable[[], None]] = math.inf, wake

    def urgently_at(self, when: float, action: Callable[[], None]) -> None:
        """The one action that goes before all others that are due, however many they are."""
        self._urgent = when, action
        if when < self._promised:
            self._wake()

    def at(self, when: float, action: Callable[[], None]) -> Timer:
        timer = Timer(when, next(self._order), action)
        self._sorted.add((when, timer.order, timer))
        if when < self._promised:
            self._promised = when
            self._wake()
        return timer

    def cancel(self, timer: Timer) -> None:
        if timer.action is not None:
            timer.action = None
            self._sorted.remove((timer.when, timer.order, timer))

    def pop_due(self, now: float) -> Callable[[], None] | None:
        """The earliest action that is due, which is then forgotten."""
        if self.next_due() > now or self._promised == math.inf:
            return None
        if self._urgent[0] <= now and self._urgent[0] != math.inf:
            urgent, self._urgent = self._urgent[1], (math.inf, self._wake)
            return urgent
        timer = self._sorted.pop(0)[2]
        action, timer.action = timer.action, None
        return action

    def next_due(self) -> float:
        self._promised = min(self._urgent[0], self._sorted[0][0] if self._sorted else math.inf)
        return self._promised
