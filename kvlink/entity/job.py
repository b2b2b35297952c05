"""A job: what one exchange on an entity is for."""

from collections.abc import Sequence
from typing import Literal

from kvlink.cache.runs import Runs
from kvlink.errors import KVLinkError
from kvlink.runtime.channel import Channel
from kvlink.transport import Route
from kvlink.wire.peer import Data, Done, Message

# Each has its own queue in a link, and its own share of connections, so none waits behind another.
Priority = Literal["control", "choice", "small", "bulk"]


class Job:
    """It ends once, under the lock, when its entity has stopped touching its memory."""

    expects: type[Message] = Done  # the reply
    pushes = False
    priority: Priority = "control"
    size = 0  # the bytes of its whole transfer

    def started(self, route: Route, channel: Channel) -> None:
        """An asker's job has left its link's queue."""

    def succeeded(self, reply: Message, path: str) -> None:
        raise NotImplementedError

    def failed(self, error: KVLinkError, *, broken: bool) -> None:
        """`broken`: the connection has ended, so the peer may not know."""
        raise NotImplementedError

    # The rest is called off the lock, and may block.

    def request(self, route: Route, channel: Channel) -> Message:
        raise NotImplementedError

    def examine(self, reply: Message, route: Route) -> None:
        """A reply of the expected kind has come."""

    def runs(self, header: Message | None) -> Sequence[Runs]:
        """Where its KV lies. `header` is the peer's last message."""
        raise NotImplementedError

    def paths(self, route: Route) -> Sequence[str]:
        """By which the receiver can read the KV that we send."""
        return ()

    def header(self, data: Data) -> Message:
        """The message that heads the KV that we send."""
        return data
