"""A copy within one daemon."""

from kvlink.cache import plan as plans
from kvlink.cache.keys import Keys
from kvlink.cache.manager import CacheManager
from kvlink.cache.overlaps import require_apart
from kvlink.errors import BusyError, KVLinkError, typed
from kvlink.link.queue import Queue, QueuedJob
from kvlink.link.table import LinkTable
from kvlink.runtime.base import Runtime
from kvlink.transfer.leg import Task
from kvlink.transfer.operation import Phase
from kvlink.transfer.transfer import Transfer
from kvlink.wire import control


class _CopyJob(QueuedJob):
    def __init__(self, copy: "Copy", task: Task, size: int) -> None:
        self.copy, self.task, self.size = copy, task, size


class Copier:
    """Runs the stripes of all copies, on a bounded number of threads."""

    def __init__(self, runtime: Runtime, threads: int) -> None:
        self._runtime, self._threads, self._queue = runtime, threads, Queue()
        self.copies: set[Copy] = set()

    def add(self, job: _CopyJob) -> None:
        self._queue.add(job)
        if self._queue.running < self._threads:
            self._queue.running += 1
            self._runtime.spawn(self._work)

    def _work(self) -> None:
        while True:
            with self._runtime.lock:
                if not self._queue.jobs:
                    self._queue.running -= 1
                    return
                job = self._queue.take()
            assert isinstance(job, _CopyJob)
            job.copy.run(job.task)


class Copy(Transfer):
    kind = "copy"

    def __init__(
        self, links: LinkTable, caches: CacheManager, keys: Keys, call: control.Copy, copier: Copier
    ) -> None:
        super().__init__(links, caches, keys, call)
        self.call, self._copier, self.account.transport = call, copier, "copy"
        self._tasks: list[Task] = []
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
            self._tasks += [Task(index, move) for move in plan.moves]
            if index == 0:
                self.count_tokens(target, plan.dst_tokens)
        self.coverage.seal()
        require_apart(
            [(index, self.ours[index], move.dst) for index, move, _ in self._tasks],
            [(index, self._sources[index], move.src) for index, move, _ in self._tasks],
        )
        self.advance()

    def advance(self) -> None:
        if self.gate.layers is not None:
            return
        tasks, self._tasks = self._tasks, []
        size = sum(task.move.nbytes for task in tasks)
        for index, move, _ in tasks:
            ends = self._sources[index].cache.memory, self.ours[index].cache.memory
            large = move.nbytes > self.settings.small_bytes
            for stripe in self.link_table.paths.stripes(move, *ends) if large else [move]:
                self._left += 1
                self.account.change(self.runtime.now(), queued=1)
                self._copier.add(_CopyJob(self, Task(index, stripe), size))
        if not self._left:
            self.complete()

    def run(self, task: Task) -> None:
        """Copy one stripe. Blocks."""
        index, move, _ = task
        with self.runtime.lock:
            if self.phase is not Phase.running:
                return
            self.pending += 1
            self.account.change(self.runtime.now(), queued=-1, moving=1)
        error = None
        try:
            source, target = self._sources[index].runs(move.src), self.ours[index].runs(move.dst)
            self.link_table.paths.copy(source, target, self._check)
        except Exception as raised:
            error = typed(raised)
        with self.runtime.lock:
            self.pending -= 1
            self.account.change(self.runtime.now(), moving=-1)
            if error is not None:
                self.fail(error)
            self.attempt(self._landed, move)
            self.review()

    def _landed(self, move: plans.Move) -> None:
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
