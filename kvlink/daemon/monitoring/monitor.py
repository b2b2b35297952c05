"""Turns what the core reports into metrics, events and log lines."""

import contextlib
import logging
from typing import TYPE_CHECKING, Any

from kvlink.cache.keys import Expect, Key, Lease
from kvlink.daemon.core import Core
from kvlink.daemon.monitoring.logs import BusyLinks, Fields, Journal, log
from kvlink.entity.guest import Tally
from kvlink.entity.observer import Observer
from kvlink.entity.peer import Peer
from kvlink.entity.transfer import Transfer
from kvlink.errors import KVLinkError

if TYPE_CHECKING:
    from kvlink.daemon.monitoring.events import Publisher
    from kvlink.daemon.monitoring.metrics import Metrics


class Monitor(Observer):
    def __init__(self, core: Core) -> None:
        """Call under the lock. It logs from now on, and `open` adds the rest."""
        self._core, self._context = core, (context := core.context)
        self._metrics: Metrics | None = None
        self._events: Publisher | None = None
        self._journal = Journal(context)
        self._opened = contextlib.ExitStack()
        context.observer = self
        context.keys.on_added, context.keys.on_ended = self._key_added, self._key_ended
        if context.settings.log_interval_s:
            BusyLinks(core, self._journal)

    def open(self) -> None:
        """Each library is imported only where it is used."""
        core, settings = self._core, self._context.settings
        if settings.metrics is not None:
            from kvlink.daemon.monitoring import metrics, web

            self._metrics = metrics.Metrics(core)
            site = web.Site(settings.metrics, self._metrics.registry, core.healthy)
            self._opened.callback(site.close)
            core.metrics = site.address
        if settings.events is not None or settings.control is not None:
            from kvlink.daemon.monitoring import events

            if endpoint := events.endpoint_of(settings):
                self._events = events.Publisher(self._context, endpoint)
                self._opened.callback(self._events.close)
                core.events = self._events.endpoint

    def close(self) -> None:
        self._opened.close()

    def _unseen(self, traceparent: str | None) -> bool:
        """Whether nobody would see an event. It then only takes its number, and is never built."""
        events = self._events
        if traceparent or self._metrics or (events and events.topics):
            return False
        if log.isEnabledFor(logging.DEBUG):
            return False
        if events:
            events.seq += 1
        return True

    def _tell(self, kind: str, fields: Fields, level: int = logging.DEBUG, text: str = "") -> None:
        if self._events:
            self._events.publish(kind, fields)
        self._journal.add(logging.INFO if fields.get("traceparent") else level, kind, fields, text)

    def emit(self, kind: str, fields: dict[str, Any]) -> None:
        if self._events:
            self._events.publish(kind, fields)

    def link_up(self, peer: Peer, *, ours: bool) -> None:
        fields = _link(peer, ours)
        if ours:
            text = f"linked to {peer.address} over {peer.transport}"
            fields |= {"transport": peer.transport, "why": peer.why}
            self._tell("link.up", fields, logging.INFO, text)
        else:
            self._tell("link.up", fields)

    def link_down(self, peer: Peer, error: KVLinkError, *, ours: bool, meant: bool) -> None:
        fields = _link(peer, ours) | {"error": str(error)}
        if ours and not meant:
            text = f"lost the link to {peer.address}: {error}"
            self._tell("link.down", fields, logging.WARNING, text)
        else:
            self._tell("link.down", fields)

    def _key_added(self, key: Key) -> None:
        if not self._unseen(key.traceparent):
            fields = {"key": key.name, "tokens": key.tokens(), "ttl_s": key.life_s}
            kind = "key.published" if isinstance(key, Lease) else "key.expected"
            self._tell(kind, fields | _traces(key.traceparent))

    def _key_ended(self, key: Key) -> None:
        if self._unseen(key.traceparent):
            return
        error = key.outcome if isinstance(key.outcome, KVLinkError) else None
        seconds = self._context.now() - key.started
        if isinstance(key, Expect):
            fields = _transfer("expect", key.name, [], key.transport, key.nbytes, seconds, error)
            if error is None:
                fields |= _split(*key.stopwatch.split(key.started, key.started + seconds))
            self._ended(fields | _traces(key.traceparent))
            return
        ended = _outcome(error) if error else {"outcome": key.outcome}
        if self._metrics:
            self._metrics.lease_ended(str(ended["outcome"]))
        fields = {"key": key.name, **ended, "seconds": seconds}
        self._tell("key.ended", fields | _traces(key.traceparent))

    def transfer_ended(self, transfer: Transfer, error: KVLinkError | None) -> None:
        if self._unseen(transfer.traceparent or transfer.key_traceparent):
            return
        peers, nbytes = [link.address for link in transfer.links], transfer.nbytes
        if error is None:
            result = transfer.outcome[0]
            transport, seconds = result.transport, result.seconds
            split = _split(result.queue_s, result.wait_s, result.wire_s)
        else:
            transport = transfer.transport()
            seconds, split = self._context.now() - transfer.started, {}
        fields = _transfer(transfer.kind, transfer.key, peers, transport, nbytes, seconds, error)
        self._ended(fields | split | _traces(transfer.traceparent, transfer.key_traceparent))

    def served(self, peer: Peer, tally: Tally) -> None:
        if self._unseen(tally.traceparent or tally.key_traceparent):
            return
        kind = "served_push" if tally.writes else "served_pull"
        seconds = self._context.now() - tally.started
        fields = _transfer(
            kind, tally.key, [peer.address], peer.transport, tally.nbytes, seconds, tally.failed
        )
        self._ended(fields | _traces(tally.traceparent, tally.key_traceparent))

    def refused(
        self, operation: str, key: object, traceparent: str | None, error: KVLinkError
    ) -> None:
        if not self._unseen(traceparent):
            fields = {"operation": operation, "key": self._shown(key)} | _outcome(error)
            self._tell("request.refused", fields | _traces(traceparent))

    def _shown(self, key: object) -> str | None:
        """A key that was refused may be as long as a message."""
        return key[: self._context.settings.max_key_bytes] if isinstance(key, str) else None

    def _ended(self, fields: Fields) -> None:
        fields["key"] = self._shown(fields["key"])
        if self._metrics:
            self._metrics.transfer_ended(fields)
        self._tell("transfer.ended", fields)


def _link(peer: Peer, ours: bool) -> Fields:
    who = {"name": peer.identity.name, "role": peer.identity.role}
    return {"address": peer.address, "direction": "out" if ours else "in"} | who


def _transfer(
    operation: str,
    key: str | None,
    peers: list[str],
    transport: str,
    nbytes: int,
    seconds: float,
    error: KVLinkError | None,
) -> Fields:
    return {
        "operation": operation,
        "key": key,
        "peers": peers,
        **_outcome(error),
        "transport": transport or "none",
        "bytes": nbytes,
        "seconds": seconds,
    }


def _outcome(error: KVLinkError | None) -> Fields:
    if error is None:
        return {"outcome": "ok"}
    return {"outcome": type(error).__name__, "error": str(error)[:2000]}


def _split(queue_s: float, wait_s: float, wire_s: float) -> Fields:
    return {"queue_s": queue_s, "wait_s": wait_s, "wire_s": wire_s}


def _traces(own: str | None, keys: str | None = None) -> Fields:
    """A transfer with no traceparent of its own joins its key's trace."""
    if own and keys and own != keys:
        return {"traceparent": own, "key_traceparent": keys}
    return {"traceparent": own or keys} if own or keys else {}
