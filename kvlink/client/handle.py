"""Handles: the outcome of something that goes on in the daemon."""

import contextlib
import logging
import threading
from collections.abc import Callable, Generator
from typing import Any, Generic, Self, TypeVar

from kvlink.errors import KVLinkError

log = logging.getLogger("kvlink")

T = TypeVar("T")

_lock = threading.Lock()  # of every handle's state; held for a few instructions


class Handle(Generic[T]):
    """Ends once, with a result or a `KVLinkError`. Wait with `result()`, or with `await`."""

    _outlives = False  # what it stands for goes on after its client has closed

    def __init__(self) -> None:
        self._outcome: list[Any] = []
        self._wakers: list[Callable[[], None]] = []
        self._cancel: Callable[[], None] | None = None
        self._spawn: Callable[[Callable[[], None]], None] | None = None

    def done(self) -> bool:
        return bool(self._outcome)

    def result(self, timeout: float | None = None) -> T:
        """Wait for the end. The builtin `TimeoutError` after `timeout` seconds ends nothing."""
        if not self._outcome:
            gate = threading.Lock()
            gate.acquire()
            wait_s = -1 if timeout is None else min(max(0, timeout), threading.TIMEOUT_MAX)
            if self._on_end(wake := gate.release) and not gate.acquire(timeout=wait_s):
                self._forget(wake)
                if not self._outcome:
                    raise TimeoutError(f"it has not ended within {timeout} s, and goes on")
        outcome = self._outcome[0]
        if isinstance(outcome, KVLinkError):
            # A fresh one each time: a traceback keeps its frames alive, and their tensors.
            raise type(outcome)(*outcome.args) from outcome.__cause__
        result: T = outcome
        return result

    def cancel(self) -> None:
        """Ask for an early end. Its memory is in use until `done()`, and it may still succeed."""
        if (cancel := self._cancel) is not None:
            cancel()

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Call `callback(handle)` on a thread of its own at the end, or now if that has passed."""

        def call() -> None:
            try:
                callback(self)
            except Exception:
                log.exception("a done callback failed")

        spawn = self._spawn
        if spawn is None or not self._on_end(lambda: spawn(call)):
            call()

    def __await__(self) -> Generator[Any, None, T]:
        """Cancelling the task that awaits does not cancel the handle."""
        import asyncio  # slow to import, and already there if this runs

        loop = asyncio.get_running_loop()
        ended = asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(ended.set)

        if self._on_end(wake):
            try:
                yield from ended.wait().__await__()
            finally:
                self._forget(wake)
        return self.result()

    def _on_end(self, wake: Callable[[], None]) -> bool:
        """False if it has ended. `wake` runs on a daemon's thread, so it must not block."""
        with _lock:
            if not self._outcome:
                self._wakers.append(wake)
            return not self._outcome

    def _forget(self, wake: Callable[[], None]) -> None:
        with _lock, contextlib.suppress(ValueError):
            self._wakers.remove(wake)

    def _end(self, outcome: object) -> None:
        with _lock:
            if self._outcome:
                return
            self._outcome.append(outcome)
            wakers, self._wakers, self._cancel = self._wakers, [], None
        for wake in wakers:
            wake()
