"""A daemon on threads in this process."""

import atexit
import contextlib
import os
import threading
from collections import deque
from typing import Any

from kvlink.client import callbacks
from kvlink.client.connection import Connection
from kvlink.client.handle import Handle
from kvlink.daemon.daemon import Daemon
from kvlink.daemon.session import Session
from kvlink.errors import ClosedError, KVLinkError
from kvlink.runtime import collector
from kvlink.settings import Settings
from kvlink.wire import control

# These have taken effect when they return, though nobody waits for their answer.
_AT_ONCE = (control.Expect, control.Cancel, control.Renew, control.Release)
_TEND_S = 0.25


class Embedded(Connection):
    embedded = True

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._inbox: deque[tuple[int, control.Call[Any]]] = deque()
        self._handling = threading.Lock()
        self._stopped = Handle[None]()
        self._stopping = False
        self.daemon = daemon = Daemon(settings, embedded=True)
        self.address, self._runtime = daemon.address, daemon.runtime
        self._session = Session(daemon.core, daemon.drain, self.answered)
        with self._runtime.lock:
            self._tend()
        atexit.register(self.close)  # threads must not write tensors that the exit is freeing

    def _tend(self) -> None:
        self._runtime.after(_TEND_S, self._tend)
        collector.note(self, len(self._inbox), self._runtime.now())
        callbacks.grow()

    def post(self, id: int, call: control.Call[Any]) -> None:
        self._inbox.append((id, call))
        if not self._handling.locked():
            self._runtime.post(self._handle_calls)
        if isinstance(call, _AT_ONCE):
            with contextlib.suppress(KVLinkError):
                self.call(control.Alive())

    def _handle_calls(self) -> None:
        """One thread of the daemon's takes the calls, and then does the I/O of the last."""
        if not self._handling.acquire(blocking=False):
            return
        runtime, last = self._runtime, False
        try:
            runtime.hurry()
            while self._inbox and not last:
                with runtime.lock:
                    if last := len(self._inbox) == 1:
                        runtime.finishing()
                    self._session.handle(*self._inbox.popleft())
        finally:
            self._handling.release()
        if self._inbox:
            runtime.post(self._handle_calls)

    def close(self) -> None:
        if os.getpid() == self.pid:
            self.closed = self.closed or ClosedError("the client has closed")
            self._runtime.post(self._stop)
            with contextlib.suppress(TimeoutError):  # in a finalizer on the daemon's own thread
                self._stopped.result()

    def _stop(self) -> None:
        with self._runtime.lock:
            if self._stopping:
                return
            self._stopping = True
        try:
            self.daemon.close()
        finally:
            collector.note(self, 0, self._runtime.now())
            self.end_all(ClosedError("the client has closed"))
            atexit.unregister(self.close)
            self._stopped._end(None)
