"""The progress of a transfer: which layers may move, what has landed, and its account."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from kvlink.cache.layout import width
from kvlink.errors import BusyError, InvalidRequestError, KVLinkError
from kvlink.types import TokenRange, TransferResult
from kvlink.wire.peer import Layout, Slice

Waiter = Callable[[KVLinkError | None], None]

# As events and metrics name it. "served" ones are a peer's.
Kind = Literal["pull", "push", "copy", "save", "publish", "expect", "served_pull", "served_push"]

_MAX_WAITERS = 1 << 16


class Coverage:
    """Counts the head-tokens that each layer still needs, over all of a transfer's regions."""

    def __init__(self) -> None:
        self._counted: dict[int, int] = {}
        self._uncounted: list[tuple[Iterable[int], int]] = []  # most transfers never ask
        self._waiters: dict[int, list[Waiter]] = {}
        self._sealed, self._waiting = False, 0

    @property
    def _missing(self) -> dict[int, int]:
        while self._uncounted:
            layers, area = self._uncounted.pop()
            for layer in layers:
                self._counted[layer] = self._counted.get(layer, 0) + area
        return self._counted

    @property
    def complete(self) -> bool:
        return self._sealed and not any(self._missing.values())

    def need(self, layout: Layout, layers: Iterable[int], tokens: TokenRange) -> None:
        self._uncounted.append((layers, width(layout) * (tokens[1] - tokens[0])))

    def need_slice(self, slice: Slice) -> None:
        self._uncounted.append((slice.layers, slice.heads * slice.tokens))

    def await_need(self, layers: Iterable[int]) -> None:
        """These layers have a need of unknown size. They wait for it, and the others don't."""
        self._uncounted.append((layers, 1))

    def need_came(self, layers: Iterable[int]) -> None:
        self._uncounted.append((layers, -1))

    def seal(self) -> None:
        """Every need is known, or awaited."""
        self._sealed = True
        self._wake(list(self._waiters))

    def land(self, slice: Slice) -> None:
        self._uncounted.append((slice.layers, -slice.heads * slice.tokens))
        if self._waiters:
            self._wake(slice.layers)

    def wait(self, layer: int, waiter: Waiter) -> None:
        if self._waiting >= _MAX_WAITERS:
            raise BusyError(f"{_MAX_WAITERS} handles already wait for this transfer's layers")
        self._waiting += 1
        self._waiters.setdefault(layer, []).append(waiter)
        self._wake([layer])

    def _wake(self, layers: Iterable[int]) -> None:
        for layer in layers if self._sealed else ():
            if not self._missing.get(layer):
                unknown = InvalidRequestError(f"layer {layer} is not part of this transfer")
                for waiter in self._waiters.pop(layer, ()):
                    self._waiting -= 1
                    waiter(None if layer in self._missing else unknown)

    def end(self, error: KVLinkError | None) -> None:
        waiters, self._waiters = self._waiters, {}
        for waiter in (waiter for some in waiters.values() for waiter in some):
            waiter(error)


class Claims:
    """Slices of a destination's regions that each have one writer."""

    def __init__(self) -> None:
        self._slices: dict[tuple[int, int], list[Slice]] = {}

    def require_free(self, region: int, slice: Slice) -> None:
        for layer in slice.layers:
            for other in self._slices.get((region, layer), ()):
                if (
                    slice.head < other.head + other.heads
                    and other.head < slice.head + slice.heads
                    and slice.start < other.start + other.tokens
                    and other.start < slice.start + slice.tokens
                ):
                    raise InvalidRequestError(
                        f"tokens {slice.start}..{slice.start + slice.tokens} of layer {layer} "
                        "overlap what has already been pushed, or is being pushed"
                    )

    def add(self, region: int, slice: Slice) -> None:
        for layer in slice.layers:
            self._slices.setdefault((region, layer), []).append(slice)


class Gate:
    """Which of our layers may be touched. A sender opens it as it computes them."""

    def __init__(self, *, shut: bool) -> None:
        self.layers: set[int] | None = set() if shut else None  # None: all of them

    @property
    def is_open(self) -> bool:
        return self.layers is None

    def open(self, layers: Iterable[int] | None) -> None:
        if layers is None:
            self.layers = None
        elif self.layers is not None:
            self.layers.update(layers)


@dataclass(slots=True, eq=False)
class Account:
    """What one transfer has moved and where its time went: ours, a peer's or an expect's.

    A moment is wire if any stripe moves, else queue if anything is in line, else wait.
    """

    operation: Kind
    started: float
    key: str | None = None
    traceparent: str | None = None
    key_traceparent: str | None = None
    peers: Sequence[str] = ()
    transport: str = "none"
    nbytes: int = 0
    tokens: int | None = None
    meta: bytes = b""
    paths: tuple[str, ...] = ()
    seconds: float = 0.0  # up to its last change
    queue_s: float = 0.0
    wire_s: float = 0.0
    _queued: int = 0
    _moving: int = 0

    def change(self, now: float, queued: int = 0, moving: int = 0) -> None:
        """So many more, or fewer, are now in line and moving."""
        before, self.seconds = self.seconds, now - self.started
        if self._moving:
            self.wire_s += self.seconds - before
        elif self._queued:
            self.queue_s += self.seconds - before
        self._queued += queued
        self._moving += moving

    def landed(self, nbytes: int, path: str) -> None:
        self.nbytes += nbytes
        if path not in self.paths:
            self.paths = tuple(sorted((*self.paths, path)))

    def result(self) -> TransferResult:
        wait_s = max(0.0, self.seconds - self.queue_s - self.wire_s)
        moved = self.nbytes, self.tokens, self.seconds, self.transport, self.meta, self.paths
        return TransferResult(*moved, self.queue_s, wait_s, self.wire_s)
