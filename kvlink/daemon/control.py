"""The control service: clients in other processes. It runs under the lock.

A client sends all its calls on the unix socket, or else all of them over ZeroMQ. One on ZeroMQ that
is on this host holds the unix socket too, but only for descriptors and as proof of exit.
"""

import functools
import hmac
import secrets
import socket
from typing import Any

from msgspec import Raw

from kvlink.cache.memory.host import Segment
from kvlink.daemon.admin import Drain
from kvlink.daemon.core import Core
from kvlink.daemon.endpoint import Endpoint
from kvlink.daemon.session import Session
from kvlink.errors import (
    AuthError,
    BusyError,
    CapacityError,
    ClosedError,
    IncompatibleError,
    InvalidRequestError,
    KVLinkError,
)
from kvlink.runtime.pipes import Pipe, Sender, packets, unpacked
from kvlink.runtime.sockets import credentials
from kvlink.wire import control
from kvlink.wire.peer import Refusal

BACKLOG = 1 << 19  # answers that may wait for one client: more than all its keys ending at once

_MAX_CLIENTS = 1024
_TOKEN_BYTES = 16
_STALLED_S = 5.0


def _encoded(id: int, outcome: Any) -> bytes:
    if isinstance(outcome, KVLinkError):
        return control.encode(control.Answer(id, None, Refusal.of(outcome)))
    return control.encode(control.Answer(id, outcome))


class _UnixPipe(Pipe):
    """A connection to the unix socket."""

    _handler: "Control"

    def send(self, *frames: bytes, fds: tuple[int, ...] = ()) -> bool:
        *first, last = packets(frames[0])
        return all(map(self.write, first)) and self.write(last, fds)

    def _received(self, data: bytes) -> None:
        if len(data) == _TOKEN_BYTES and self._handler.join(self, data):
            # Release 0.1 would send short calls here too, unless it cannot.
            self.socket.shutdown(socket.SHUT_RD)
            self.reads = False
            self.write(b"+")
        elif (body := unpacked(self._partial, data)) is not None:
            self._handler.message(self, [body])


class _Client:
    def __init__(self, core: Core, drain: Drain, sender: Sender) -> None:
        self._runtime, self.sender, self.heard = core.runtime, sender, core.runtime.now()
        self.token = secrets.token_bytes(_TOKEN_BYTES)
        self.local = sender if isinstance(sender, _UnixPipe) else None
        self.session = Session(core, drain, self.send, lambda entry: Raw(control.encode(entry)))
        self.dropped = False

    def send(self, id: int, outcome: object) -> None:
        try:
            if not (self.dropped or self._deliver(id, outcome)):
                self._runtime.lock.defer(self.drop)
        except OSError as error:  # no descriptor is left to pass
            assert isinstance(outcome, control.Allocated)
            self.session.handle(0, control.Free(outcome.cache_id))
            self.send(id, CapacityError(f"cannot pass the cache's memory: {error.strerror}"))

    def _deliver(self, id: int, outcome: object) -> bool:
        if not isinstance(outcome, control.Allocated) or (allocation := outcome.memory) is None:
            return self.sender.send(_encoded(id, outcome))
        if not isinstance(allocation, Segment):
            from kvlink.cache.memory import reclaim  # which imports torch

            if self.local is not None:
                reclaim.after_exit(credentials(self.local.socket)[0], allocation)
            shared = control.Allocated(outcome.cache_id, None, allocation.exported)
            return self.sender.send(_encoded(id, shared))
        body, fds = _encoded(id, control.Allocated(outcome.cache_id)), (allocation.fd,)
        if self.local is None or self.local is self.sender:
            return self.local is not None and self.local.send(body, fds=fds)
        packet = control.DESCRIPTOR_MARK + id.to_bytes(8, "little", signed=id < 0)
        return self.local.write(packet, fds) and self.sender.send(body)

    def drop(self) -> None:
        """Its unix socket closes last, as the word that nothing writes its memory any more."""
        self.dropped = True
        self.session.close()
        if self.local is not None:
            self.session.ended.then(self.local.close)


