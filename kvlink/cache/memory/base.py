"""What all memory has in common, and where tensors lie in an allocation."""

import mmap
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from kvlink.cache.layout import reach
from kvlink.errors import CapacityError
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


class Allocation(ABC):
    """Bytes that the daemon allocated for one cache. Other caches may be views of them."""

    nbytes: int
    given_back = False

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


def base_table(layout: Layout, bases: bytes) -> Ints:
    """Addresses or offsets from another process, as [layer, part]."""
    return np.frombuffer(bases, "<i8").reshape(len(layout.layer_ids), len(layout.parts))
