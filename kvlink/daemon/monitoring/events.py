"""Events over ZeroMQ: two frames, the kind and a JSON object."""

import contextlib
import time
from typing import Any

import msgspec

from kvlink import address
from kvlink.daemon.endpoint import Endpoint
from kvlink.errors import InvalidRequestError
from kvlink.runtime.base import Runtime
from kvlink.runtime.pipes import Sender
from kvlink.settings import Settings
from kvlink.wire.peer import Identity

JOINED = "subscriber.joined"

_SUFFIX = ".ev"  # no longer than the unix socket's, which a control path leaves room for
_BACKLOG = 10_000  # events kept for each subscriber; it misses those that come after
_TOPIC_BYTES = 1024


def endpoint_of(settings: Settings) -> str | None:
    if settings.events == "none":
        return None
    if settings.events is not None:
        try:
            return address.endpoint(settings.events)
        except InvalidRequestError as error:
            text = str(error).replace("a control", "an events")
            raise InvalidRequestError(f"bad setting: {text}") from None
    control = address.endpoint(settings.control) if settings.control is not None else ""
    return control + _SUFFIX if control.startswith("ipc://") else None


class Publisher:
    """It runs under the lock, and never waits: what cannot be sent leaves a gap in the numbers."""

    def __init__(self, runtime: Runtime, settings: Settings, who: Identity, where: str) -> None:
        self._who, self._seq = {"daemon": who.name, "incarnation": who.incarnation}, 0
        self.topics: dict[Sender, set[bytes]] = {}  # of those who subscribe
        self.endpoint = Endpoint(runtime, settings, "events", where, _TOPIC_BYTES, _BACKLOG)
        with runtime.lock:
            self.endpoint.serve(self)

    def skip(self) -> None:
        """Number an event that nobody has subscribed to."""
        self._seq += 1

    def publish(self, kind: str, fields: dict[str, Any]) -> None:
        self._seq += 1
        if not self.topics:
            return
        head = {"seq": self._seq, "kind": kind, "time": time.time()} | self._who
        topic = kind.encode()
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            body = msgspec.json.encode(head | fields | head)
            for subscriber, topics in self.topics.items():
                if any(map(topic.startswith, topics)):
                    subscriber.send(topic, body)

    def message(self, sender: Sender, frames: list[bytes]) -> None:
        word, topic = frames[0][:1], frames[0][1:]
        if word == b"\1":
            self.topics.setdefault(sender, set()).add(topic)
            self.publish(JOINED, {})
        elif word == b"\0" and (topics := self.topics.get(sender)):
            topics.discard(topic)
            if not topics:
                self.closed(sender)

    def closed(self, sender: Sender) -> None:
        self.topics.pop(sender, None)
