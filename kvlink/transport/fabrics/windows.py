"""The two sides of one stream as pairs of runs, in windows that a library takes at once."""

from collections.abc import Iterator

import numpy as np

from kvlink.types import Ints

WINDOW_RUNS = 512  # Mooncake queues 1,024 for a peer, and refuses more
WINDOW_BYTES = 16 << 20  # a cancel waits for one window


class Cursor:
    """What is left of a stream of (address, length) arrays. It changes them as it goes."""

    def __init__(self, vectors: Iterator[Ints]) -> None:
        self._more, self._runs = vectors, np.empty((0, 2), np.int64)

    def ends(self) -> Ints:
        """Where each of the next runs ends in the stream. Empty at its end."""
        if not len(self._runs):
            self._runs = next(self._more, self._runs)
        return self._runs[:WINDOW_RUNS, 1].cumsum()

    def take(self, own_ends: Ints, starts: Ints, stop: int) -> Ints:
        """The addresses at these offsets. The stream moves on to `stop`."""
        runs, index = self._runs, own_ends.searchsorted(starts, "right")
        addresses: Ints = runs[index, 0] + runs[index, 1] - (own_ends[index] - starts)
        whole = int(own_ends.searchsorted(stop, "right"))
        part = stop - (own_ends[whole - 1] if whole else 0)
        self._runs = runs[whole:]
        self._runs[:1] += (part, -part)
        return addresses


def windows(theirs: Cursor, ours: Cursor) -> Iterator[Ints]:
    """Rows of (their address, our address, length), until either stream ends."""
    while len(a := theirs.ends()) and len(b := ours.ends()):
        stop = min(a[-1], b[-1], WINDOW_BYTES)
        ends = np.union1d(a, b)
        ends = np.append(ends[ends < stop], stop)[:WINDOW_RUNS]
        lengths = np.diff(ends, prepend=0)
        starts, stop = ends - lengths, ends[-1]
        yield np.stack([theirs.take(a, starts, stop), ours.take(b, starts, stop), lengths], axis=1)
