"""Where the core says what has happened. This one ignores it; `daemon.monitoring` listens."""

from typing import TYPE_CHECKING, Any

from kvlink.errors import KVLinkError

if TYPE_CHECKING:
    from kvlink.entity.guest import Tally
    from kvlink.entity.peer import Peer
    from kvlink.entity.transfer import Transfer


class Observer:
    """Called under the lock, so nothing here may block or raise."""

    def emit(self, kind: str, fields: dict[str, Any]) -> None:
        """An event that needs no counting."""

    def link_up(self, peer: "Peer", *, ours: bool) -> None:
        """`ours`: we made the link."""

    def link_down(self, peer: "Peer", error: KVLinkError, *, ours: bool, meant: bool) -> None:
        """`meant`: this daemon ended it."""

    def transfer_ended(self, transfer: "Transfer", error: KVLinkError | None) -> None:
        """A client's pull, push or copy."""

    def served(self, peer: "Peer", tally: "Tally") -> None:
        """A peer's pull or push has ended."""

    def refused(
        self, operation: str, key: object, traceparent: str | None, error: KVLinkError
    ) -> None:
        """A client's or a peer's request was turned away before it began."""
