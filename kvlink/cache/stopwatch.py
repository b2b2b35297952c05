"""Where a transfer's time goes."""

from dataclasses import dataclass


@dataclass(slots=True)
class Stopwatch:
    """A moment is wire if any stripe moves, else queue if anything is in line, else wait."""

    _queued: int = 0
    _moving: int = 0
    _since: float = 0.0
    _queue_s: float = 0.0
    _wire_s: float = 0.0

    def change(self, now: float, queued: int, moving: int) -> None:
        """So many more, or fewer, are now in line and moving."""
        if self._moving:
            self._wire_s += now - self._since
        elif self._queued:
            self._queue_s += now - self._since
        self._since = now
        self._queued += queued
        self._moving += moving

    def split(self, started: float, now: float) -> tuple[float, float, float]:
        """Queue, wait and wire, which add up to `now - started`."""
        self.change(now, 0, 0)
        wait_s = now - started - self._queue_s - self._wire_s
        return self._queue_s, wait_s if wait_s > 0 else 0.0, self._wire_s
