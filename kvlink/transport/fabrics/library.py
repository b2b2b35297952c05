"""What a fabric's library must do."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

from kvlink.errors import InvalidRequestError
from kvlink.types import Ints
from kvlink.wire.peer import Ticket


class Registration(NamedTuple):
    address: int
    nbytes: int
    device: str


class Status(Enum):
    running = auto()
    done = auto()
    failed = auto()  # and nothing more will be written
    lost = auto()  # failed, but bytes may land until the library is closed


class Library(ABC):
    """One instance of a library. One thread calls it at a time, and anything may raise."""

    poll_s: ClassVar[float]  # the pause between polls of a read that has just begun

    @abstractmethod
    def __init__(self, name: str, host: str, device: str, *, serves: bool) -> None:
        """`name` never comes again. One that `serves` answers reads without being polled.

        `device` is the one that it is bound to, and the thread's current one; or else "cpu".
        """

    @classmethod
    def is_bound_to(cls, device: str) -> bool:
        """Whether an instance serves such a device only if it was started on it."""
        return False

    @abstractmethod
    def reaches(self, device: str) -> bool:
        """A library that takes a device's address for the host's may crash the process."""

    def alignment(self, device: str) -> int:
        """Of the addresses that it registers."""
        return 1

    @abstractmethod
    def register(self, region: Registration) -> None: ...

    @abstractmethod
    def deregister(self, region: Registration) -> None: ...

    @abstractmethod
    def describe(self, regions: Sequence[Registration]) -> bytes:
        """What a reader needs to reach these registered regions."""

    @abstractmethod
    def connect(self, ticket: Ticket) -> bool:
        """Get ready to read. No read from that server runs. False: it takes a new instance."""

    @abstractmethod
    def forget(self, server: str) -> None:
        """No read from that server runs."""

    @abstractmethod
    def start(self, ticket: Ticket, runs: Ints, device: str) -> Any:
        """Begin to read rows of (their address, our address, length)."""

    @abstractmethod
    def poll(self, read: Any) -> Status:
        """Never called again after anything but `running`."""

    @abstractmethod
    def close(self) -> None:
        """The only way to stop a read: afterwards the library touches no memory of ours."""


def has_rdma() -> bool:
    return os.path.exists("/dev/infiniband")


def missing(name: str, error: Exception) -> InvalidRequestError:
    return InvalidRequestError(
        f"transport {name!r} needs the {name} extra (pip install '.[{name}]' in a clone): {error}"
    )
