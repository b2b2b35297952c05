"""The control and event sockets: bound privately, and then served."""

import contextlib
import fcntl
import io
import os
import secrets
import shutil
import socket
import stat
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from kvlink.errors import BusyError, InvalidRequestError, LinkError
from kvlink.runtime import descriptors
from kvlink.runtime.base import Runtime
from kvlink.runtime.pipes import Acceptor, Handler, Pipe
from kvlink.runtime.zmtp import ZmtpPipe
from kvlink.settings import Settings
from kvlink.wire import control

_BACKLOG = 1024


class Endpoint:
    """A ZeroMQ ROUTER for control, or a PUB for events. Control has a unix socket beside it."""

    def __init__(
        self, runtime: Runtime, settings: Settings, what: Literal["control", "events"], text: str,
        limit: int, backlog: int,
    ) -> None:  # fmt: skip
        """`limit` is of a message's bytes, and `backlog` of the messages that wait for one peer."""
        self._runtime, self._settings, self._what, self.text = runtime, settings, what, text
        self.limit, self.backlog = limit, backlog
        self.local_name = ""  # of that unix socket, where it has no path
        self._served: set[Acceptor] = set()
        self._pipes: weakref.WeakSet[Pipe] = weakref.WeakSet()
        with contextlib.ExitStack() as self._opened:
            try:
                self._bind_ipc() if text.startswith("ipc://") else self._bind_tcp()
            except (OSError, LookupError) as error:
                cause = getattr(error, "strerror", None) or error
                raise LinkError(f"cannot open the {what} socket {text}: {cause}") from None
            self._opened = self._opened.pop_all()

    def _bind_tcp(self) -> None:
        from kvlink.runtime.zeromq import CurveServer  # libzmq, only where it is used

        if (secret := self._settings.secret) is None:
            what = "a control" if self._what == "control" else "an events"
            raise InvalidRequestError(f"{what} socket on {self.text} needs a secret")
        self._server = CurveServer(self._runtime, routes=self._what == "control")
        self._opened.callback(self._server.close)
        self.text = self._server.bind(self.text, secret, self.limit, self.backlog)
        if self._what == "control":
            self.local_name = f"kvlink-{secrets.token_hex(16)}"
            self.local = self._unix(socket.SOCK_SEQPACKET)
            self.local.bind(f"\0{self.local_name}")
            self.local.listen(_BACKLOG)

    def _bind_ipc(self) -> None:
        path, group = self.text.removeprefix("ipc://"), self._settings.control_group
        if not (folder := Path(path).parent).exists():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if group is not None:
                shutil.chown(folder, group=group)
                folder.chmod(0o750)
        # A second bind would take the path over, and strand the first daemon's clients.
        flags = os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW
        lock = descriptors.own(lambda: io.FileIO(os.open(f"{path}.lock", flags, 0o600)))
        try:
            fcntl.flock(self._opened.enter_context(lock), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BusyError(f"another daemon already serves {self.text}") from None
        if self._what == "control":
            self.local = self._listen(path + control.LOCAL_SUFFIX, socket.SOCK_SEQPACKET)
        self._stream = self._listen(path, socket.SOCK_STREAM)

    def _unix(self, kind: int) -> socket.socket:
        return self._opened.enter_context(descriptors.own(socket.socket, socket.AF_UNIX, kind))

    def _listen(self, path: str, kind: int) -> socket.socket:
        """Nobody can connect before `listen`, and by then the mode is set."""
        if os.path.lexists(path):
            if not stat.S_ISSOCK(os.lstat(path).st_mode):
                raise InvalidRequestError(f"{path} exists and is not a socket: choose another path")
            os.unlink(path)
        sock = self._unix(kind)
        sock.bind(path)
        self._opened.callback(Path(path).unlink, missing_ok=True)
        if (group := self._settings.control_group) is not None:
            shutil.chown(path, group=group)
        os.chmod(path, 0o600 if group is None else 0o660)
        sock.listen(_BACKLOG)
        return sock

    def serve(self, handler: Handler) -> None:
        """Call under the lock."""
        if self.text.startswith("tcp://"):
            self._server.serve(handler)
            return
        kind = b"ROUTER" if self._what == "control" else b"PUB"
        self.accept(self._stream, lambda sock: ZmtpPipe(
            self._runtime, sock, handler, self.limit, self.backlog, kind
        ))  # fmt: skip

    def accept(
        self, sock: socket.socket, make: Callable[[socket.socket], Pipe], refusal: bytes = b""
    ) -> None:
        self._served.add(
            Acceptor(self._runtime, sock, lambda s: self._pipes.add(make(s)), refusal=refusal)
        )

    def close(self) -> None:
        with self._runtime.lock:
            for acceptor in self._served:
                acceptor.close()
            for pipe in list(self._pipes):
                pipe.close()
        self._opened.close()
