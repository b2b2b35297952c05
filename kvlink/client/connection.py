"""A client's connection to its daemon, and the handles that wait for answers.

A caller's thread takes no lock here and changes none of the daemon's state. It only hands calls
over, each in one step, so that an exception at any point leaves everything whole.
"""

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from kvlink.client.handle import Handle
from kvlink.client.threads import start_thread
from kvlink.errors import ClosedError, DeadlineError, KVLinkError, typed
from kvlink.runtime import descriptors
from kvlink.wire import control

R = TypeVar("R")

DAEMON_S = 30.0  # for an answer that needs no peer
BULK_S = 600.0  # for one whose work grows with memory or with the number of keys
_GRACE_S = 2.0  # past a call's own deadline, before we stop waiting for the daemon to say so


class Connection:
    address: str
    embedded: bool
    shares_memory = True

    def __init__(self) -> None:
        self.new_id = itertools.count(1).__next__
        self.closed: ClosedError | None = None  # no new calls
        self.pid = os.getpid()
        self._waiting: dict[int, Handle[Any]] = {}
        self._acks: dict[int, Handle[None]] = {}
        _connections.add(self)

    def post(self, id: int, call: control.Call[Any]) -> None:
        """Hand the call over, in order, without waiting. Its answer goes to `answered`."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def tell(self, call: control.Cancel | control.Ready | control.Emit) -> None:
        """A call that has no answer."""
        if self.closed is None:
            self.post(0, call)

    def canceller(self, id: int) -> "functools.partial[None]":
        return functools.partial(self.tell, control.Cancel(id))

    def await_answer(self, id: int, handle: Handle[Any]) -> None:
        self._waiting[id] = handle

    def submit(self, id: int, call: control.Call[R], handle: Handle[R]) -> None:
        self.await_answer(id, handle)
        try:
            if self.closed is not None:
                raise ClosedError(str(self.closed))
            self.post(id, call)
        except KVLinkError as error:
            self.answered(id, error.with_traceback(None))

    def start(self, call: control.Call[R]) -> Handle[R]:
        handle = Handle[R](self.canceller(id := self.new_id()))
        self.submit(id, call, handle)
        return handle

    def call(self, call: control.Call[R], timeout_s: float = DAEMON_S) -> R:
        handle = self.start(call)
        try:
            return handle.result(timeout_s + _GRACE_S)
        except TimeoutError as late:
            raise DeadlineError(f"the daemon did not answer within {timeout_s:g} s") from late

    def acknowledged(self, id: int, call: control.Call[R], handle: Handle[R]) -> None:
        """Submit, and wait until the call has taken effect. Raises if it was refused."""
        ack = self._acks[id] = Handle()
        self.submit(id, call, handle)
        try:
            ack.result(DAEMON_S)
        except TimeoutError as late:
            handle.cancel()
            raise DeadlineError(f"the daemon did not answer within {DAEMON_S:g} s") from late

    def answered(self, id: int, outcome: Any) -> None:
        """Whoever takes a handle out of its table ends it, so that happens once."""
        acked = isinstance(outcome, control.Ack)
        if not acked and (handle := self._waiting.pop(id, None)):
            handle._end(outcome)
        if ack := self._acks.pop(id, None):
            ack._end(None if acked else outcome)

    def end_all(self, error: ClosedError) -> None:
        """Only on the daemon's word that it has stopped, or its proven exit."""
        self.closed = self.closed or error
        lives_on = ClosedError(f"{error}; while its daemon runs, the key may still be pulled")
        for id, handle in self._waiting.copy().items():
            self.answered(id, lives_on if handle._outlives and not self.embedded else error)


_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _disown() -> None:
    """A fork has its parent's clients, but neither their threads nor their callbacks."""
    error = ClosedError("the client belongs to the parent process: make another here")
    for connection in _connections:
        for handle in connection._waiting.values():
            handle._wakers.clear()
        connection.end_all(error)


os.register_at_fork(after_in_child=_disown)


def open_connection(make: Callable[[], Connection]) -> Connection:
    """Make it on another thread: starting threads cannot survive an interrupt half way."""
    opened = Handle[Connection]()

    def run() -> None:
        try:
            opened._end(make())
        except Exception as error:
            opened._end(typed(error))

    try:
        with descriptors.shortages("cannot start"):
            start_thread(threading.Thread(target=run, name="kvlink-open", daemon=True))
        return opened.result()
    except BaseException:
        opened.add_done_callback(lambda _: None if opened.exception() else opened.result().close())
        raise
