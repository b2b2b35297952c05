"""Threads that grow with the work that blocks, and go away when it ends."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable

log = logging.getLogger("kvlink")

Action = Callable[[], None]
Task = tuple[Action, bool]  # the action, and whether it may block

IDLE_S = 2.0  # how long a surplus thread waits for work
_SPARE = 2


class Workers:
    """Threads that each wait in `take` and run what it returns, with no hand-off.

    One thread always stays out of blocking tasks, so a stalled peer delays nobody else.
    `take` returns None when its timeout has passed.
    """

    def __init__(self, name: str, take: Callable[[float], Task | None]) -> None:
        self._name, self._take = name, take
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._free = 0
        self._needed_at = time.monotonic()  # when we last had no thread to spare
        self._stopped = False
        for _ in range(_SPARE):
            self._grow()

    def stop(self, wake: Action, timeout_s: float) -> None:
        """End the threads. `wake` makes one waiting `take` return."""
        with self._lock:
            self._stopped = True
            threads = self._threads - {threading.current_thread()}
        for _ in threads:
            wake()
        deadline = time.monotonic() + timeout_s
        for thread in threads:
            with contextlib.suppress(RuntimeError):  # one that is only now starting
                thread.join(max(0.0, deadline - time.monotonic()))

    def _grow(self) -> None:
        thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        with self._lock:
            self._free += 1
            self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError as error:  # the work waits for a thread that exists
            log.warning("cannot start another thread: %s", error)
            with self._lock:
                self._free -= 1
                self._threads.discard(thread)

    def _work(self) -> None:
        while self._work_once():
            pass

    def _work_once(self) -> bool:
        # Threads take turns, so a trickle of tasks would keep each from ever waiting IDLE_S.
        surplus = self._free > _SPARE and time.monotonic() - self._needed_at > IDLE_S
        task = self._take(0.0 if self._stopped or surplus else IDLE_S)
        if task is None:
            with self._lock:
                if self._stopped or self._free > _SPARE:
                    self._free -= 1
                    self._threads.discard(threading.current_thread())
                    return False
            return True
        action, blocks = task
        if blocks:
            with self._lock:
                self._free -= 1
                starved = self._free == 0
                if self._free < _SPARE:
                    self._needed_at = time.monotonic()
            if starved:
                self._grow()
        try:
            action()
        except BaseException:
            log.exception("a %s task failed", self._name)
        if blocks:
            with self._lock:
                self._free += 1
        return True


class _Slot(threading.local):
    open = False  # this thread runs a short task, and can take the next one itself
    task: Task | None = None


class TaskQueue:
    """Workers fed from a queue."""

    def __init__(self, name: str) -> None:
        self._queue: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._slot = _Slot()
        self._workers = Workers(name, self._take)

    def soon(self, action: Action) -> None:
        """Run a short action that never blocks."""
        self._queue.put((action, False))

    def spawn(self, action: Action) -> None:
        """Run an action that may block. The first from a short task follows it on its thread."""
        slot = self._slot
        if slot.open:
            slot.open, slot.task = False, (action, True)
        else:
            self._queue.put((action, True))

    def stop(self, timeout_s: float) -> None:
        """End the threads once the queue is empty."""
        self._workers.stop(lambda: self._queue.put(None), timeout_s)

    def _take(self, timeout_s: float) -> Task | None:
        slot = self._slot
        task, slot.task = slot.task, None
        if task is None:
            try:
                task = self._queue.get(timeout=timeout_s)
            except queue.Empty:
                return None
        slot.open = task is not None and not task[1]
        return task
