"""Handles: the outcome of something that goes on in the daemon.

The caller's thread can be interrupted anywhere, and a signal's handler may call kvlink again. So
whoever ends a handle never waits for a lock that the caller's thread could be holding.
"""

import contextlib
import functools
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from kvlink.client.callbacks import notices, pool
from kvlink.errors import KVLinkError
from kvlink.runtime.workers import this_thread

log = logging.getLogger("kvlink")

T = TypeVar("T")


class Handle(Future[T]):
    """A future that is running from the start. It ends once, with a result or a `KVLinkError`."""

    _outlives = False  # what it stands for goes on after its client has closed
    _done = False
    _outcome: T | KVLinkError

    def __init__(self, cancel: Callable[[], object] | None = None) -> None:
        super().__init__()
        self._state, self._ask_to_cancel = "RUNNING", cancel
        self._wakers: deque[Callable[[], object]] = deque()

    def done(self) -> bool:
        return self._done

    def running(self) -> bool:
        return not self._done

    def cancelled(self) -> bool:
        """Never: a cancel that took effect is a `kvlink.CancelledError`, like any other end."""
        return False

    def cancel(self) -> bool:
        """Ask for an early end. Its memory is in use until `done()`, and it may still succeed."""
        if (ask := self._ask_to_cancel) is not None:
            ask()
        return False

    def exception(self, timeout: float | None = None) -> KVLinkError | None:
        if not self._done:
            if this_thread.needed:
                raise TimeoutError("a finalizer on one of kvlink's threads cannot wait; it goes on")
            gate = threading.Lock()
            gate.acquire()
            wait_s = -1 if timeout is None else min(max(0, timeout), threading.TIMEOUT_MAX)
            if self._on_end(wake := gate.release) and not gate.acquire(timeout=wait_s):
                self._forget(wake)
            if not self._done:
                raise TimeoutError(f"it has not ended within {timeout} s, and goes on")
        if not isinstance(outcome := self._outcome, KVLinkError):
            return None
        # A fresh one each time: a traceback keeps its frames alive, and their tensors.
        error = type(outcome)(*outcome.args)
        error.__cause__ = outcome.__cause__
        return error

    def result(self, timeout: float | None = None) -> T:
        """Wait for the end. The builtin `TimeoutError` after `timeout` seconds ends nothing."""
        if self.exception(timeout) is not None:
            raise self.exception()  # type: ignore[misc]
        return self._outcome  # type: ignore[return-value]

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Call `callback(handle)` at the end, on a thread where it may block, or else now."""
        call = _Callback(self, callback)
        if not self._on_end(call):
            call.now()

    def remove_done_callback(self, callback: Callable[[Self], object]) -> int:
        found = [w for w in list(self._wakers) if isinstance(w, _Callback) and w.fn == callback]
        return sum(map(self._forget, found))

    def __await__(self) -> Generator[Any, None, T]:
        """Cancelling the task that awaits does not cancel the handle."""
        import asyncio  # slow to import, and already there if this runs

        ended = asyncio.Event()
        wake = functools.partial(_on_loop, asyncio.get_running_loop(), ended.set)
        if self._on_end(wake):
            try:
                yield from ended.wait().__await__()
            finally:
                self._forget(wake)
        return self.result()

    def _on_end(self, wake: Callable[[], object]) -> bool:
        """False if it has ended. `wake` runs on a daemon's thread, so it must not block."""
        self._wakers.append(wake)
        return not (self._done and self._forget(wake))

    def _forget(self, wake: Callable[[], object]) -> bool:
        try:
            self._wakers.remove(wake)
        except (ValueError, IndexError):  # whoever is ending it has taken it
            return False
        return True

    def _end(self, outcome: T | KVLinkError) -> None:
        """Its connection calls this once."""
        self._outcome, self._ask_to_cancel = outcome, None
        if self._condition.acquire(blocking=False):
            self._tell_waiters()
            self._condition.release()
        else:
            self._done = True
            notices.run(self._tell_waiters)
        with contextlib.suppress(IndexError):
            while self._wakers:
                self._wakers.popleft()()

    def _tell_waiters(self) -> None:
        """Those in `concurrent.futures.wait` and `as_completed`."""
        self._done = True
        if isinstance(self._outcome, KVLinkError):
            self.set_exception(self._outcome)
        else:
            self.set_result(self._outcome)


class _Callback:
    def __init__(self, handle: Handle[Any], fn: Callable[[Any], object]) -> None:
        self._handle, self.fn, self._loop = handle, fn, None
        # `asyncio.wait` takes any future for one of its own, whose callbacks run on the loop.
        if getattr(fn, "__module__", None) == "asyncio.tasks":
            self._loop = sys.modules["asyncio"].get_running_loop()

    def __call__(self) -> None:
        if self._loop is None:
            pool.run(self.now)
        else:
            _on_loop(self._loop, self.now)

    def now(self) -> None:
        try:
            self.fn(self._handle)
        except Exception:
            log.exception("a done callback failed")


def _on_loop(loop: Any, action: Callable[[], None]) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(action)
