"""A daemon in another process."""

import contextlib
import os
import threading
import time
from typing import Any

import msgspec

from kvlink import address, errors
from kvlink.client import callbacks
from kvlink.client.connection import Connection
from kvlink.client.handle import Handle
from kvlink.client.sockets import ControlSocket, Received, UnixSocket, ZmqSocket, connect_local
from kvlink.errors import BusyError, ClosedError, InvalidRequestError, LinkError
from kvlink.runtime import descriptors
from kvlink.runtime.channel import too_long
from kvlink.runtime.workers import this_thread
from kvlink.wire import control

_CLOSE_S = 5.0
_LOOK_S = 0.02
_PING_ID, _DETACH_ID = -1, -3


class Standalone(Connection):
    embedded = False
    _socket: ControlSocket

    def __init__(self, endpoint: str, timeout_s: float, secret: str | None) -> None:
        super().__init__()
        self._endpoint, self._timeout_s = address.endpoint(endpoint), timeout_s
        self._token, self._limit = b"", 1 << 20
        self._heard = self._pinged = time.monotonic()
        self._stopped = Handle[None]()
        with descriptors.shortages("cannot connect"), contextlib.ExitStack() as stack:
            self._connect(stack, secret)
            self.shares_memory = self._socket.local is not None
            threading.Thread(target=self._run, name="kvlink-client", daemon=True).start()
            stack.pop_all()

    def _connect(self, stack: contextlib.ExitStack, secret: str | None) -> None:
        path = self._endpoint.removeprefix("ipc://")
        beside = path + control.LOCAL_SUFFIX
        while path != self._endpoint:
            if local := connect_local(beside):
                self._socket = UnixSocket(self._endpoint, stack.enter_context(local))
                stack.callback(self._socket.close)
                with contextlib.suppress(ClosedError):  # release 0.1 hangs up on a call here
                    self._attach(b"")
                    return
                stack.close()
                break
            if os.path.exists(path) and not os.path.exists(beside):
                break
            self._require_time()
            time.sleep(_LOOK_S)
        self._socket = zmq_socket = ZmqSocket(self._endpoint, secret)
        stack.callback(zmq_socket.close)
        attached = self._attach(control.derive(secret, "proof") if secret else b"")
        local_path = f"\0{attached.local}" if attached.local else beside
        zmq_socket.hold_local(local_path, self._token, max(1.0, self._timeout_s))

    def _require_time(self) -> None:
        if time.monotonic() - self._heard > self._timeout_s:
            raise LinkError(f"no daemon answered at {self._endpoint} in {self._timeout_s:g} s")

    def _attach(self, proof: bytes) -> control.Attached:
        self.post(control.ATTACH_ID, control.Attach(control.VERSION, proof))
        while (received := next(self._socket.receive(_LOOK_S), None)) is None:
            if isinstance(self._socket, ZmqSocket):
                self._socket.require_welcome()
            self._require_time()
        attached, refusal = received.answer.value, received.answer.error
        if refusal is not None:
            raise errors.rebuild(refusal.kind, refusal.text)
        if not isinstance(attached, control.Attached):
            raise LinkError(f"{self._endpoint} does not answer as a kvlink daemon does")
        self._token, self._limit = attached.token, attached.max_message_bytes
        self.address, self._heard = attached.address, time.monotonic()
        return attached

    def post(self, id: int, call: control.Call[Any]) -> None:
        if (nbytes := _bulk(call)) > self._limit:  # encoding it could take gigabytes
            raise too_long(nbytes, self._limit)
        try:
            raw = msgspec.Raw(control.encode(call))
        except (TypeError, UnicodeError, OverflowError) as error:
            raise InvalidRequestError(f"cannot send the call: {error}") from None
        body = control.encode(control.Envelope(self._token, id, raw))
        if len(body) > self._limit:  # the daemon would drop the connection without a word
            raise too_long(len(body), self._limit)
        self._socket.send(body)

    def _run(self) -> None:
        error, this_thread.needed = ClosedError("the client failed"), True
        try:
            starved = False
            while True:
                try:
                    self._hear(starved)
                except MemoryError:
                    starved = True
                    time.sleep(_LOOK_S)
        except ClosedError as ended:
            error = ended
        except InvalidRequestError as malformed:
            error = ClosedError(f"the daemon sent a {malformed}")
        finally:
            self.end_all(error.with_traceback(None))
            self._socket.close()
            self._stopped._end(None)

    def _hear(self, starved: bool) -> None:
        """If we were `starved` of memory, an answer may be lost. Only a detach ends all safely."""
        if starved and self.closed is None:
            self.post(_DETACH_ID, control.Detach())
            self.closed = ClosedError("the client ran out of memory, and has closed")
        for received in self._socket.receive(control.PING_S):
            self._take(received)
        callbacks.grow()
        if isinstance(self._socket, ZmqSocket):
            self._ping()

    def _ping(self) -> None:
        now = time.monotonic()
        if now - self._pinged < control.PING_S:
            return
        if now - self._pinged > control.SILENCE_S / 2:  # we were the silent one
            self._heard = now
        self._pinged = now
        # On another host we share no memory, so nothing of ours is written after we give up.
        if not self.shares_memory and now - self._heard > control.SILENCE_S:
            raise ClosedError(f"the daemon at {self._endpoint} has stopped answering")
        with contextlib.suppress(BusyError):
            self.post(_PING_ID, control.Alive())

    def _take(self, received: Received) -> None:
        self._heard, (answer, file) = time.monotonic(), received
        id, outcome = answer.call_id, answer.value
        if id == _DETACH_ID:
            raise ClosedError("the client has closed")
        if answer.error is not None:
            error = errors.rebuild(answer.error.kind, answer.error.text)
            if id == _PING_ID and not self.shares_memory:
                raise ClosedError(str(error))
            self.answered(id, error)
        elif isinstance(outcome, control.Allocated) and outcome.exported is None:
            self.answered(id, control.Allocated(outcome.cache_id, file))
        else:
            self.answered(id, outcome)

    def close(self) -> None:
        """If the daemon is stalled, handles stay pending until it answers or exits."""
        if os.getpid() == self.pid and not self._stopped.done():
            self.closed = self.closed or ClosedError("the client has closed")
            with contextlib.suppress(BusyError, TimeoutError):
                self.post(_DETACH_ID, control.Detach())
                self._stopped.result(_CLOSE_S)


def _bulk(call: control.Call[Any]) -> int:
    """The bytes of its lists of block tables or keys, which are less than those of its message."""
    if isinstance(call, control.Abort):
        return sum(map(len, call.keys or ()))
    lists = (getattr(call, name, ()) for name in ("regions", "sources", "targets"))
    return sum(len(region._table or b"") for regions in lists for region in regions)
