"""What a pull, a push and a copy have in common: holds on our caches, layers, and the result."""

from collections.abc import Iterable, Sequence

from kvlink.cache.plan import Move
from kvlink.cache.progress import Coverage, Gate, Stopwatch
from kvlink.cache.region import LocalRegion, by_id
from kvlink.entity.context import Context
from kvlink.entity.operation import Operation, Reply
from kvlink.errors import InvalidRequestError, KVLinkError
from kvlink.types import Region, TokenRange, TransferResult

Task = tuple[int, Move]  # with the index of its region


class Transfer(Operation):
    kind: str
    key: str | None = None  # the peer's
    traceparent: str | None = None
    key_traceparent: str | None = None

    def __init__(self, context: Context, timeout_s: float, reply: Reply, *, shut: bool) -> None:
        super().__init__(context, timeout_s, reply)
        self.gate, self.coverage = Gate(shut=shut), Coverage()
        self.nbytes, self.meta = 0, b""
        self.tokens: int | None = None
        self.paths: set[str] = set()
        self.stopwatch = Stopwatch()

    def hold(self, places: Sequence[Region]) -> list[LocalRegion]:
        sides = [by_id(self.context.caches, place) for place in places]
        self.holds += [side.cache.hold(self.fail) for side in sides]
        return sides

    def count_tokens(self, side: LocalRegion, span: TokenRange) -> None:
        self.tokens = None if side.cache.layout.block_size is None else span[1] - span[0]

    def open(self, layers: Iterable[int] | None) -> None:
        """These of our layers, or all, may now be touched."""
        self.gate.open(layers)
        if not self.outcome:
            self.guarded(self.advance)

    def advance(self) -> None:
        """Start whatever can start."""
        raise NotImplementedError

    def transport(self) -> str:
        raise NotImplementedError

    def result(self) -> TransferResult:
        now, paths = self.context.now(), tuple(sorted(self.paths))
        seconds, split = now - self.started, self.stopwatch.split(self.started, now)
        return TransferResult(
            self.nbytes, self.tokens, seconds, self.transport(), self.meta, paths, *split
        )

    def finish(self, error: KVLinkError | None) -> None:
        self.coverage.end(error)
        self.context.observer.transfer_ended(self, error)


def require_pairs(sources: Sequence[Region], targets: Sequence[Region]) -> None:
    if not sources or len(sources) != len(targets):
        raise InvalidRequestError(
            f"regions pair by position, but there are {len(sources)} sources "
            f"and {len(targets)} destinations"
        )
