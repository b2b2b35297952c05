"""A daemon in another process, reached over ZeroMQ and, on this host, a lifeline."""

import contextlib
import logging
import os
import select
import socket
import threading
import time

import msgspec
import zmq

from kvlink import errors
from kvlink.client.home import Home
from kvlink.errors import AuthError, BusyError, ClosedError, InvalidRequestError, LinkError
from kvlink.runtime import mailbox
from kvlink.runtime.channel import too_long
from kvlink.runtime.mailbox import Mailbox
from kvlink.wire import control as calls

log = logging.getLogger("kvlink")

_CLOSE_S = 5.0
_PING_ID, _ATTACH_ID, _DETACH_ID = -1, -2, -3
_REFUSED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class Standalone(Home):
    embedded = False

    def __init__(self, control: str, timeout_s: float, secret: str | None) -> None:
        super().__init__()
        self._endpoint, self._pid = mailbox.endpoint(control), os.getpid()
        self._token, self._limit = b"", 1 << 20
        self._lifeline: socket.socket | None = None
        self._sending, self._turn = threading.Lock(), 0
        self._descriptors: dict[int, int] = {}
        self._mailbox = Mailbox(zmq.DEALER)
        try:
            self._attach(time.monotonic() + timeout_s, timeout_s, secret)
        except BaseException:
            self._release()
            raise
        self.shares_memory = self._lifeline is not None
        self._heard = self._pinged = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="kvlink-client", daemon=True)
        self._thread.start()

    def _attach(self, deadline: float, timeout_s: float, secret: str | None) -> None:
        dealer, proof, tcp = self._mailbox.socket, b"", self._endpoint.startswith("tcp://")
        dealer.reconnect_ivl = 20
        if tcp:
            if not secret:
                raise AuthError(f"a control socket on {self._endpoint} needs the daemon's secret")
            dealer.ipv6 = "[" in self._endpoint
            dealer.curve_serverkey = zmq.curve_public(mailbox.server_key(secret))
            dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
            proof = calls.derive(secret, "proof")
        with dealer.get_monitor_socket(_REFUSED) as monitor:
            dealer.connect(mailbox.resolved(self._endpoint))
            self.post(_ATTACH_ID, calls.Attach(calls.VERSION, proof))
            while (frames := self._mailbox.receive()) is None:
                if tcp and monitor.poll(0):
                    raise AuthError(f"{self._endpoint} refused the handshake: is the secret right?")
                self._require_permission()
                if time.monotonic() > deadline:
                    raise LinkError(f"no daemon answered at {self._endpoint} in {timeout_s:g} s")
                self._mailbox.wait(0.05)
            dealer.disable_monitor()
        answer = calls.decode_answer(frames[0])
        if answer.error is not None:
            raise errors.rebuild(answer.error.kind, answer.error.text)
        attached = answer.value
        if not isinstance(attached, calls.Attached):
            raise LinkError(f"{self._endpoint} does not answer as a kvlink daemon does")
        self._token, self._limit = attached.token, attached.max_message_bytes
        self.address = attached.address
        beside = self._endpoint.removeprefix("ipc://") + calls.LIFELINE_SUFFIX
        self._hold_lifeline(f"\0{attached.lifeline}" if tcp else beside, deadline)

    def _require_permission(self) -> None:
        path = self._endpoint.removeprefix("ipc://")
        if path == self._endpoint:
            return
        try:
            os.stat(path)
            allowed = os.access(path, os.W_OK, effective_ids=True)
        except OSError as error:
            allowed = not isinstance(error, PermissionError)
        if not allowed:
            raise AuthError(f"permission denied: {path} is private to the daemon's user or group")

    def _hold_lifeline(self, path: str, deadline: float) -> None:
        self._lifeline = lifeline = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        lifeline.settimeout(max(1.0, deadline - time.monotonic()))
        try:
            lifeline.connect(path)
        except OSError:  # another host
            lifeline.close()
            self._lifeline = None
            return
        with contextlib.suppress(OSError):
            lifeline.send(self._token)
            if lifeline.recv(1):
                lifeline.setblocking(False)
                self._mailbox.poller.register(lifeline, select.EPOLLIN)
                return
        raise LinkError(f"the daemon at {self._endpoint} stopped answering")

    def post(self, id: int, call: calls.Call) -> None:
        try:
            raw = msgspec.Raw(calls.encode(call))
        except (TypeError, UnicodeError, OverflowError) as error:
            raise InvalidRequestError(f"cannot send the call: {error}") from None
        try:
            with self._sending:
                turn = self._turn + 1 if self._token else 0
                body = calls.encode(calls.Envelope(self._token, id, raw, turn))
                if len(body) > self._limit:  # ZeroMQ would drop the connection without a word
                    raise too_long(len(body), self._limit)
                if not mailbox.shortcut(self._lifeline, body):
                    self._mailbox.send((body,))
                self._turn = turn  # if an interrupt skips this, the daemon takes a turn twice
        except zmq.Again:
            raise BusyError("the daemon is not taking calls: its queue is full") from None
        except zmq.ZMQError:
            if id:
                raise self.closed or ClosedError("the client has closed") from None

    def _run(self) -> None:
        error = ClosedError("the client failed")
        try:
            while True:
                self._step()
        except ClosedError as ended:
            error = ended
        except InvalidRequestError as malformed:
            error = ClosedError(f"the daemon sent a {malformed}")
        finally:
            self.end_all(error.with_traceback(None))
            self._release()

    def _step(self) -> None:
        if (frames := self._mailbox.receive()) is not None:
            self._answer(calls.decode_answer(frames[0]))
            return
        ready = self._mailbox.wait(calls.PING_S)
        if self._lifeline is not None and self._lifeline.fileno() in ready:
            self._read_lifeline()
        if self._endpoint.startswith("tcp://") or self._lifeline is None:
            self._ping()

    def _ping(self) -> None:
        now = time.monotonic()
        if now - self._pinged < calls.PING_S:
            return
        if now - self._pinged > calls.SILENCE_S / 2:  # we were the silent one
            self._heard = now
        self._pinged = now
        # With no lifeline we share no memory, so nothing of ours is written after we give up.
        if self._lifeline is None and now - self._heard > calls.SILENCE_S:
            raise ClosedError(f"the daemon at {self._endpoint} has stopped answering")
        with contextlib.suppress(BusyError):
            self.post(_PING_ID, calls.Alive())

    def _answer(self, answer: calls.Answer) -> None:
        self._heard = time.monotonic()
        id, outcome = answer.call_id, answer.value
        if id == _DETACH_ID:
            while self._read_lifeline():
                pass
            raise ClosedError("the client has closed")
        if answer.error is not None:
            error = errors.rebuild(answer.error.kind, answer.error.text)
            if id == _PING_ID and self._lifeline is None:
                raise ClosedError(str(error))
            self.answered(id, error)
        elif isinstance(outcome, calls.Allocated) and outcome.exported is None:
            while id not in self._descriptors and self._read_lifeline():
                pass
            fd = self._descriptors.pop(id, None)
            self.answered(id, calls.Allocated(outcome.cache_id, fd and os.fdopen(fd, "rb", 0)))
        else:
            self.answered(id, outcome)

    def _read_lifeline(self) -> bool:
        """Take one packet, if there is one."""
        if self._lifeline is None:
            return False
        try:
            packet, fds, *_ = socket.recv_fds(self._lifeline, calls.SHORTCUT_BYTES, 1)
        except BlockingIOError:
            return False
        except ConnectionResetError:  # it left calls unread, but its answers can still be read
            return True
        except OSError:
            packet = b""
        if not packet:
            time.sleep(0.02)  # its last answers may still be on their way in
            while (frames := self._mailbox.receive()) is not None:
                self._answer(calls.decode_answer(frames[0]))
            raise ClosedError(f"the daemon at {self._endpoint} has gone")
        if not packet.startswith(calls.DESCRIPTOR_MARK):
            self._answer(calls.decode_answer(packet))
        for fd in fds:
            os.set_inheritable(fd, False)
            self._descriptors[int.from_bytes(packet[1:], "little")] = fd
        return True

    def _release(self) -> None:
        self._mailbox.close()
        if self._lifeline is not None:
            with self._sending:
                self._lifeline.close()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def close(self) -> None:
        """If the daemon is stalled, handles stay pending until it answers or exits."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            first, self.closed = (
                not self.closed,
                self.closed or ClosedError("the client has closed"),
            )
        if first:
            with contextlib.suppress(ClosedError, BusyError):
                self.post(_DETACH_ID, calls.Detach())
        self._thread.join(_CLOSE_S)
