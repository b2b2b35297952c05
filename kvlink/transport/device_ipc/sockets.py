"""This path's own sockets. They have no files, so both ends must share a network namespace."""

import contextlib
import functools
import os
import secrets
import select
import socket
import threading
from collections.abc import Callable

from kvlink.runtime import descriptors
from kvlink.runtime.sockets import credentials
from kvlink.wire.ipc import Invitation

_SHORTAGE_S = 0.1


def start(name: str, work: Callable[[], None]) -> threading.Thread:
    (thread := threading.Thread(target=work, name=f"kvlink-{name}", daemon=True)).start()
    return thread


def _address(name: bytes) -> str:
    return f"\0kvlink-devices-{name.hex()}"


def dial(pid: int, invitation: Invitation, undo: contextlib.ExitStack) -> socket.socket:
    """It does not block. `undo` closes the socket."""
    sock = undo.enter_context(descriptors.own(socket.socket, socket.AF_UNIX))
    sock.setblocking(False)  # a full queue is a refusal
    sock.connect(_address(invitation.socket))
    sock.setblocking(True)
    if credentials(sock)[0] != pid:
        raise ConnectionRefusedError("another process listens there")
    sock.sendall(invitation.token, socket.MSG_NOSIGNAL)
    return sock


class Listener:
    """Gives each connection of our own user's to `serve`, on a thread."""

    def __init__(self, serve: Callable[[socket.socket], None]) -> None:
        self.name, self._serve, self._closing = secrets.token_bytes(16), serve, threading.Event()
        with contextlib.ExitStack() as undo:
            self._socket = undo.enter_context(descriptors.own(socket.socket, socket.AF_UNIX))
            self._socket.setblocking(False)
            self._socket.bind(_address(self.name))
            self._socket.listen()
            self._thread = start("importers", self._accept)
            undo.pop_all()

    def _accept(self) -> None:
        (poller := select.poll()).register(self._socket, select.POLLIN)
        while poller.poll() and not self._closing.is_set():
            try:
                with contextlib.ExitStack() as undo:
                    sock = undo.enter_context(descriptors.own(lambda: self._socket.accept()[0]))
                    if credentials(sock)[1] == os.geteuid():
                        start("export", functools.partial(self._serve, sock))
                        undo.pop_all()
            except (OSError, RuntimeError):  # out of descriptors or threads
                self._closing.wait(_SHORTAGE_S)

    def close(self) -> None:
        self._closing.set()
        with self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)
            self._thread.join()
