"""A copy within one daemon."""

import functools

from kvlink.cache import plan as plans
from kvlink.cache.key_table import Keys
from kvlink.cache.manager import CacheManager
from kvlink.cache.overlaps import require_apart
from kvlink.cache.plan import Move
from kvlink.errors import BusyError, KVLinkError
from kvlink.link.queue import Queue
from kvlink.link.table import LinkTable
from kvlink.runtime.base import Action, Runtime
from kvlink.transfer.operation import Phase
from kvlink.transfer.transfer import Transfer
from kvlink.wire import control


class Copier:
    """Runs the stripes of all copies, on a bounded number of threads."""

    def __init__(self, runtime: Runtime, threads: int) -> None:
        self._runtime, self._threads, self._queue = runtime, threads, Queue[Action]()
        self.copies: set[Copy] = set()

    def add(self, stripe: Action, size: int) -> None:
        self._queue.add(stripe, size)
        if self._queue.running < self._threads:
            self._queue.running += 1
            self._runtime.spawn(self._work)

    def _work(self) -> None:
        while True:
            with self._runtime.lock:
                if not self._queue.jobs:
                    self._queue.running -= 1
                    return
                stripe = self._queue.take()
            stripe()


class Copy(Transfer):
    kind = "copy"
    call: control.Copy

    def __init__(
        self, links: LinkTable, caches: CacheManager, keys: Keys, call: control.Copy, copier: Copier
    ) -> None:
        super().__init__(links, caches, keys, call)
        self._copier, self.account.transport = copier, "copy"
        self._moves: list[Move] = []
        self._left = 0

    def begin(self) -> None:
        self._sources, self.ours = self.hold(self.call.sources), self.hold(self.call.targets)
        if len(self._copier.copies) >= (most := self.settings.max_queued_transfers):
            raise BusyError(f"the daemon's copies are at max_queued_transfers ({most})")
        self._copier.copies.add(self)
        for index, (source, target) in enumerate(zip(self._sources, self.ours, strict=True)):
            source.cache.require_tag(target.cache.tag)
            plan = plans.gather((source.extent,), target.extent)
            source.check(plan.src_tokens, written=False)
            target.check(plan.dst_tokens, written=True)
            self.coverage.need(target.cache.layout, plan.dst_layers, plan.dst_tokens)
            self._moves += [move._replace(region=index) for move in plan.moves]
            if index == 0:
                self.count_tokens(target, plan.dst_tokens)
        self.coverage.seal()
        require_apart(
            [(move.region, self.ours[move.region], move.dst) for move in self._moves],
            [(move.region, self._sources[move.region], move.src) for move in self._moves],
        )
        self.advance()

    def advance(self) -> None:
        if not self.gate.is_open:
            return
        moves, self._moves = self._moves, []
        size = sum(move.nbytes for move in moves)
        for move in moves:
            ends = self._sources[move.region].cache.memory, self.ours[move.region].cache.memory
            large = move.nbytes > self.settings.small_bytes
            for stripe in self.link_table.paths.stripes(move, *ends) if large else [move]:
                self._left += 1
                self.account.change(self.runtime.now(), queued=1)
                self._copier.add(functools.partial(self._run, stripe), size)
        if not self._left:
            self.complete()

    def _run(self, move: Move) -> None:
        """Copy one stripe. Blocks."""
        with self.runtime.lock:
            if self.phase is not Phase.running:
                return
            self.pending += 1
            self.account.change(self.runtime.now(), queued=-1, moving=1)
        self.off_the_lock(lambda: self._copy(move), lambda: self._landed(move))

    def _copy(self, move: Move) -> None:
        source, target = self._sources[move.region], self.ours[move.region]
        self.link_table.paths.copy(source.runs(move.src), target.runs(move.dst), self._check)

    def _landed(self, move: Move) -> None:
        self.account.change(self.runtime.now(), moving=-1)
        self._left -= 1
        self.account.landed(move.nbytes, "copy")
        self.coverage.land(move.dst)
        self.advance()

    def _check(self) -> None:
        if self.phase is not Phase.running:
            raise KVLinkError("the copy has ended")

    def finish(self, error: KVLinkError | None) -> None:
        self._copier.copies.discard(self)
        super().finish(error)
