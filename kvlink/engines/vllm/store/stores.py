"""The scheduler's view of the stores: it asks them, and never waits for an answer."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

import kvlink
from kvlink.engines.vllm.stats import Stats
from kvlink.settings import Settings

TIMEOUT_S = 1.0
_SHUN = 10  # times as long as a store's failed load took

_MISS = kvlink.Match(0, None, None)
_NOTHING = kvlink.Prefix([], tag="vLLM")
_ONLY_ASKS: dict[str, Any] = {
    **dict.fromkeys(("advertise", "control", "metrics", "fabrics", "devices", "store_path")),
    "listen": "127.0.0.1:0",
    "events": "none",
    "transport": "tcp",
    "peers": (),
    "store_bytes": 0,
    "store_disk_bytes": 0,
    "log_interval_s": 0,
}


class Lookup:
    """`match` is None until `Stores.poll` has seen the answer."""

    def __init__(self, asked: Sequence[str], handle: kvlink.Handle[kvlink.Match] | None) -> None:
        self.asked, self.handle, self.match = asked, handle, None if handle else _MISS


class Stores:
    """A store that was slow gets no request's look-up, until it has answered an empty one."""

    def __init__(
        self, addresses: Sequence[str], settings: Settings, lease_s: float, stats: Stats
    ) -> None:
        self._addresses, self.lease_s, self._stats = addresses, lease_s, stats
        self._node = kvlink.start(**asdict(settings) | _ONLY_ASKS)
        self.chunk_tokens = 0  # of the store that takes the saves, while it answers
        self._errors: dict[str, str] = {}  # the last of each store that fails
        self._shunned = dict.fromkeys(addresses, 0.0)  # until when
        self._pending: list[Lookup] = []
        self._probes = {each: self._ask([each], _NOTHING, 30 * TIMEOUT_S) for each in addresses}

    def probe(self, *, first: bool = False) -> None:
        """See whether the stores that failed are back, or whether the `first` is still there."""
        self.poll()
        for address in self._addresses[:1] if first else self._errors:
            if self._probes[address].match is not None:
                self._probes[address] = self._ask([address], _NOTHING, TIMEOUT_S)

    def look_up(self, prefix: kvlink.Prefix, window: int | None, trace: str | None) -> Lookup:
        heeded = (each for each in self._addresses if self._shunned[each] <= time.monotonic())
        quick = [each for each in heeded if self._errors.get(each) != "DeadlineError"]
        return self._ask(quick, prefix, TIMEOUT_S, window, trace)

    def load_failed(self, lookup: Lookup, took_s: float) -> None:
        """A store whose disk hangs goes on answering look-ups, and keeps every load waiting."""
        if took_s > TIMEOUT_S and lookup.match and lookup.match.peer:
            self._shunned[str(lookup.match.peer)] = time.monotonic() + _SHUN * took_s

    def _ask(
        self, stores: Sequence[str], prefix: kvlink.Prefix, timeout_s: float,
        window: int | None = None, trace: str | None = None,
    ) -> Lookup:  # fmt: skip
        try:
            if stores:
                handle = self._node.match(
                    stores, prefix, ttl_s=self.lease_s, timeout_s=timeout_s, window=window,
                    traceparent=trace,
                )  # fmt: skip
                self._pending.append(lookup := Lookup(stores, handle))
                return lookup
        except kvlink.KVLinkError as error:
            self._stats.failure("match", "a prefix", error)
        return Lookup(stores, None)

    def poll(self) -> None:
        for lookup in self._pending:
            if lookup.handle and lookup.handle.done():
                try:
                    self._learn(lookup.asked, match := lookup.handle.result())
                except kvlink.KVLinkError as error:
                    self._stats.failure("match", "a prefix", error)
                    match = _MISS
                lookup.match = match
        self._pending = [lookup for lookup in self._pending if lookup.match is None]

    def _learn(self, asked: Sequence[str], match: kvlink.Match) -> None:
        if asked[0] == self._addresses[0]:
            self.chunk_tokens = match.chunk_tokens
        for address in asked:
            before = self._errors.pop(address, None)
            if error := match.errors.get(address):
                self._errors[address] = error
            self._stats.store_answered(address, error, before)

    def release(self, lookup: Lookup) -> None:
        """Now, or when it has its answer."""
        if lookup.handle and lookup.match is None:
            lookup.handle.add_done_callback(self._release)
        elif lookup.handle:
            self._release(lookup.handle)

    def _release(self, handle: kvlink.Handle[kvlink.Match]) -> None:
        with contextlib.suppress(kvlink.KVLinkError):  # then its lease runs out
            if (match := handle.result()).key:
                self._node.release(match.key, match.peer)

    def close(self) -> None:
        self._node.close()
