"""Ending a daemon's work: now (abort), or after a grace period (drain). All under the lock."""

import logging
import math
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from kvlink.entity.remote import Remote
from kvlink.entity.transfer import Transfer
from kvlink.errors import CancelledError

if TYPE_CHECKING:
    from kvlink.daemon.core import Core

log = logging.getLogger("kvlink")

_LOOK_S = 0.02
_LINGER_S = 0.2  # a peer that saw the link end before our last reply would fail its transfer


class Abort:
    """Stops these keys and our transfers that name them. With None, every key and transfer."""

    def __init__(self, core: "Core", names: Collection[str] | None, why: str) -> None:
        self._core, keys = core, core.context.keys
        self._keys = [key for key in keys.unended if names is None or key.name in names]
        self._transfers = [
            transfer
            for transfer in core.operations
            if isinstance(transfer, Transfer) and (names is None or _key_of(transfer) in names)
        ]
        guests = core.server.guests.values() if names is None else ()
        self._served = [(guest, tally) for guest in guests for tally in guest.running()]
        found = [key.name for key in self._keys] + list(map(_key_of, self._transfers))
        self.names = [name for name in dict.fromkeys(found) if name is not None]
        for key in self._keys:
            keys.release(key)
        for transfer in self._transfers:
            transfer.cancel(CancelledError(f"{transfer.what} was aborted {why}"))
        for guest, tally in self._served:
            guest.cut(tally, CancelledError(f"the transfer was aborted at the peer {why}"))

    def over(self) -> bool:
        """Whether all that was stopped has let go of its memory."""
        return not (
            any(key in self._core.context.keys.unended for key in self._keys)
            or any(transfer in self._core.operations for transfer in self._transfers)
            or any(tally.channels for _, tally in self._served)
        )


def _key_of(transfer: Transfer) -> str | None:
    return transfer.key if isinstance(transfer, Remote) else None


class Drain:
    """A daemon's one drain. It goes on if the client that asked for it has gone."""

    def __init__(self, core: "Core") -> None:
        self._core, self._context = core, core.context
        self.deadline = math.inf
        self.aborted: list[str] = []  # the keys that outlasted the grace period
        self.done = False
        self.waiting: list[Callable[[], None]] = []  # told before the home, which may then exit
        self.on_change: Callable[[], None] = lambda: None  # as it starts, and as it ends

    def begin(self, grace_s: float | None = None) -> None:
        """Again, it can only bring the end closer."""
        context = self._context
        grace_s = context.settings.drain_grace_s if grace_s is None else grace_s
        self.deadline = min(self.deadline, context.now() + grace_s)
        if not context.admission.draining:
            context.admission.drain()
            log.info("draining %d keys, for up to %g s", len(context.keys.live), grace_s)
            self.on_change()
            self._look()

    def _look(self) -> None:
        core, context = self._core, self._context
        busy = (
            context.keys.unended
            or any(isinstance(operation, Transfer) for operation in core.operations)
            or any(guest.running() for guest in core.server.guests.values())
        )
        if busy and context.now() < self.deadline:
            context.after(_LOOK_S, self._look)
            return
        if not busy:
            context.after(_LINGER_S, self._end)
            return
        abort = Abort(core, None, "at the end of a drain's grace period")
        self.aborted = abort.names
        log.warning("the drain's grace period is over: aborted %d keys", len(self.aborted))
        self._outwait(abort)

    def _outwait(self, abort: Abort) -> None:
        if abort.over():
            self._context.after(_LINGER_S, self._end)
        else:
            self._context.after(_LOOK_S, lambda: self._outwait(abort))

    def _end(self) -> None:
        self.done = True
        while self.waiting:
            self.waiting.pop()()
        self.on_change()
