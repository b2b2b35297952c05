"""The threads that run done callbacks: a bounded number, which go when there is nothing to do."""

import contextlib
import logging
import os
import threading
from collections import deque
from collections.abc import Callable

log = logging.getLogger("kvlink")

MAX_THREADS = 64
_IDLE_S = 1.0


class _Pool:
    """An executor's threads would keep the program from exiting while a callback blocks."""

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], object]] = deque()
        self._changed = threading.Condition()
        self._threads = self._idle = 0

    def run(self, action: Callable[[], object]) -> None:
        with self._changed:
            self._waiting.append(action)
            self._changed.notify()
        self.grow()

    def grow(self) -> None:
        if not self._waiting:
            return
        with self._changed, contextlib.suppress(RuntimeError):
            if len(self._waiting) > self._idle and self._threads < MAX_THREADS:
                threading.Thread(target=self._work, name="kvlink-callback", daemon=True).start()
                self._threads += 1

    def _work(self) -> None:
        while True:
            with self._changed:
                self._idle += 1
                found = self._changed.wait_for(lambda: self._waiting, _IDLE_S)
                self._idle -= 1
                if not found:
                    self._threads -= 1
                    return
                action = self._waiting.popleft()
            try:
                action()
            except BaseException:  # `sys.exit` in a callback must not cost the pool a thread
                log.exception("a done callback failed")
            del action


pool = _Pool()
notices = _Pool()  # for word of a handle's end, which must not wait behind callbacks that block
os.register_at_fork(after_in_child=pool.__init__)  # type: ignore[misc]
os.register_at_fork(after_in_child=notices.__init__)  # type: ignore[misc]


def grow() -> None:
    """Every client calls this now and then, since a thread cannot always be had."""
    notices.grow()
    pool.grow()
