"""Keeps leases alive from a thread, since one step of an engine may outlast them."""

import contextlib
import threading
import time
from collections import deque
from dataclasses import dataclass

import kvlink
from kvlink.engines.vllm.messages import Ticket
from kvlink.engines.vllm.stats import Stats

_TICK_S = 0.1
_RENEWALS_A_LEASE = 3
# A decoder that has not stepped for so long is paused or hung, and must not pin another server's
# blocks for ever. vLLM gives up on a step after the same time.
_LONGEST_STEP_S = 300


@dataclass
class _Kept:
    peers: tuple[str, ...]  # none for a key of ours
    lease_s: float
    due: float
    awaited: bool = True  # until it is pulled or released, when a renewal may well find it gone


class Renewals:
    """The engine's thread calls every method."""

    def __init__(self, node: kvlink.Client, stats: Stats) -> None:
        self._node, self._stats, self._stepped = node, stats, time.monotonic()
        self._kept: dict[str, _Kept] = {}
        self._told = deque[tuple[str, str, _Kept | None, kvlink.Handle[None] | Exception]]()
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="kvlink-renewals", daemon=True).start()

    def keep_ours(self, key: str, lease_s: float) -> None:
        self._kept[key] = _Kept((), lease_s, time.monotonic() + lease_s / _RENEWALS_A_LEASE)

    def keep(self, ticket: Ticket) -> None:
        """It is renewed at the next tick, since we cannot tell how long it was on its way."""
        self._kept[ticket.key] = _Kept(ticket.peers, ticket.lease_s, 0)

    def pulling(self, key: str) -> None:
        if kept := self._kept.get(key):
            kept.awaited = False

    def drop(self, key: str) -> None:
        self.pulling(key)
        self._kept.pop(key, None)

    def lend(self, key: str) -> None:
        """A key of ours gets one whole lease from now."""
        self.drop(key)
        self._renew_ours(key)

    def release(self, ticket: Ticket) -> None:
        self.drop(ticket.key)
        self._tell("release", ticket.key, ticket.peers, None)

    def step(self) -> None:
        """Count what has failed."""
        self._stepped = time.monotonic()
        while self._told and (isinstance(end := self._told[0][3], Exception) or end.done()):
            operation, key, kept, _ = self._told.popleft()
            error = end if isinstance(end, Exception) else end.exception()
            if isinstance(error, Exception) and (kept is None or kept.awaited):
                self._stats.failure(operation, f"key {key!r}", error)

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.wait(_TICK_S):
            now = time.monotonic()
            for key, kept in self._kept.copy().items():
                if kept.due <= now:
                    kept.due = now + kept.lease_s / _RENEWALS_A_LEASE
                    if not kept.peers:
                        self._renew_ours(key)
                    elif now - self._stepped < _LONGEST_STEP_S:
                        self._tell("renew", key, kept.peers, kept)

    def _renew_ours(self, key: str) -> None:
        with contextlib.suppress(kvlink.KVLinkError):  # its lease says what became of it
            self._node.renew(key)

    def _tell(self, operation: str, key: str, peers: tuple[str, ...], kept: _Kept | None) -> None:
        tell = self._node.renew if kept else self._node.release
        for peer in peers:  # apart, so that a dead rank does not stop the others
            try:
                self._told.append((operation, key, kept, tell(key, peer)))
            except kvlink.KVLinkError as error:
                self._told.append((operation, key, kept, error))
