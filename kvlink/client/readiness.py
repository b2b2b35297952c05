"""Waiting for device events, so that the daemon touches a cache only after the engine's stream."""

import logging
import queue
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from kvlink.client.handle import Handle
from kvlink.client.threads import start_thread
from kvlink.errors import CapacityError, InvalidRequestError

log = logging.getLogger("kvlink")

# Each look takes the GIL from the engine, so a long wait is looked at less often.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.0001, 0.001
# A signal's handler may run while the program holds a lock that a thread needs in order to start.
_START_S = 1.0
_IDLE_S = 1.0  # after which the thread ends


class DeviceEvent(Protocol):
    """A `torch.Event`, or anything that can be asked like one."""

    def query(self) -> bool: ...


class _Seen:
    """What the polling thread has seen of an event. Any thread may ask it, or drop it."""

    outcome: bool | Exception = False

    def query(self) -> bool:
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


class _Watch(NamedTuple):
    event: DeviceEvent
    seen: "weakref.ref[_Seen]"

    def over(self) -> bool:
        seen = self.seen()
        try:
            _enter(str(getattr(self.event, "device", "")))
            outcome: bool | Exception = seen is None or bool(self.event.query())
        except Exception as error:
            outcome = error.with_traceback(None)
        if seen is not None:
            seen.outcome = outcome
        return outcome is not False


class _Waiter(NamedTuple):
    events: list[DeviceEvent]
    handle: Handle[Any]
    then: Callable[[], None]

    def over(self) -> bool:
        try:
            if not self.handle.done():
                if not all(event.query() for event in self.events):
                    return False
                self.then()
        except Exception:
            log.exception("a device event failed, so its transfer is cancelled")
            self.handle.cancel()
        return True


class _Look(NamedTuple):
    """Tells that all that came before it has been looked at."""

    taken: threading.Event

    def over(self) -> bool:
        self.taken.set()
        return True


_Work = _Watch | _Waiter | _Look


class Readiness:
    """Polls on one thread while anything waits: an event that never passes blocks no other.

    Only that thread asks a device's event or destroys it, after it has set the event's device.
    Both would otherwise open a context on device 0.
    """

    def __init__(self) -> None:
        self._new = queue.SimpleQueue[_Work]()
        self._thread: threading.Thread | None = None

    def events(self, devices: Iterable[str], ready: DeviceEvent | None) -> list[DeviceEvent]:
        """`ready`, or else whatever is queued so far on each device's current stream."""
        if ready is None:
            return [self._watch(_mark(device)) for device in devices]
        if not callable(getattr(ready, "query", None)):
            raise InvalidRequestError(f"ready must be a device event, not {ready!r:.80}")
        return [self._watch(ready)]

    def after(
        self, events: Iterable[DeviceEvent], handle: Handle[Any], then: Callable[[], None]
    ) -> None:
        if pending := list(events):
            self._add(_Waiter(pending, handle, then))
        else:
            then()

    def look_once_more(self) -> None:
        """Act on the events that have passed. It takes no lock, so a signal handler may call it."""
        if (thread := self._thread) and thread.is_alive():
            self._new.put(_Look(taken := threading.Event()))
            taken.wait(_IDLE_S)

    def _watch(self, event: DeviceEvent) -> _Seen:
        self._add(_Watch(event, weakref.ref(seen := _Seen())))
        return seen

    def _add(self, work: _Work) -> None:
        """It takes no lock, for a signal handler's sake. So two threads may poll for a while."""
        self._new.put(work)
        if not ((thread := self._thread) and thread.is_alive()):
            thread = threading.Thread(target=self._poll, name="kvlink-ready", daemon=True)
            self._thread = thread
            try:
                start_thread(thread, _START_S)
            except RuntimeError as error:
                raise CapacityError(f"cannot wait for the device: {error}") from None

    def _poll(self) -> None:
        waiting: list[_Work] = []
        pause_s = _FIRST_PAUSE_S
        while True:
            try:
                waiting.append(self._new.get(timeout=pause_s if waiting else _IDLE_S))
                pause_s = _FIRST_PAUSE_S
                while True:
                    waiting.append(self._new.get_nowait())
            except queue.Empty:
                pause_s = min(1.5 * pause_s, _LONGEST_PAUSE_S)
            if not waiting:
                self._thread = None  # first, so that whoever adds after our last look starts one
                if self._new.empty():
                    return
                self._thread = threading.current_thread()
            waiting = [work for work in waiting if not work.over()]


def _enter(device: str) -> None:
    if ":" in device:  # which the host lacks, and so does an event that was never recorded
        from kvlink.cache.memory.device import accelerator  # which imports torch

        accelerator(device).enter()


def _mark(device: str) -> DeviceEvent:
    from kvlink.cache.memory.device import accelerator

    ours = accelerator(device)
    with ours.visit():
        event: DeviceEvent = ours.module.current_stream(ours.index).record_event(ours.event())
    return event
