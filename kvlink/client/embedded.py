"""A daemon on threads in this process. Calls go straight in."""

import atexit
import os
from collections import deque

from kvlink.client.home import Home
from kvlink.daemon.daemon import Daemon
from kvlink.daemon.session import Session
from kvlink.errors import ClosedError
from kvlink.settings import Settings
from kvlink.wire import control as calls

# Planned on a worker, so that they cost the caller next to nothing.
_DEFERRED = (calls.Pull, calls.Push, calls.Copy, calls.Ready)


class Embedded(Home):
    embedded = True

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._daemon = Daemon(settings, embedded=True)
        self.address, self._context = self._daemon.address, self._daemon.core.context
        self._session = Session(self._daemon.core, self.answered)
        self._inbox: deque[tuple[int, calls.Call]] = deque()
        self._pid = os.getpid()
        atexit.register(self.close)  # threads must not write tensors that the exit is freeing

    def post(self, id: int, call: calls.Call) -> None:
        self._inbox.append((id, call))
        if isinstance(call, _DEFERRED):
            self._context.hurry()
            self._context.runtime.soon(self._drain)
        elif isinstance(call, calls.Emit):  # its caller may hold a lock that a callback needs
            self._context.runtime.soon(self._drain)
        else:
            self._drain()

    def _drain(self) -> None:
        with self._context.lock:
            while self._inbox:
                self._session.handle(*self._inbox.popleft())

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() != self._pid:  # a fork has the sockets, but none of the threads
            return
        error = ClosedError("the client has closed")
        with self._lock:
            self.closed = error
        self._daemon.close()
        self.end_all(error)
