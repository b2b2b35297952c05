"""Two walks of one stream as pairs of runs, in windows that a library takes at once."""

from collections.abc import Iterator

import numpy as np

from kvlink.cache.window import Ints

WINDOW_RUNS = 512  # Mooncake queues 1,024 for a peer, and refuses more
WINDOW_BYTES = 16 << 20  # a cancel waits for one window


def windows(theirs: Iterator[Ints], ours: Iterator[Ints]) -> Iterator[Ints]:
    """Rows of (their address, our address, length), from two streams of (address, length)."""
    a, b = next(theirs, None), next(ours, None)
    while a is not None and b is not None:
        a_ends, b_ends = (side[:WINDOW_RUNS, 1].cumsum() for side in (a, b))
        stop = min(a_ends[-1], b_ends[-1], WINDOW_BYTES)
        ends = np.union1d(a_ends, b_ends)
        ends = np.append(ends[ends < stop], stop)[:WINDOW_RUNS]
        lengths = np.diff(ends, prepend=0)
        starts = ends - lengths
        yield np.stack([_at(a, a_ends, starts), _at(b, b_ends, starts), lengths], axis=1)
        a, b = _rest(a, a_ends, ends[-1], theirs), _rest(b, b_ends, ends[-1], ours)


def _at(runs: Ints, ends: Ints, offsets: Ints) -> Ints:
    index = ends.searchsorted(offsets, "right")
    addresses: Ints = runs[index, 0] + runs[index, 1] - (ends[index] - offsets)
    return addresses


def _rest(runs: Ints, ends: Ints, taken: int, more: Iterator[Ints]) -> Ints | None:
    whole = int(ends.searchsorted(taken, "right"))
    if whole == len(runs):
        return next(more, None)
    part = taken - (ends[whole - 1] if whole else 0)
    runs[whole] += (part, -part)
    return runs[whole:]
