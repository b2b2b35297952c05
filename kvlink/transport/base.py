"""What every path must do. `paths.py` lists them, and nothing above this package names one.

Over the socket, the bytes follow their header. Over any other path the header carries an offer,
and the receiver reads the sender's memory itself. So only a cache's own daemon ever writes it.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kvlink.cache.memory import Memory
from kvlink.cache.plan import Move
from kvlink.cache.runs import Runs
from kvlink.runtime.channel import Channel
from kvlink.wire.peer import Card, Offer, Sample

CancelCheck = Callable[[], None]  # raises when the work must stop
Side = Literal["asker", "server"]

_MOST_STRIPES = 4096  # whatever a peer says of its chunks


class UnprovenError(Exception):
    """A path does not join the two ends. Its text says why, for `check` to show."""


@dataclass(slots=True)
class Evidence:
    """What one end shows the other, so that it can try each path out."""

    card: Card | None = None
    sample: Sample | None = None
    others: dict[str, bytes] = field(default_factory=dict)  # by path, in its own form
    chunk_bytes: int = 0  # the most that it packs at once; 0: it neither packs nor unpacks


@dataclass(slots=True)
class Trial:
    """Our end of the choice of a link's paths."""

    session: bytes  # names this life of the link, and is known only to its two ends
    side: Side
    wanted: str  # the transport
    check: CancelCheck
    shown: Evidence
    theirs: Evidence = field(default_factory=Evidence)  # once it has come
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # once it is over


class Ends(NamedTuple):
    """Where a move's two caches lie."""

    ours: Memory
    theirs: str  # a device, as the peer names it
    sending: bool

    @property
    def from_host(self) -> bool:
        return self.ours.on_host if self.sending else self.theirs == "cpu"

    @property
    def to_host(self) -> bool:
        return self.theirs == "cpu" if self.sending else self.ours.on_host

    def packed(self, move: Move, trial: Trial) -> list[Move]:
        """In stripes that the source can pack."""
        chunk_bytes = (trial.shown if self.sending else trial.theirs).chunk_bytes
        return move.split_under(max(chunk_bytes, move.nbytes // _MOST_STRIPES))


class Sending:
    """KV on its way out. The source's blocks may be read until `close` returns."""

    def __init__(self, offer: Offer | None) -> None:
        self.offer = offer

    def write(self, channel: Channel) -> bytes:
        """Send what follows the header, and return its digest if the channel keeps one."""
        return b""

    def close(self, *, abandoned: bool) -> None:
        """`abandoned`: the receiver never said that it has stopped reading."""


class Reader(ABC):
    """A path, as the receiving end of one link has proved it."""

    why = ""  # something that it should carry goes another way

    @abstractmethod
    def read(
        self, offer: Offer | None, target: Runs, channel: Channel, check: CancelCheck
    ) -> bytes:
        """Fill `target`, wherever it lies, and return the digest of what came over the channel.

        However this ends, nothing writes `target` afterwards.
        """

    def tick(self) -> None:  # noqa: B027
        """Called now and then under the daemon's lock, so it must not block."""

    def close(self) -> None:  # noqa: B027
        """The link has gone, and no read runs."""


class Path(ABC):
    """One way for KV to travel, for all the links of a daemon."""

    name: str  # in a result's `paths`
    transport: str  # by which a user asks for it

    def automatic(self) -> bool:
        """Whether the transport `auto` tries it."""
        return True

    def show(self, trial: Trial) -> None:  # noqa: B027
        """Add to `trial.shown` what lets the peer prove that it can read our memory."""

    @abstractmethod
    def prove(self, trial: Trial) -> Reader:
        """Read the peer's memory once, or raise `UnprovenError`."""

    @abstractmethod
    def send(self, source: Runs, channel: Channel, trial: Trial) -> Sending | None:
        """Get ready to send, before any header has gone out. None: it does not suit `source`."""

    @abstractmethod
    def stripes(self, move: Move, ends: Ends, connections: int, trial: Trial) -> list[Move] | None:
        """A large move, cut for so many connections. None: it will go another way. Never blocks."""

    def prepare(self, memory: Memory) -> None:  # noqa: B027
        """A cache is being registered, or has woken. An error refuses it."""

    def forget(self, memory: Memory) -> None:  # noqa: B027
        """A cache is being freed, or put to sleep. No transfer uses it."""

    def close(self) -> None:  # noqa: B027
        """The daemon is closing, and has had every cache forgotten."""
