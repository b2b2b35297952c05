"""What a daemon needs of its machine: a lock, a clock, threads and sockets."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager

from kvlink.runtime.channel import Channel
from kvlink.runtime.timers import Timer, Timers

Action = Callable[[], None]


class Runtime(ABC):
    lock: AbstractContextManager[object]  # of all the daemon's state; nothing blocks under it
    timers: Timers  # whose actions run under the lock

    @abstractmethod
    def now(self) -> float: ...

    def after(self, seconds: float, action: Action) -> Timer:
        return self.timers.at(self.now() + seconds, action)

    @abstractmethod
    def soon(self, action: Action) -> None:
        """Run a short action on another thread."""

    @abstractmethod
    def spawn(self, action: Action) -> None:
        """Run an action that may block."""

    @abstractmethod
    def watch(self, channel: Channel, action: Action, *, readable: bool) -> None:
        """Spawn `action` once, when the peer hangs up or, with `readable`, sends something."""

    @abstractmethod
    def unwatch(self, channel: Channel) -> None: ...

    @abstractmethod
    def dial(self, address: str, timeout_s: float) -> Channel:
        """Blocks."""


class Signal:
    """Something that happens once, under the lock."""

    __slots__ = ("_waiting", "fired")

    def __init__(self) -> None:
        self.fired = False
        self._waiting: list[Action] = []

    def then(self, action: Action) -> None:
        """Run `action` when it happens, or now if it has."""
        self._waiting.append(action)
        if self.fired:
            self.fire()

    def fire(self) -> None:
        self.fired = True
        while self._waiting:
            self._waiting.pop(0)()
