"""Binding the control endpoint, privately."""

import contextlib
import fcntl
import os
import secrets
import shutil
import socket
import stat
from pathlib import Path

import zmq

from kvlink.errors import BusyError, InvalidRequestError, KVLinkError, LinkError
from kvlink.runtime import mailbox
from kvlink.settings import Settings
from kvlink.wire import control as calls


class Endpoint:
    """The ROUTER's address, and beside it a unix socket for lifelines.

    With `events` it is that address instead, which is just as private and has no lifelines.
    """

    def __init__(self, router: "zmq.Socket[bytes]", settings: Settings, events: str = "") -> None:
        self.text, self._settings = events or mailbox.endpoint(settings.control or ""), settings
        self._what = "events" if events else "control"
        self.lifeline_name = ""
        self._cleanup = contextlib.ExitStack()
        try:
            if self.text.startswith("ipc://"):
                self._bind_ipc(router, self.text.removeprefix("ipc://"))
            else:
                self._bind_tcp(router)
        except (OSError, zmq.ZMQError, LookupError) as error:
            self.close()
            cause = getattr(error, "strerror", None) or error
            raise LinkError(f"cannot open the {self._what} socket {self.text}: {cause}") from None
        except KVLinkError:
            self.close()
            raise

    def _bind_tcp(self, router: "zmq.Socket[bytes]") -> None:
        if self._settings.secret is None:
            what = "a control" if self._what == "control" else "an events"
            raise InvalidRequestError(f"{what} socket on {self.text} needs a secret")
        router.ipv6 = "[" in self.text
        router.curve_secretkey = mailbox.server_key(self._settings.secret)
        router.curve_server = True
        router.bind(mailbox.resolved(self.text))
        self.text = router.get_string(zmq.LAST_ENDPOINT)
        if self._what == "events":
            return
        self.lifeline_name = f"kvlink-{secrets.token_hex(16)}"
        self.lifelines = self._cleanup.enter_context(
            socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        )
        self.lifelines.bind(f"\0{self.lifeline_name}")
        self.lifelines.listen(128)

    def _bind_ipc(self, router: "zmq.Socket[bytes]", path: str) -> None:
        group = self._settings.control_group
        if not (folder := Path(path).parent).exists():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if group is not None:
                shutil.chown(folder, group=group)
                folder.chmod(0o750)
        # A second bind would take the path over, and strand the first daemon's clients.
        lock = os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        self._cleanup.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BusyError(f"another daemon already serves {self.text}") from None
        if self._what == "control":
            self.lifelines = self._listen(path + calls.LIFELINE_SUFFIX, socket.SOCK_SEQPACKET)
        router.set(zmq.USE_FD, self._listen(path, socket.SOCK_STREAM).detach())
        router.bind(self.text)

    def _listen(self, path: str, kind: int) -> socket.socket:
        """Nobody can connect before `listen`, and by then the mode is set."""
        if os.path.lexists(path):
            if not stat.S_ISSOCK(os.lstat(path).st_mode):
                raise InvalidRequestError(f"{path} exists and is not a socket: choose another path")
            os.unlink(path)
        sock = self._cleanup.enter_context(socket.socket(socket.AF_UNIX, kind))
        sock.bind(path)
        self._cleanup.callback(Path(path).unlink, missing_ok=True)
        if (group := self._settings.control_group) is not None:
            shutil.chown(path, group=group)
        os.chmod(path, 0o600 if group is None else 0o660)
        sock.listen(128)
        return sock

    def close(self) -> None:
        self._cleanup.close()
