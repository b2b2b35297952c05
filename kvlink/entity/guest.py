"""A link that a peer made to us, and the transfers it is in the middle of."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from kvlink.cache.keys import Expect
from kvlink.entity.peer import Peer
from kvlink.entity.stats import Stats
from kvlink.errors import BusyError, DeadlineError, KVLinkError, LinkError
from kvlink.runtime.channel import Channel
from kvlink.wire.peer import Stripe

_LATE_STRIPES_S = 10.0  # a failed transfer is remembered this long, to refuse the rest of it
_ABANDON_S = 1.5
_MAX_TALLIES = 1 << 16


@dataclass(slots=True, eq=False)
class Tally:
    id: int
    started: float
    deadline: float
    total_bytes: int
    nbytes: int = 0
    expect: Expect | None = None  # which cannot be covered without the rest of this transfer
    writes: bool = False
    key: str | None = None
    traceparent: str | None = None
    key_traceparent: str | None = None
    admitted: bool = False  # a push's whole share has been checked
    failed: KVLinkError | None = None
    given_up: KVLinkError | None = None
    channels: list[Channel] = field(default_factory=list)  # of its running stripes
    caches: set[int] = field(default_factory=set)  # that it has been admitted to


class Guest:
    def __init__(self, peer: Peer) -> None:
        self.peer, self.stats = peer, Stats()
        self.on_unused: list[Callable[[], None]] = []  # not empty while it is being unlinked
        self._tallies: dict[int, Tally] = {}
        self._draining: dict[Channel, int] = {}  # with the transfer of the refused stripe
        peer.on_ended = self._given_up

    def tally(self, stripe: Stripe, *, writes: bool) -> Tally:
        tally = self._tallies.get(stripe.transfer)
        if tally is None:
            if self.on_unused:
                raise LinkError("the peer is unlinking")
            if len(self._tallies) >= _MAX_TALLIES:
                raise BusyError(f"the link has {_MAX_TALLIES} unfinished or just failed transfers")
            now = self.peer.context.now()
            tally = Tally(stripe.transfer, now, now + stripe.timeout_s, stripe.total_bytes)
            tally.writes, tally.traceparent = writes, stripe.traceparent
            tally.key = name if isinstance(name := stripe.place.target, str) else None
            self._tallies[tally.id] = tally
            if not self.peer.serving:
                self.peer.serving = True
                self.peer.listen()
        elif tally.failed:
            raise tally.failed.with_traceback(None)
        return tally

    @property
    def transfers(self) -> int:
        return len(self.running())

    def running(self) -> list[Tally]:
        """Its transfers that have begun and not ended, whether or not a stripe is moving."""
        return [tally for tally in self._tallies.values() if tally.channels or not tally.failed]

    def cut(self, tally: Tally, error: KVLinkError) -> None:
        self.fail(tally, error)
        for channel in tally.channels:
            channel.interrupt(error)

    def moved(self, tally: Tally, nbytes: int) -> None:
        tally.nbytes += nbytes
        if tally.nbytes >= tally.total_bytes and not tally.failed:
            self._tallies.pop(tally.id, None)
            self.stats.add(tally.nbytes, self.peer.context.now() - tally.started)
            self.peer.context.observer.served(self.peer, tally)

    def fail(self, tally: Tally, error: KVLinkError) -> None:
        if tally.expect is not None:
            expect, tally.expect = tally.expect, None
            self.peer.context.keys.close(expect, error)
        if not tally.failed:
            tally.failed, tally.deadline = error, self.peer.context.now() + _LATE_STRIPES_S
            self.stats.failed += 1
            self.peer.context.observer.served(self.peer, tally)

    @contextlib.contextmanager
    def draining(self, transfer: int, channel: Channel) -> Iterator[None]:
        """Read past a refused stripe only while its pusher listens: then it waits for a hang-up."""
        with self.peer.context.lock:
            if (tally := self._tallies.get(transfer)) and tally.given_up:
                channel.interrupt(tally.given_up)
            self._draining[channel] = transfer
        try:
            yield
        finally:
            with self.peer.context.lock:
                del self._draining[channel]

    def _given_up(self, transfer: int) -> None:
        error = LinkError(f"{self.peer.address} gave up its transfer")
        if tally := self._tallies.get(transfer):
            context, expect, tally.expect = self.peer.context, tally.expect, None
            if expect is not None:  # an Abandon follows with the cause, unless it is lost
                context.after(_ABANDON_S, lambda: context.keys.close(expect, error))
            self.fail(tally, error)
        elif len(self._tallies) < _MAX_TALLIES:  # its first stripe may still be on the way
            now = self.peer.context.now()
            tally = Tally(transfer, now, now + _LATE_STRIPES_S, 0, failed=error)
            self._tallies[transfer] = tally
        else:
            return
        tally.given_up = error
        for channel in tally.channels + [c for c, id in self._draining.items() if id == transfer]:
            channel.interrupt(error)

    def fence(self, transfer: int) -> bool:
        """Stop a transfer. True once none of its stripes runs."""
        self._given_up(transfer)
        return not ((tally := self._tallies.get(transfer)) and tally.channels)

    def fail_all(self, error: KVLinkError) -> None:
        for tally in list(self._tallies.values()):
            self.fail(tally, error)

    def tick(self, now: float) -> None:
        self.peer.serving = self.peer.serving and bool(self._tallies)
        self.peer.tick(now)
        for tally in [tally for tally in self._tallies.values() if tally.deadline < now]:
            if tally.failed:
                del self._tallies[tally.id]
            else:
                self.fail(tally, DeadlineError(f"a push from {self.peer.address} ran out of time"))
        self.settle()

    def settle(self) -> None:
        if not self.on_unused or any(entity.owned for entity in self.peer.entities):
            return
        while self.on_unused and all(tally.failed for tally in self._tallies.values()):
            self.on_unused.pop()()

    def status(self) -> dict[str, Any]:
        return {
            "address": self.peer.address,
            "direction": "in",
            "state": "up",
            **self.peer.status(),
            "error": None,
            "queued": 0,
            "transfers": self.stats.status(),
        }
