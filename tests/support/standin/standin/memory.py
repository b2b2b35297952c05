"""The stand-in's memory: allocations that other processes can map, and who may reach what."""

import ctypes
import fcntl
import mmap
import os
import sys
import weakref
from typing import NamedTuple

import numpy as np
import torch

from standin import rules

OFFSET = 512  # of a storage in its allocation
room_bytes = 1 << 32  # the largest allocation that succeeds
blocks = weakref.WeakValueDictionary()  # by their storage's address
mappings = weakref.WeakSet()  # of other processes' blocks
ranges = {}  # by address

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_READ_WRITE, _FIXED = mmap.PROT_READ | mmap.PROT_WRITE, 0x10


class Range(NamedTuple):
    nbytes: int
    index: int | None  # the device that reaches it; None: it is pinned for all
    writable: bool = True


def pinned():
    return {
        address: found.nbytes for address, found in ranges.copy().items() if found.index is None
    }


def reachable(index, addresses, nbytes, write=False):
    known = sorted(
        (address, address + found.nbytes)
        for address, found in ranges.copy().items()
        if found.index in (None, index) and (found.writable or not write)
    )
    starts, ends = np.array([(0, 0), *known]).T
    addresses = np.asarray(addresses, np.int64)
    reach = np.maximum.accumulate(ends)[starts.searchsorted(addresses, "right") - 1]
    return bool((addresses + nbytes <= reach).all())


def require_reachable(index, addresses, nbytes, write=False):
    if not reachable(index, addresses, nbytes, write):
        rules.fail(f"device {index} touched memory that is not its own, mapped or pinned")


def adopt(storage, index):
    """A host's storage, for as long as it lives."""
    if storage.nbytes() and (address := storage.data_ptr()) not in ranges:
        ranges[address] = Range(storage.nbytes(), index)
        weakref.finalize(storage, ranges.pop, address, None)
    return storage


def pin(address, nbytes, writable):
    """False if the driver would refuse."""
    if any(at < address + nbytes and address < at + size for at, size in pinned().items()):
        rules.fail("memory was pinned twice")
    with open("/proc/self/maps") as maps:
        line = next(line for line in maps if int(line.split()[0].split("-")[1], 16) > address)
    if "no-pinning" in rules.faults or (writable and "w" not in line.split()[1]):
        return False
    ranges[address] = Range(nbytes, None, writable)
    return True


def unpin(address):
    del ranges[address]


class Bytes:
    """For `torch.from_numpy`, which keeps this alive."""

    def __init__(self, address, nbytes):
        self.address, self.size = address, nbytes
        self.__array_interface__ = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1"}

    def flat(self):
        return torch.from_numpy(np.asarray(self))


class Block(Bytes):
    """An allocation, which is also what a tensor's `untyped_storage` gives."""

    def __init__(self, nbytes, index):
        self.index, self.fd, self.base = index, None, None
        _require_room(nbytes)
        self.base = _libc.mmap(None, OFFSET + nbytes, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
        super().__init__(self.base + OFFSET, nbytes)
        self.resize_(nbytes)
        blocks[self.address] = self

    def data_ptr(self):
        return 0 if self.fd is None else self.address

    def nbytes(self):
        return 0 if self.fd is None else self.size

    def resize_(self, nbytes):
        """To nothing, or back. New bytes are rubbish, and no old mapping shows them."""
        self._free()
        if nbytes:
            _require_room(nbytes)
            self.fd = os.memfd_create("standin")
            os.ftruncate(self.fd, OFFSET + nbytes)
            _libc.mmap(
                self.base, OFFSET + nbytes, _READ_WRITE, mmap.MAP_SHARED | _FIXED, self.fd, 0
            )
            ctypes.memset(self.address, 0x5A, min(nbytes, 4 << 20))
            ranges[self.address] = Range(nbytes, self.index)

    def _free(self):
        if (fd := self.fd) is not None:
            self.fd = None
            del ranges[self.address]
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                rules.fail("memory was freed while a peer had it mapped")
            finally:
                _libc.mmap(
                    self.base,
                    OFFSET + self.size,
                    0,
                    mmap.MAP_PRIVATE | mmap.MAP_ANON | _FIXED,
                    -1,
                    0,
                )
                os.close(fd)

    def __del__(self, exiting=sys.is_finalizing):
        if self.base and not exiting():
            self._free()
            _libc.munmap(self.base, OFFSET + self.size)

    def handle(self):
        inode = os.fstat(self.fd).st_ino
        return f"{os.getpid()} {self.fd} {inode} {rules.PHYSICAL[self.index]}".encode()


def _require_room(nbytes):
    if nbytes > room_bytes:
        raise torch.OutOfMemoryError(f"out of memory. Tried to allocate {nbytes} bytes")


def free_and_total():
    """Unlike a driver, it counts only this process."""
    return room_bytes - sum(block.nbytes() for block in list(blocks.values())), room_bytes


def block_at(address):
    return next((b for b in list(blocks.values()) if b.base <= address < b.address + b.size), None)


class Mapping(Bytes):
    """Another process's whole block, under one device."""

    def __init__(self, handle, index, *, counted):
        """`counted`: torch keeps the block until we let go."""
        pid, fd, inode, physical = map(int, handle.split())
        ours, self.index = rules.PHYSICAL[index], index
        if pid == os.getpid():
            rules.fail("a process opened its own memory")
        if physical != ours and 2 in (physical, ours):
            raise RuntimeError("peer access is not supported between these two devices")
        fd = os.open(f"/proc/{pid}/fd/{fd}", os.O_RDWR)
        status = os.fstat(fd)
        assert status.st_ino == inode, "the memory has been freed"
        if not counted:
            fcntl.flock(fd, fcntl.LOCK_SH)
        garbled = "garbled-mappings" in rules.faults and not counted
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANON if garbled else mmap.MAP_SHARED
        super().__init__(
            _libc.mmap(None, status.st_size, _READ_WRITE, flags, fd, 0), status.st_size
        )
        ranges[self.address] = Range(self.size, index, writable=counted)  # a peer only reads
        mappings.add(self)
        weakref.finalize(self, _unmap, self.address, self.size, fd).atexit = False


def _unmap(address, nbytes, fd):
    del ranges[address]
    _libc.munmap(address, nbytes)
    os.close(fd)