class Control:
    def __init__(self, core: Core, drain: Drain, endpoint: Endpoint) -> None:
        self._core, self._drain, self._endpoint, self._runtime = core, drain, endpoint, core.runtime
        self._clients: dict[bytes, _Client] = {}
        self._owners: dict[Sender, _Client] = {}  # of the unix socket's connections
        self._strangers: dict[Pipe, float] = {}  # the others, with when they came
        self._swept = core.runtime.now()

    def start(self) -> None:
        """Call under the lock."""
        endpoint = self._endpoint
        full = CapacityError("the daemon is out of descriptors: raise its limit of open files")
        endpoint.accept(endpoint.local, self._accepted, *packets(_encoded(control.ATTACH_ID, full)))
        endpoint.serve(self)
        self._sweep()

    def _accepted(self, sock: socket.socket) -> Pipe:
        pipe = _UnixPipe(self._runtime, sock, self, self._endpoint.limit, self._endpoint.backlog)
        self._strangers[pipe] = self._runtime.now()
        return pipe

    def join(self, local: _UnixPipe, token: bytes) -> bool:
        """Give a client on ZeroMQ its unix socket."""
        client = self._clients.get(token)
        if client is None or client.local is not None or self._strangers.pop(local, None) is None:
            return False
        client.local, self._owners[local] = local, client
        return True

    def message(self, sender: Sender, frames: list[bytes]) -> None:
        id = 0
        try:
            if len(frames) != 1:
                raise InvalidRequestError(f"malformed message: {len(frames)} frames")
            envelope = control.decode_envelope(frames[0])
            id, client = envelope.call_id, self._clients.get(envelope.token)
            call = control.decode_call(envelope.call)
            if client is None:
                if not isinstance(call, control.Attach):
                    raise ClosedError("the daemon has restarted, or has dropped this client")
                sender.send(_encoded(id, self._attach(sender, call)))
                return
        except KVLinkError as error:
            self._core.monitor.count(error)
            sender.send(_encoded(id, error))
            return
        client.heard = self._runtime.now()
        if client.sender != sender:  # it has connected again, so calls may have been lost
            client.drop()
        elif isinstance(call, control.Detach):
            client.session.close()
            client.session.ended.then(functools.partial(client.send, id, None))
        else:
            client.session.handle(id, call)

    def _attach(self, sender: Sender, call: control.Attach) -> control.Attached:
        settings = self._core.settings
        if call.version > control.VERSION:
            raise IncompatibleError(
                f"the client speaks control version {call.version}, "
                f"and the daemon {control.VERSION}: upgrade the daemon"
            )
        if self._endpoint.text.startswith("tcp://") and not (
            settings.secret
            and hmac.compare_digest(call.proof, control.derive(settings.secret, "proof"))
        ):
            raise AuthError("the secret is wrong")
        if len(self._clients) >= _MAX_CLIENTS:
            raise BusyError(f"the daemon already has {_MAX_CLIENTS} clients")
        if sender in self._owners:
            raise InvalidRequestError("this client is already attached")
        client = _Client(self._core, self._drain, sender)
        self._clients[client.token] = client
        client.session.ended.then(lambda: self._clients.__delitem__(client.token))
        if client.local is not None:
            self._owners[sender] = client
            del self._strangers[client.local]
        address, local = self._core.entities.identity.address, self._endpoint.local_name
        return control.Attached(client.token, address, local, settings.max_message_bytes)

    def closed(self, sender: Sender) -> None:
        if isinstance(sender, Pipe):
            self._strangers.pop(sender, None)
        if client := self._owners.pop(sender, None):
            client.drop()

    def _sweep(self) -> None:
        now = self._runtime.now()
        self._runtime.after(control.PING_S, self._sweep)
        stalled, self._swept = now - self._swept > _STALLED_S, now
        for client in list(self._clients.values()):
            if stalled:  # we were the silent one
                client.heard = now
            elif client.local is None and now - client.heard > control.SILENCE_S:
                client.drop()
        for pipe, came in list(self._strangers.items()):
            if now - came > _STALLED_S and not stalled:
                pipe.close()
