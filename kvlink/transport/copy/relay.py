"""A stream through a buffer, a chunk at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from kvlink.cache.memory.host import view
from kvlink.cache.runs import BatchCursor, Runs
from kvlink.transport.base import CancelCheck

Buffer = NDArray[np.uint8]
Wait = Callable[[], None] | None  # for work that goes on after its call returned

LONG_RUN_BYTES = 256 << 10  # worth a request of its own, to a copy engine or a fabric
_HOST_CHUNK_BYTES = 1 << 20  # stays in the processor's cache between its two copies


class Source(ABC):
    chunk_bytes: int | None = None  # that a device takes at once; None: it is done as it returns

    @abstractmethod
    def fill(self, buffer: Buffer) -> Wait:
        """With the stream's next bytes."""

    def stop(self) -> None:  # noqa: B027
        """Return once nothing touches the memory or the buffers."""


class End(Source):
    @abstractmethod
    def empty(self, buffer: Buffer) -> Wait:
        """Take the stream's next bytes."""


class HostEnd(End):
    def __init__(self, runs: Runs) -> None:
        self._bases, self._cursor = runs.bases, BatchCursor(runs)

    def fill(self, buffer: Buffer) -> Wait:
        for rows, offsets, packed in self._rows(buffer):
            run = rows.itemsize
            whole = offsets // run
            if (whole * run == offsets).all():  # then `take` can skip indexing's temporary
                rows[::run].take(whole, 0, packed, "clip")
            else:
                packed[:] = rows[offsets]
        return None

    def empty(self, buffer: Buffer) -> Wait:
        for rows, offsets, packed in self._rows(buffer):
            rows[offsets] = packed
        return None

    def _rows(self, buffer: Buffer) -> Iterator[tuple[Buffer, ...]]:
        at = 0
        for entry, tensor, offsets, run in self._cursor.take(len(buffer)):
            # Row i is the run that starts at byte i, so that offsets index it as they are.
            rows = view(int(self._bases[entry, tensor]), (int(offsets.max()) + 1,), (1,), run)
            stop = at + run * len(offsets)
            yield rows, offsets, buffer[at:stop].view(rows.dtype)  # type: ignore[misc]
            at = stop


def relay(source: Source, target: End, nbytes: int, buffer: Buffer, check: CancelCheck) -> None:
    """A device works on one half of `buffer` while the other half is filled or emptied."""
    chunks = [end.chunk_bytes for end in (source, target) if end.chunk_bytes]
    step = min(chunks, default=min(len(buffer), _HOST_CHUNK_BYTES))
    emptied: list[Wait] = [None] * (2 if chunks else 1)
    filling: tuple[Callable[[], None], int, Buffer] | None = None
    try:
        for count, done in enumerate(range(0, nbytes, step)):
            check()
            turn = count % len(emptied)
            if wait := emptied[turn]:
                wait()
            half = buffer[turn * step :][: min(step, nbytes - done)]
            filled = source.fill(half)
            if filling is not None:
                filling[0]()
                emptied[filling[1]] = target.empty(filling[2])
            if filled is None:
                emptied[turn] = target.empty(half)
            else:
                filling = filled, turn, half
        if filling is not None:
            filling[0]()
            target.empty(filling[2])
    finally:
        try:
            source.stop()
        finally:
            target.stop()
