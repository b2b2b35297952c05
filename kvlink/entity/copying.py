"""A copy within one daemon."""

import functools
from collections import deque
from collections.abc import Callable, Sequence

from kvlink.cache import plan as plans
from kvlink.cache.overlaps import require_apart
from kvlink.cache.region import LocalRegion
from kvlink.entity.context import Context
from kvlink.entity.transfer import Task, Transfer, require_pairs
from kvlink.errors import BusyError, KVLinkError, typed
from kvlink.types import Region


class Copier:
    """Runs the stripes of all copies, on a bounded number of threads."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._queue: deque[Callable[[], None]] = deque()
        self._threads = 0
        self.copies = 0

    def add(self, stripe: Callable[[], None]) -> None:
        self._queue.append(stripe)
        if self._threads < self._context.settings.stripes:
            self._threads += 1
            self._context.runtime.spawn(self._work)

    def _work(self) -> None:
        while True:
            with self._context.lock:
                if not self._queue:
                    self._threads -= 1
                    return
                stripe = self._queue.popleft()
            stripe()


class Copy(Transfer):
    kind, what = "copy", "the copy"
    _copier: Copier | None = None
    _running = _left = 0

    def begin(self, copier: Copier, sources: Sequence[Region], targets: Sequence[Region]) -> None:
        require_pairs(sources, targets)
        if copier.copies >= (most := self.context.settings.max_queued_transfers):
            raise BusyError(f"the daemon's copies are at max_queued_transfers ({most})")
        self._copier = copier
        copier.copies += 1
        self._sources, self._targets = self.hold(sources), self.hold(targets)
        self._tasks: list[Task] = []
        for index, pair in enumerate(zip(self._sources, self._targets, strict=True)):
            self._plan(index, *pair)
        self.coverage.seal()
        require_apart(
            [(index, self._targets[index], move.dst) for index, move in self._tasks],
            [(index, self._sources[index], move.src) for index, move in self._tasks],
        )
        self.advance()

    def _plan(self, index: int, source: LocalRegion, target: LocalRegion) -> None:
        source.cache.require_tag(target.cache.tag)
        plan = plans.gather((source.extent,), target.extent)
        source.check(plan.src_tokens, written=False)
        target.check(plan.dst_tokens, written=True)
        self.coverage.need(target.cache.layout, plan.dst_layers, plan.dst_tokens)
        self._tasks += [(index, move) for move in plan.moves]
        if index == 0:
            self.count_tokens(target, plan.dst_tokens)

    def advance(self) -> None:
        assert self._copier is not None
        if self.gate.layers is not None:
            return
        settings, tasks, self._tasks = self.context.settings, self._tasks, []
        for index, move in tasks:
            for stripe in move.split(settings.stripes if move.nbytes > settings.small_bytes else 1):
                self._left += 1
                self.stopwatch.change(self.context.now(), 1, 0)
                self._copier.add(functools.partial(self._copy, index, stripe))
        if not self._left:
            self.succeed(self.result())

    def transport(self) -> str:
        return "copy"

    def _copy(self, index: int, move: plans.Move) -> None:
        with self.context.lock:
            if self.outcome:
                return
            self._running += 1
            self.stopwatch.change(self.context.now(), -1, 1)
        error = None
        try:
            source, target = self._sources[index], self._targets[index]
            self.context.paths.copy(source.runs(move.src), target.runs(move.dst), self._check)
        except Exception as raised:
            error = typed(raised)
        with self.context.lock:
            self._running -= 1
            self.stopwatch.change(self.context.now(), 0, -1)
            if error is not None:
                self.fail(error)
            else:
                self.guarded(self._landed, move)

    def _landed(self, move: plans.Move) -> None:
        self._left -= 1
        self.nbytes += move.nbytes
        self.paths.add("copy")
        self.coverage.land(move.dst)
        self.advance()

    def _check(self) -> None:
        if self.outcome:
            raise self.outcome[0]

    def busy(self) -> bool:
        return self._running > 0

    def finish(self, error: KVLinkError | None) -> None:
        if self._copier is not None:
            self._copier.copies -= 1
        super().finish(error)
