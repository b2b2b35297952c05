"""The control service: clients in other processes.

Calls travel over ZeroMQ. A client on this host also holds a lifeline, a unix socket that carries
the descriptors of allocated memory, and whose end proves to each side that the other has gone.
Short messages take it too, as a shortcut.
"""

import contextlib
import functools
import hmac
import logging
import secrets
import select
import socket
import threading
from dataclasses import dataclass, field
from typing import Any

import zmq

from kvlink.cache.memory import Memory
from kvlink.cache.memory.host import Segment
from kvlink.daemon.core import Core
from kvlink.daemon.endpoint import Endpoint
from kvlink.daemon.session import Session
from kvlink.errors import (
    AuthError,
    BusyError,
    ClosedError,
    IncompatibleError,
    InvalidRequestError,
    KVLinkError,
)
from kvlink.runtime.mailbox import Mailbox, shortcut
from kvlink.wire import control as calls
from kvlink.wire.peer import Refusal

log = logging.getLogger("kvlink")

_MAX_CLIENTS = 1024
_MAX_EARLY = 1 << 17
_LIFELINE_BYTES = 64 << 10  # of answers; the rest of its buffer is kept for descriptors
_STALLED_S = 5.0


@dataclass(slots=True, eq=False)
class _Client:
    token: bytes
    route: bytes
    heard: float
    lifeline: socket.socket | None = None
    dropped: bool = False
    turn: int = 1
    early: dict[int, calls.Envelope] = field(default_factory=dict)
    session: Session = field(init=False)


