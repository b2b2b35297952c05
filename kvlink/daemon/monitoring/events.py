"""Events over ZeroMQ: two frames, the kind and a JSON object."""

import contextlib
import threading
import time
from typing import Any

import msgspec
import zmq

from kvlink.daemon.endpoint import Endpoint
from kvlink.entity.context import Context
from kvlink.errors import InvalidRequestError
from kvlink.runtime import mailbox
from kvlink.settings import Settings

JOINED = "subscriber.joined"

_SUFFIX = ".ev"  # no longer than the lifeline's, which a control path leaves room for
_BACKLOG = 10_000  # events kept for each subscriber; it misses those that come after
_TOPIC_BYTES = 1024
_WAIT_S = 60.0


def endpoint_of(settings: Settings) -> str | None:
    if settings.events == "none":
        return None
    if settings.events is not None:
        try:
            return mailbox.endpoint(settings.events)
        except InvalidRequestError as error:
            text = str(error).replace("a control", "an events")
            raise InvalidRequestError(f"bad setting: {text}") from None
    control = mailbox.endpoint(settings.control or "")
    return control + _SUFFIX if control.startswith("ipc://") else None


class Publisher:
    """An XPUB: to subscribers a PUB, and it tells us whether there are any."""

    def __init__(self, context: Context, endpoint: str) -> None:
        self._context = context
        self.seq = 0
        self.topics: set[bytes] = set()  # that somebody subscribes to
        self._mailbox = mailbox.Mailbox(zmq.XPUB)
        socket = self._mailbox.socket
        socket.sndhwm, socket.maxmsgsize, socket.xpub_verbose = _BACKLOG, _TOPIC_BYTES, True
        try:
            self._endpoint = Endpoint(socket, context.settings, events=endpoint)
        except BaseException:
            self._mailbox.close()
            raise
        self.endpoint = self._endpoint.text
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="kvlink-events", daemon=True)
        self._thread.start()

    def publish(self, kind: str, fields: dict[str, Any]) -> None:
        """Under the lock. It never waits: what cannot be sent leaves a gap in the numbers."""
        self.seq += 1
        if not self.topics:
            return
        identity = self._context.identity
        head = {"seq": self.seq, "kind": kind, "time": time.time()}
        head |= {"daemon": identity.name, "incarnation": identity.incarnation}
        with contextlib.suppress(zmq.ZMQError, TypeError, ValueError, RecursionError):
            body = msgspec.json.encode(head | _plain(fields) | head)
            self._mailbox.send((kind.encode(), body))

    def _run(self) -> None:
        while not self._stopped:
            frames = self._mailbox.receive()
            if frames is None:
                self._mailbox.wait(_WAIT_S)
                continue
            word, topic = frames[0][:1], frames[0][1:]
            with self._context.lock:
                if word == b"\1":
                    self.topics.add(topic)
                    self.publish(JOINED, {})
                elif word == b"\0":  # only when the topic's last subscriber has gone
                    self.topics.discard(topic)

    def close(self) -> None:
        self._stopped = True
        self._mailbox.wake()
        self._thread.join()
        with self._context.lock:
            self.topics.clear()
        self._mailbox.close(linger_ms=200)
        self._endpoint.close()


def _plain(value: Any) -> Any:
    """With bytes as hex."""
    if isinstance(value, dict):
        return {name: _plain(entry) for name, entry in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(entry) for entry in value]
    return value.hex() if isinstance(value, bytes) else value
