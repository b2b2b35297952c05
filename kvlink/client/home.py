"""What a client needs from its daemon's home, and the handles that are waiting on it."""

import itertools
import os
import threading
import weakref
from typing import Any, TypeVar

from kvlink.client.handle import Handle
from kvlink.errors import ClosedError, DeadlineError, KVLinkError
from kvlink.runtime.workers import Action, TaskQueue
from kvlink.wire import control as calls

H = TypeVar("H", bound=Handle[Any])

_GRACE_S = 2.0  # past a call's own deadline, before we stop waiting for the daemon to say so


class Home:
    address: str
    embedded: bool
    shares_memory = True

    def __init__(self) -> None:
        self.new_id = itertools.count(1).__next__
        self.closed: ClosedError | None = None  # no new calls
        self._waiting: dict[int, Handle[Any]] = {}
        self._acks: dict[int, Handle[None]] = {}
        self._lock = threading.Lock()
        self._callbacks: TaskQueue | None = None
        self._ended = False
        _homes.add(self)

    def post(self, id: int, call: calls.Call) -> None:
        """Hand the call over, in order, without waiting. Its answer goes to `answered`."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def expect_answer(self, id: int, handle: Handle[Any]) -> bool:
        """False if the client has closed."""
        with self._lock:
            if self.closed is None:
                self._waiting[id] = handle
            return self.closed is None

    def submit(self, id: int, call: calls.Call, handle: H) -> H:
        handle._spawn, handle._cancel = self._spawn, lambda: self.tell(calls.Cancel(id))
        if not self.expect_answer(id, handle):
            handle._end(self.closed)
            return handle
        try:
            self.post(id, call)
        except KVLinkError as error:
            self.answered(id, error)
        return handle

    def tell(self, call: calls.Cancel | calls.Ready | calls.Emit) -> None:
        """A call that has no answer."""
        if self.closed is None:
            self.post(0, call)

    def wait(self, call: calls.Call, timeout_s: float) -> Any:
        id = self.new_id()
        try:
            return self.submit(id, call, Handle[Any]()).result(timeout_s + _GRACE_S)
        except TimeoutError:
            self._waiting.pop(id, None)
            raise DeadlineError(f"the daemon did not answer within {timeout_s:g} s") from None

    def acknowledged(self, id: int, call: calls.Call, handle: H, timeout_s: float) -> H:
        """Submit, and wait until the call has taken effect. Raises if it was refused."""
        ack = self._acks[id] = Handle()
        try:
            if self.submit(id, call, handle).done() and not ack.done():
                handle.result()
            else:
                ack.result(timeout_s)
        except TimeoutError:
            handle.cancel()
            raise DeadlineError(f"the daemon did not answer within {timeout_s:g} s") from None
        finally:
            del self._acks[id]
        return handle

    def answered(self, id: int, outcome: object) -> None:
        acked = isinstance(outcome, calls.Ack)
        if ack := self._acks.get(id):
            ack._end(None if acked else outcome)
        if not acked and (handle := self._waiting.pop(id, None)):
            handle._end(outcome)

    def end_all(self, error: ClosedError) -> None:
        """Only on the daemon's word that it has stopped, or its proven exit."""
        with self._lock:
            self.closed = self.closed or error
        lives_on = ClosedError(f"{error}; while its daemon runs, the key may still be pulled")
        for id, handle in list(self._waiting.items()):
            self.answered(id, lives_on if handle._outlives and not self.embedded else error)
        with self._lock:
            callbacks, self._callbacks, self._ended = self._callbacks, None, True
        if callbacks is not None:
            callbacks.stop(0.2)

    def _spawn(self, action: Action) -> None:
        with self._lock:
            if not self._ended:
                self._callbacks = self._callbacks or TaskQueue("kvlink-callback")
                self._callbacks.spawn(action)
                return
        threading.Thread(target=action, name="kvlink-callback", daemon=True).start()


_homes: "weakref.WeakSet[Home]" = weakref.WeakSet()


def _disown() -> None:
    """A fork has its parent's clients, but none of their threads."""
    for home in _homes:
        home._lock = threading.Lock()
        home.closed = ClosedError("the client belongs to the parent process: make another here")


os.register_at_fork(after_in_child=_disown)
