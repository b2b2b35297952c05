"""Threads that grow with the work that blocks, and go away when it ends."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

Task = Callable[[], object]

IDLE_S = 2.0  # how long a surplus thread waits for work
_SPARE = 2
_STARVED_S = 0.02


class Workers:
    """Threads that each wait in `take` and run what it returns, with no hand-off.

    A thread that takes the last free place starts another, so a stalled peer delays nobody else.
    First it waits its `turn` at the daemon's lock, since threads that only wait there will soon be
    free again. `take` returns None when its timeout has passed.
    """

    def __init__(
        self,
        name: str,
        take: Callable[[float], Task | None],
        log: logging.Logger,
        turn: contextlib.AbstractContextManager[object],
    ) -> None:
        self._name, self._take, self._log, self._turn = name, take, log, turn
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._free = 0
        self._needed_at = time.monotonic()  # when we last had no thread to spare
        self._stopped = False

    def start(self) -> None:
        for _ in range(_SPARE):
            self._grow()

    def stop(self, wake: Task, timeout_s: float) -> None:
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
        except BaseException:
            with self._lock:
                self._free -= 1
                self._threads.discard(thread)
            raise

    def _work(self) -> None:
        this_thread.needed = True
        wanted = True
        while wanted:
            try:
                wanted = self._work_once()
            except MemoryError:
                time.sleep(_STARVED_S)

    def _work_once(self) -> bool:
        # Threads take turns, so a trickle of tasks would keep each from ever waiting IDLE_S.
        surplus = self._free > _SPARE and time.monotonic() - self._needed_at > IDLE_S
        task = None if self._stopped else self._take(0.0 if surplus else IDLE_S)
        with self._lock:
            if task is None and not self._stopped and self._free <= _SPARE:
                return True
            self._free -= 1
            if task is None:
                self._threads.discard(threading.current_thread())
                return False
            if (free := self._free) < _SPARE:
                self._needed_at = time.monotonic()
        if not free:
            with self._turn:
                free = self._free
        try:
            if not free:
                self._grow()
        except (RuntimeError, MemoryError) as error:  # further work waits for a thread that exists
            self._log.warning("cannot start another thread: %s", error)
        while task is not None:
            try:
                task()
            except BaseException:
                self._log.exception("a %s task failed", self._name)
            task, next_up.task, next_up.open = next_up.task, None, False
        with self._lock:
            self._free += 1
        return True


class _NextUp(threading.local):
    open = False  # this worker will block no more, so it can run the next task itself
    task: Task | None = None


next_up = _NextUp()


class _ThisThread(threading.local):
    """The garbage collector may run a user's finalizer on any thread, and that may call kvlink."""

    needed = False  # for handles to end, so it must not wait for one


this_thread = _ThisThread()
