"""Holds: who is using a cache or a key, and how to make them stop."""

from collections.abc import Callable
from dataclasses import dataclass

from kvlink.errors import KVLinkError

Revoke = Callable[[KVLinkError], None]


class Held:
    """Something that cannot end while it has holds."""

    def __init__(self) -> None:
        self.holds: dict[Hold, None] = {}
        self._waiting: list[Callable[[], None]] = []

    def hold(self, revoke: Revoke) -> "Hold":
        """`revoke` asks the owner to stop. It drops the hold once it no longer touches memory."""
        hold = Hold(self, revoke)
        self.holds[hold] = None
        return hold

    def revoke_all(self, reason: KVLinkError) -> None:
        for hold in list(self.holds):
            if hold in self.holds:
                hold.revoke(reason)

    def when_unheld(self, action: Callable[[], None]) -> None:
        self._waiting.append(action)
        self._act_if_unheld()

    def _act_if_unheld(self) -> None:
        while self._waiting and not self.holds:
            self._waiting.pop(0)()


@dataclass(slots=True, eq=False)
class Hold:
    held: Held
    revoke: Revoke

    def drop(self) -> None:
        self.held.holds.pop(self, None)
        self.held._act_if_unheld()
