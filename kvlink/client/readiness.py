"""Waiting for device events, so that the daemon touches a cache only after the engine's stream."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from kvlink.client.handle import Handle
from kvlink.errors import InvalidRequestError

log = logging.getLogger("kvlink")

_POLL_S = 0.0002


class DeviceEvent(Protocol):
    """A `torch.Event`, or anything that can be asked like one."""

    def query(self) -> bool: ...


_Waiter = tuple[list[DeviceEvent], Handle[Any], Callable[[], None]]


class Readiness:
    """Polls on one thread while anything waits: an event that never passes blocks no other."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._new: list[_Waiter] | None = None  # a list while the thread runs

    def events(self, devices: Iterable[str], ready: DeviceEvent | None) -> list[DeviceEvent]:
        """`ready`, or else whatever is queued so far on each device's current stream."""
        if ready is not None:
            if not callable(getattr(ready, "query", None)):
                raise InvalidRequestError(f"ready must be a device event, not {ready!r:.80}")
            return [ready]
        return [_mark(device) for device in devices]

    def after(
        self, events: Iterable[DeviceEvent], handle: Handle[Any], then: Callable[[], None]
    ) -> None:
        if not (pending := list(events)):
            then()
            return
        with self._lock:
            if self._new is None:
                self._new = []
                threading.Thread(target=self._poll, name="kvlink-ready", daemon=True).start()
            self._new.append((pending, handle, then))

    def _poll(self) -> None:
        waiting: list[_Waiter] = []
        while True:
            with self._lock:
                waiting += self._new or ()
                self._new = [] if waiting else None
            if not waiting:
                return
            if waiting := [waiter for waiter in waiting if not _over(*waiter)]:
                time.sleep(_POLL_S)


def _over(events: list[DeviceEvent], handle: Handle[Any], then: Callable[[], None]) -> bool:
    try:
        if not handle.done():
            if not all(event.query() for event in events):
                return False
            then()
    except Exception:
        log.exception("a device event failed, so its transfer is cancelled")
        handle.cancel()
    return True


def _mark(device: str) -> DeviceEvent:
    import torch

    return torch.accelerator.current_stream(device).record_event()
