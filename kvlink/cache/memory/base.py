"""What all memory has in common, and where tensors lie in an allocation."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvlink.cache.layout import reach
from kvlink.errors import BusyError, CapacityError
from kvlink.types import Ints
from kvlink.wire.peer import Layout

HUGE_PAGE = 2 << 20


class Storage(NamedTuple):
    address: int
    nbytes: int
    owner: object  # keeps the bytes alive


class Memory(ABC):
    """Where a cache's tensors are. It keeps them alive."""

    device = "cpu"
    allocation: "Allocation | None" = None  # None: the engine's own tensors
    pinned = False  # host memory that the daemon's devices reach where it lies

    @property
    @abstractmethod
    def bases(self) -> Ints:
        """Each tensor's address, as [layer, part]."""

    @abstractmethod
    def storages(self) -> list[Storage]:
        """The whole storages that the tensors lie in."""

    def require_unmoved(self) -> None:  # noqa: B027
        """Raise if the engine has moved the tensors since they were registered."""

    @property
    def on_host(self) -> bool:
        return self.device == "cpu"


class Addresses(Memory):
    """Memory that lies where it is said to, such as a peer's or a staging buffer."""

    def __init__(
        self,
        bases: Ints,
        device: str = "cpu",
        storages: Sequence[Storage] = (),
        pinned: bool = False,
    ) -> None:
        self._bases, self.device, self._storages, self.pinned = bases, device, storages, pinned

    @property
    def bases(self) -> Ints:
        return self._bases

    def storages(self) -> list[Storage]:
        return list(self._storages)


class Own(Addresses):
    """Bytes of kvlink's own, which a trial can set and look at by other means than it tries."""

    @abstractmethod
    def write(self, content: bytes) -> None: ...

    @abstractmethod
    def read(self) -> bytes: ...


class Allocation(ABC):
    """Bytes that the daemon allocated for one cache. Other caches may be views of them."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.given_back = nbytes, False
        self.mappers: set[object] = set()  # whoever would go on using the old bytes

    def require_unmapped(self) -> None:
        if self.mappers:
            raise BusyError(
                "a peer that does not answer still maps the cache, so it is asleep but keeps "
                "its memory: put it to sleep again when that peer has woken or exited"
            )

    @abstractmethod
    def memory(self, offsets: Ints) -> Memory:
        """Tensors at `offsets`, as [layer, part]."""

    def require_returnable(self) -> None:  # noqa: B027
        """Raise if `give_back` cannot be done."""

    @abstractmethod
    def give_back(self) -> None:
        """Return the bytes to the system. The tensors are unusable until `take_back`. Blocks."""

    @abstractmethod
    def take_back(self) -> None:
        """Zeroed bytes under the same tensors, perhaps at another address. Blocks."""


def pack(layout: Layout) -> tuple[Ints, int]:
    """Each tensor's offset in a segment, and its size. Layers are evenly spaced."""
    sizes = [reach(part) + -reach(part) % 256 for part in layout.parts]
    nbytes = sum(sizes) * len(layout.layer_ids)
    if nbytes >= 1 << 62:
        raise CapacityError(f"cannot allocate {nbytes} bytes")
    first = np.cumsum([0, *sizes[:-1]])
    offsets = np.arange(len(layout.layer_ids))[:, None] * sum(sizes) + first
    return offsets, nbytes + -nbytes % (HUGE_PAGE if nbytes > 4 * HUGE_PAGE else mmap.PAGESIZE)


def fits(layout: Layout, offsets: Ints, nbytes: int) -> bool:
    """Whether tensors at these offsets lie inside a segment of `nbytes`."""
    return all(
        int(column.min()) >= 0 and int(column.max()) + reach(part) <= nbytes
        for column, part in zip(offsets.T, layout.parts, strict=True)
    )


def holders(storages: Sequence[Storage], addresses: Ints) -> Ints:
    """For each address, the storage that reaches furthest among those that start no later."""
    starts, sizes = np.array([storage[:2] for storage in storages]).T
    order = starts.argsort()
    ends = (starts + sizes)[order]
    leads = np.where(ends == np.maximum.accumulate(ends), np.arange(len(ends)), 0)
    nearest = starts[order].searchsorted(addresses, "right") - 1
    found: Ints = order[np.maximum.accumulate(leads)[nearest]]
    return found


def base_table(layout: Layout, bases: bytes) -> Ints:
    """Addresses or offsets from another process, as [layer, part]."""
    return np.frombuffer(bases, "<i8").reshape(len(layout.layer_ids), len(layout.parts))
