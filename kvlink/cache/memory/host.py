"""Host memory: segments that other processes can map, and arrays."""

import ctypes
import fcntl
import io
import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvlink.cache.memory.base import HUGE_PAGE, Allocation, Own, Storage
from kvlink.errors import BusyError, CapacityError
from kvlink.runtime import descriptors
from kvlink.types import Ints

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 22, 23, 25
_PUNCH_HOLE = 0x3  # with FALLOC_FL_KEEP_SIZE
_STEP = 256 << 20

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _Exposed:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def view(
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None = None,
    itemsize: int = 1,
    owner: object = None,
) -> NDArray[Any]:
    """An array over raw memory, which keeps `owner` alive."""
    kind = "|u1" if itemsize == 1 else f"|V{itemsize}"
    interface = {"data": (address, False), "shape": shape, "strides": strides, "typestr": kind}
    return np.asarray(_Exposed(interface | {"version": 3}, owner))


class Mapped:
    """A memfd in this process's memory, until the last reference to it goes."""

    def __init__(self, fd: int, nbytes: int, *, writable: bool) -> None:
        # Huge pages need an aligned address, so reserve more and place the mapping inside.
        room = nbytes + HUGE_PAGE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        start = _mapped(_libc.mmap(None, room, 0, flags, -1, 0), nbytes)
        weakref.finalize(self, _unmap, start, room, os.getpid()).atexit = False
        self.address, self.nbytes = start + -start % HUGE_PAGE, nbytes
        access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        flags = mmap.MAP_SHARED | _MAP_FIXED
        _mapped(_libc.mmap(self.address, nbytes, access, flags, fd, 0), nbytes)

    def keep_from_forks(self) -> None:
        """For memory under no tensor of the user's: a child that touched it would crash."""
        _libc.madvise(self.address, self.nbytes, mmap.MADV_DONTFORK)

    def populate(self, *, writable: bool) -> None:
        """Take the page faults now, on huge pages where the kernel gives them. Both are hints."""
        populate = _MADV_POPULATE_WRITE if writable else _MADV_POPULATE_READ
        for advice in (_MADV_COLLAPSE, populate):
            _libc.madvise(self.address, self.nbytes, advice)

    def array(self) -> NDArray[np.uint8]:
        return view(self.address, (self.nbytes,), owner=self)


def _unmap(address: int, nbytes: int, pid: int) -> None:
    if pid == os.getpid():  # a forked child may have something else there
        _libc.munmap(address, nbytes)


def memfd(name: str) -> io.FileIO:
    flags = os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
    return descriptors.own(lambda: io.FileIO(os.memfd_create(name, flags)))


def _mapped(address: int, nbytes: int) -> int:
    if address == -1:
        raise CapacityError(f"cannot map {nbytes} bytes: {os.strerror(ctypes.get_errno())}")
    return address


class Segment(Allocation):
    """Host memory that other processes can map. Its pages exist from the start."""

    def __init__(self, name: str, nbytes: int) -> None:
        super().__init__(nbytes)
        self.name = name
        try:
            _require_room(nbytes, nbytes)
            self.fd = (file := memfd(name)).fileno()
            weakref.finalize(self, file.close).atexit = False
            os.ftruncate(self.fd, nbytes)
            # Nobody who maps it can shrink it under us, which would be a SIGBUS.
            fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
            self.mapped = Mapped(self.fd, nbytes, writable=True)
        except OSError as error:
            raise CapacityError(f"cannot allocate {nbytes} bytes: {error.strerror}") from None
        self._fill()

    def memory(self, offsets: Ints | None = None) -> "SegmentMemory":
        return SegmentMemory(self, offsets)

    def give_back(self) -> None:
        """Give its pages back. They leave every process that maps it, and the mappings stay."""
        self.require_unmapped()  # a device would keep the old pages
        if _libc.fallocate(self.fd, _PUNCH_HOLE, 0, self.mapped.nbytes):
            why = os.strerror(ctypes.get_errno())
            raise BusyError(f"the kernel does not take the memory back: {why}")

    def take_back(self) -> None:
        """Zeroed pages again: all of them, or none."""
        try:
            self.give_back()  # of what was written in the meantime
        except BusyError:  # so they never left
            self.mapped.array().fill(0)
        try:
            self._fill()
        except CapacityError:
            self.give_back()
            raise

    def _fill(self) -> None:
        nbytes = self.mapped.nbytes
        try:
            for done in range(0, nbytes, _STEP):
                _require_room(nbytes - done, nbytes)  # others allocate too
                self._back(done, min(_STEP, nbytes - done))
        except OSError as error:
            raise CapacityError(f"cannot allocate {nbytes} bytes: {error.strerror}") from None
        self.mapped.populate(writable=True)

    def _back(self, start: int, nbytes: int) -> None:
        # Collapsing a range with one page in it fills the rest, sooner than small pages would.
        for offset in range(start, start + nbytes, HUGE_PAGE):
            os.posix_fallocate(self.fd, offset, 1)
        _libc.madvise(self.mapped.address + start, nbytes, _MADV_COLLAPSE)
        os.posix_fallocate(self.fd, start, nbytes)


def _require_room(needed: int, asked: int) -> None:
    """Refuse now what the kernel would answer later, by killing a process."""
    room = min(_rooms(), default=needed)
    if needed > room:
        raise CapacityError(
            f"cannot allocate {asked} bytes: only {max(0, room) + asked - needed} are available"
        )


def _rooms() -> list[int]:
    """Bytes left on the machine, and in each control group that holds this process."""
    rooms = [1024 * _field(Path("/proc/meminfo"), "MemAvailable:")]
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers == "":
            root, names = Path("/sys/fs/cgroup"), ("memory.max", "memory.current", "")
        elif "memory" in controllers.split(","):
            root = Path("/sys/fs/cgroup/memory")
            names = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
        else:
            continue
        for group in (Path(path), *Path(path).parents):
            folder = root / group.relative_to("/")
            try:
                limit, used = (int((folder / name).read_text()) for name in names[:2])
                stat = folder / "memory.stat"
                cached = sum(_field(stat, f"{names[2]}{k}_file") for k in ("active", "inactive"))
            except (OSError, ValueError):  # no such group here, or no limit
                continue
            rooms.append(limit - used + cached - (16 << 20))
    return rooms


def _field(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])


class ArrayMemory(Own):
    """Tensors at `offsets` in a numpy array."""

    def __init__(self, array: NDArray[Any], offsets: Ints | None = None) -> None:
        self.array, whole = array, Storage(array.ctypes.data, array.nbytes, array)
        offsets = np.zeros((1, 1), np.int64) if offsets is None else offsets
        super().__init__(offsets + whole.address, storages=[whole])

    def write(self, content: bytes) -> None:
        self.array[:] = np.frombuffer(content, np.uint8)

    def read(self) -> bytes:
        return self.array.tobytes()


class SegmentMemory(ArrayMemory):
    allocation: Segment

    def __init__(self, segment: Segment, offsets: Ints | None) -> None:
        super().__init__(segment.mapped.array(), offsets)
        self.allocation = segment