class Control:
    def __init__(self, core: Core) -> None:
        self._core, self._context = core, core.context
        self._mailbox = Mailbox(zmq.ROUTER)
        router = self._mailbox.socket
        router.router_mandatory, router.maxmsgsize = True, core.context.settings.max_message_bytes
        try:
            self._endpoint = Endpoint(router, core.context.settings)
        except BaseException:
            self._mailbox.close()
            raise
        core.control = self._endpoint.text
        self._endpoint.lifelines.setblocking(False)
        self._mailbox.poller.register(self._endpoint.lifelines, select.EPOLLIN)
        self._clients: dict[bytes, _Client] = {}
        self._lifelines: dict[int, tuple[socket.socket, _Client | float]] = {}  # or when it came
        self._stopped = False
        self._swept = self._context.now()
        self._thread = threading.Thread(target=self._run, name="kvlink-control", daemon=True)
        self._thread.start()
        core.loops.append(lambda: self._context.now() - self._swept < _STALLED_S)

    def _run(self) -> None:
        while not self._stopped:
            try:
                frames = self._mailbox.receive()
                ready = self._mailbox.wait(calls.PING_S if frames is None else 0)
                with self._context.lock:
                    if frames is not None:
                        self._message(frames)
                    for fd in ready:
                        self._lifeline_event(fd)
                    if self._context.now() - self._swept > calls.PING_S:
                        self._sweep()
            except Exception:
                log.exception("the control service failed on a message")

    def _message(self, frames: list[bytes]) -> None:
        route, id = frames[0], 0
        try:
            if len(frames) != 2:
                raise InvalidRequestError(f"malformed message: {len(frames) - 1} frames")
            envelope = calls.decode_envelope(frames[1])
            id, client = envelope.call_id, self._clients.get(envelope.token)
            if client is None:
                if not isinstance(call := calls.decode_call(envelope.call), calls.Attach):
                    raise ClosedError("the daemon has restarted, or has dropped this client")
                self._post(route, id, self._attach(route, call))
                return
        except KVLinkError as error:
            self._context.count(error)
            self._post(route, id, error)
            return
        if not client.early:  # so that a gap in its turns counts as silence
            client.heard = self._context.now()
        if client.route != route or len(client.early) >= _MAX_EARLY:  # messages may have been lost
            self._drop(client)
        elif envelope.turn < client.turn:
            self._call(client, envelope)
        else:
            client.early[envelope.turn] = envelope
            while (due := client.early.pop(client.turn, None)) is not None:
                client.turn, client.heard = client.turn + 1, self._context.now()
                self._call(client, due)

    def _call(self, client: _Client, envelope: calls.Envelope) -> None:
        id = envelope.call_id
        try:
            call = calls.decode_call(envelope.call)
            if isinstance(call, calls.Attach):
                raise InvalidRequestError("this client is already attached")
        except KVLinkError as error:
            self._context.count(error)
            self._send(client, id, error)
            return
        if isinstance(call, calls.Alive):
            self._send(client, id, None)
        elif isinstance(call, calls.Detach):
            # Not by the shortcut, where it could overtake the last answers.
            client.session.close(lambda: self._post(client.route, id, None))
        else:
            client.session.handle(id, call)

    def _attach(self, route: bytes, call: calls.Attach) -> calls.Attached:
        settings = self._context.settings
        if call.version > calls.VERSION:
            raise IncompatibleError(
                f"the client speaks control version {call.version}, "
                f"and the daemon {calls.VERSION}: upgrade the daemon"
            )
        if self._endpoint.text.startswith("tcp://") and not (
            settings.secret
            and hmac.compare_digest(call.proof, calls.derive(settings.secret, "proof"))
        ):
            raise AuthError("the secret is wrong")
        if len(self._clients) >= _MAX_CLIENTS:
            raise BusyError(f"the daemon already has {_MAX_CLIENTS} clients")
        client = _Client(secrets.token_bytes(16), route, self._context.now())
        client.session = Session(self._core, functools.partial(self._send, client))
        self._clients[client.token] = client
        address, lifeline = self._context.identity.address, self._endpoint.lifeline_name
        return calls.Attached(client.token, address, lifeline, settings.max_message_bytes)

    def _send(self, client: _Client, id: int, outcome: Any) -> None:
        if client.dropped:
            return
        sent = True
        if isinstance(outcome, calls.Allocated) and outcome.memory is not None:
            sent = not outcome.memory.on_host or self._share(client, id, outcome.memory)
            outcome = calls.Allocated(
                outcome.cache_id, None, getattr(outcome.memory.allocation, "exported", None)
            )
        if not (sent and self._post(client.route, id, outcome, client.lifeline)):
            self._context.after(0, lambda: self._drop(client))

    def _share(self, client: _Client, id: int, memory: Memory) -> bool:
        assert isinstance(memory.allocation, Segment)
        if client.lifeline is None:
            return False
        try:
            client.lifeline.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 3 * _LIFELINE_BYTES)
            packet = calls.DESCRIPTOR_MARK + id.to_bytes(8, "little")
            socket.send_fds(client.lifeline, [packet], [memory.allocation.fd])
            client.lifeline.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LIFELINE_BYTES)
        except (OSError, OverflowError):  # or a negative id, which no allocation of a client has
            return False
        return True

    def _post(
        self, route: bytes, id: int, outcome: Any, lifeline: socket.socket | None = None
    ) -> bool:
        failed = isinstance(outcome, KVLinkError)
        answer = (
            calls.Answer(id, None, Refusal.of(outcome)) if failed else calls.Answer(id, outcome)
        )
        body = calls.encode(answer)
        try:
            if not shortcut(lifeline, body):
                self._mailbox.send((route, body))
        except zmq.ZMQError:
            return False
        return True

    def _lifeline_event(self, fd: int) -> None:
        if fd == self._endpoint.lifelines.fileno():
            with contextlib.suppress(OSError):
                sock = self._endpoint.lifelines.accept()[0]
                sock.setblocking(False)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LIFELINE_BYTES)
                self._lifelines[sock.fileno()] = sock, self._context.now()
                self._mailbox.poller.register(sock, select.EPOLLIN)
            return
        if fd not in self._lifelines:
            return
        sock, owner = self._lifelines[fd]
        try:
            packet = sock.recv(calls.SHORTCUT_BYTES)
            if packet and isinstance(owner, _Client):
                self._message([owner.route, packet])
                return
            client = self._clients.get(packet)
            if isinstance(owner, float) and client is not None and client.lifeline is None:
                sock.send(b"+")
                client.lifeline, self._lifelines[fd] = sock, (sock, client)
                return
        except BlockingIOError:
            return
        except OSError:
            pass
        if isinstance(owner, _Client):
            self._drop(owner)
        else:
            self._unwatch(sock).close()

    def _unwatch(self, sock: socket.socket) -> socket.socket:
        del self._lifelines[sock.fileno()]
        self._mailbox.poller.unregister(sock)
        return sock

    def _sweep(self) -> None:
        now = self._context.now()
        stalled, self._swept = now - self._swept > _STALLED_S, now
        for client in list(self._clients.values()):
            if stalled:  # we were the silent one
                client.heard = now
            elif (client.early or not client.lifeline) and now - client.heard > calls.SILENCE_S:
                self._drop(client)
        for sock, owner in list(self._lifelines.values()):
            if isinstance(owner, float) and now - owner > _STALLED_S:
                self._unwatch(sock).close()

    def _drop(self, client: _Client) -> None:
        """Its lifeline closes last, as the word that nothing writes its memory any more."""
        if client.dropped:
            return
        client.dropped = True
        lifeline = client.lifeline and self._unwatch(client.lifeline)

        def ended() -> None:
            del self._clients[client.token]
            if lifeline is not None:
                lifeline.close()

        client.session.close(ended)

    def close(self) -> None:
        """Call when the core is idle."""
        self._stopped = True
        self._mailbox.wake()
        self._thread.join()
        with self._context.lock:
            for client in self._clients.values():
                client.dropped = True
        self._mailbox.close(linger_ms=200)
        for sock, _ in self._lifelines.values():
            sock.close()
        self._endpoint.close()
