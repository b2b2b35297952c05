"""Turns what the core reports into counts, events and log lines. It runs under the lock."""

import logging
from collections import Counter
from typing import Protocol

from kvlink.cache.keys import Expect, Key
from kvlink.cache.progress import Account
from kvlink.daemon.monitoring.events import Publisher
from kvlink.daemon.monitoring.logs import Fields, say
from kvlink.errors import KVLinkError
from kvlink.link.base import Link
from kvlink.runtime.base import Runtime
from kvlink.settings import Settings


class Metrics(Protocol):
    def record(self, kind: str, fields: Fields) -> None: ...


class Monitor:
    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        events: Publisher | None = None,
        metrics: Metrics | None = None,
    ) -> None:
        self.errors = Counter[str]()
        self._log, self._events, self._metrics = runtime.log, events, metrics
        self._key_bytes = settings.max_key_bytes

    def _unseen(self, traceparent: str | None) -> bool:
        """Whether nobody would see an event. It then only takes its number, and is never built."""
        events = self._events
        if traceparent or self._metrics or (events and events.topics):
            return False
        if self._log.isEnabledFor(logging.DEBUG):
            return False
        if events:
            events.skip()
        return True

    def _tell(self, kind: str, fields: Fields, level: int = logging.DEBUG, text: str = "") -> None:
        self.emit(kind, fields)
        if self._metrics:
            self._metrics.record(kind, fields)
        say(self._log, logging.INFO if fields.get("traceparent") else level, kind, fields, text)

    def emit(self, kind: str, fields: Fields) -> None:
        if self._events:
            self._events.publish(kind, fields)

    def count(self, error: KVLinkError) -> None:
        self.errors[type(error).__name__] += 1

    def link_up(self, link: Link) -> None:
        if link.direction == "out" and (route := link.route) is not None:
            fields = _link(link) | {"transport": route.transport, "why": route.why}
            text = f"linked to {link.address} over {route.transport}"
            self._tell("link.up", fields, logging.INFO, text)
        else:
            self._tell("link.up", _link(link))

    def link_down(self, link: Link, error: KVLinkError, *, meant: bool) -> None:
        fields = _link(link) | {"error": str(error)}
        if link.direction == "out" and not meant:
            text = f"lost the link to {link.address}: {error}"
            self._tell("link.down", fields, logging.WARNING, text)
        else:
            self._tell("link.down", fields)

    def key_added(self, key: Key) -> None:
        if not self._unseen(trace := key.account.traceparent):
            fields = {"key": key.name, "tokens": key.tokens(), "ttl_s": key.life_s}
            kind = "key.expected" if isinstance(key, Expect) else "key.published"
            self._tell(kind, fields | _traces(trace))

    def key_ended(self, key: Key) -> None:
        error = key.outcome if isinstance(key.outcome, KVLinkError) else None
        if isinstance(key, Expect):
            self.transfer_ended(key.account, error)
        elif not self._unseen(trace := key.account.traceparent):
            ended = _outcome(error) if error else {"outcome": key.outcome}
            fields = {"key": key.name, **ended, "seconds": key.account.seconds}
            self._tell("key.ended", fields | _traces(trace))

    def transfer_ended(self, account: Account, error: KVLinkError | None) -> None:
        if self._unseen(account.traceparent or account.key_traceparent):
            return
        fields: Fields = {"operation": account.operation, "key": self._shown(account.key)}
        fields |= {"peers": list(account.peers), **_outcome(error), "transport": account.transport}
        fields |= {"bytes": account.nbytes, "seconds": account.seconds}
        if error is None and not account.operation.startswith("served"):
            result = account.result()
            fields |= {"queue_s": result.queue_s, "wait_s": result.wait_s, "wire_s": result.wire_s}
        self._tell("transfer.ended", fields | _traces(account.traceparent, account.key_traceparent))

    def refused(
        self, operation: str, key: object, traceparent: str | None, error: KVLinkError
    ) -> None:
        if not self._unseen(traceparent):
            fields = {"operation": operation, "key": self._shown(key)} | _outcome(error)
            self._tell("request.refused", fields | _traces(traceparent))

    def _shown(self, key: object) -> str | None:
        """A key that was refused may be as long as a message."""
        return key[: self._key_bytes] if isinstance(key, str) else None


def _link(link: Link) -> Fields:
    who = {"name": link.identity.name, "role": link.identity.role}
    return {"address": link.address, "direction": link.direction} | who


def _outcome(error: KVLinkError | None) -> Fields:
    if error is None:
        return {"outcome": "ok"}
    return {"outcome": type(error).__name__, "error": str(error)[:2000]}


def _traces(own: str | None, keys: str | None = None) -> Fields:
    """A transfer with no traceparent of its own joins its key's trace."""
    if own and keys and own != keys:
        return {"traceparent": own, "key_traceparent": keys}
    return {"traceparent": own or keys} if own or keys else {}
