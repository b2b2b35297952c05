"""Vectored system calls, through ctypes so that the GIL is free while they run.

Any of them may move less than it was given (a signal is enough, even with MSG_WAITALL), so each
goes on from the byte where the last stopped. That is also why recvmmsg is not used: it starts its
next message after a short one.
"""

import ctypes
import errno
import os
import socket
from collections.abc import Callable, Iterable

import numpy as np

from kvlink.types import Ints

_IOV_MAX = 1024
_IOVEC_BYTES = 16
_NOSIGNAL, _WAITALL = int(socket.MSG_NOSIGNAL), int(socket.MSG_WAITALL)


class _Header(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_length", ctypes.c_uint),
        ("vectors", ctypes.c_void_p),
        ("count", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("control_length", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


_libc = ctypes.CDLL(None, use_errno=True)
for _call in (_libc.sendmsg, _libc.recvmsg):
    _call.argtypes = [ctypes.c_int, ctypes.POINTER(_Header), ctypes.c_int]
    _call.restype = ctypes.c_ssize_t
_readv = _libc.process_vm_readv
_readv.argtypes = (ctypes.c_int, *(ctypes.c_void_p, ctypes.c_ulong) * 2, ctypes.c_ulong)
_readv.restype = ctypes.c_ssize_t


class _Cursor:
    """A position in a stream of (address, length) arrays. It edits them as it goes."""

    def __init__(self, arrays: Iterable[Ints]) -> None:
        self._arrays = iter(arrays)
        self._load()

    def _load(self) -> None:
        self._vectors = next(self._arrays)
        self._address = self._vectors.__array_interface__["data"][0]
        self._ends: Ints | None = None
        self._at = self._done = 0

    def ahead(self) -> tuple[int, int]:
        """The address and count of the next iovecs."""
        left = len(self._vectors) - self._at
        return self._address + self._at * _IOVEC_BYTES, min(left, _IOV_MAX)

    def advance(self, nbytes: int) -> None:
        """Move on, to a byte that exists."""
        if self._ends is None:
            self._ends = self._vectors[:, 1].cumsum()
        self._done += nbytes
        self._at = int(self._ends.searchsorted(self._done, "right"))
        if self._at == len(self._vectors):
            self._load()
            return
        address, length = self._vectors[self._at].tolist()
        left = int(self._ends[self._at]) - self._done
        if left != length:
            self._vectors[self._at] = address + length - left, left


def _moved(count: int) -> int:
    if count > 0:
        return count
    if count == 0:
        raise EOFError
    code = ctypes.get_errno()
    if code != errno.EINTR:
        raise OSError(code, os.strerror(code))
    return 0


def _stream(
    call: Callable[..., int], fd: int, flags: int, arrays: Iterable[Ints], nbytes: int
) -> None:
    cursor, header = _Cursor(arrays), _Header()
    while True:
        header.vectors, header.count = cursor.ahead()
        moved = _moved(call(fd, header, flags))
        nbytes -= moved
        if not nbytes:
            return
        cursor.advance(moved)


def send(fd: int, arrays: Iterable[Ints], nbytes: int) -> None:
    _stream(_libc.sendmsg, fd, _NOSIGNAL, arrays, nbytes)


def receive(fd: int, arrays: Iterable[Ints], nbytes: int) -> None:
    _stream(_libc.recvmsg, fd, _WAITALL, arrays, nbytes)


class ProcessReader:
    """Reads a stream out of another process's memory. `check` raises to stop it."""

    def __init__(self, pid: int, theirs: Iterable[Ints], check: Callable[[], None]) -> None:
        self._pid, self._remote, self._check = pid, _Cursor(theirs), check
        self._moved = 0

    def read(self, ours: Iterable[Ints], nbytes: int) -> None:
        """The stream's next `nbytes`, which `ours` hold exactly."""
        local = _Cursor(ours)
        while True:
            self._check()
            if self._moved:
                self._remote.advance(self._moved)
            self._moved = _moved(_readv(self._pid, *local.ahead(), *self._remote.ahead(), 0))
            nbytes -= self._moved
            if not nbytes:
                return
            local.advance(self._moved)


def one_run(address: int, nbytes: int) -> list[Ints]:
    return [np.array([[address, nbytes]], np.int64)]
