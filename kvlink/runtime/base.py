"""What a daemon needs of its machine: a lock, a clock, threads and sockets."""

import itertools
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

from kvlink.runtime.channel import Channel
from kvlink.runtime.timers import Timer, Timers

Action = Callable[[], None]
T = TypeVar("T")


class Watchable(Protocol):
    def fileno(self) -> int: ...


class Lock(ABC):
    """Guards all of a daemon's state. Nothing blocks under it, and nobody takes it twice."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._deferred: deque[Action] = deque()
        # Runs an action just before the lock is let go, so never in the middle of its caller.
        self.defer = self._deferred.append

    @abstractmethod
    def __enter__(self) -> None: ...

    @abstractmethod
    def _release(self) -> None: ...

    def __exit__(self, *_: object) -> None:
        try:
            while self._deferred:
                try:
                    self._deferred.popleft()()
                except Exception:
                    self._log.exception("a deferred action failed")
        finally:
            self._release()


class Runtime(ABC):
    log: logging.Logger  # which may be used under the lock
    lock: Lock
    timers: Timers  # whose actions run under the lock
    batch = 32  # items of bulk work for each turn under the lock

    @abstractmethod
    def now(self) -> float: ...

    def after(self, seconds: float, action: Action) -> Timer:
        return self.timers.at(self.now() + seconds, action)

    @abstractmethod
    def spawn(self, action: Callable[[], object]) -> None:
        """Run an action that may block, off the lock."""

    def finishing(self) -> None:  # noqa: B027
        """This thread will block no more, so it can run the next action that it spawns."""

    def hurry(self) -> None:  # noqa: B027
        """A transfer is starting."""

    def relax(self) -> None:  # noqa: B027
        """Called now and then while no transfer runs."""

    def carry(self, count: int) -> None:  # noqa: B027
        """Called now and then with the number of keys, caches and transfers."""

    @abstractmethod
    def watch(
        self,
        sock: Watchable,
        action: Action,
        *,
        readable: bool,
        writable: bool = False,
        half: bool = True,
    ) -> None:
        """Spawn `action` once, when the socket is ready as asked or its peer has hung up.

        With `half`, it is enough that nothing more can be read.
        """

    @abstractmethod
    def unwatch(self, sock: Watchable) -> None: ...

    @abstractmethod
    def dial(self, address: str, timeout_s: float) -> Channel:
        """Blocks."""

    def for_each(
        self, items: Iterable[T], action: Callable[[T], object], then: Action = lambda: None
    ) -> None:
        """Call under the lock. A few items are done now, and the rest between others' turns."""
        left = deque(items)  # each goes when it is done, since freeing them all at once takes long
        self.walk((left.popleft() for _ in range(len(left))), action, then)

    def walk(
        self, items: Iterator[T], action: Callable[[T], object], then: Action = lambda: None
    ) -> None:
        """`for_each` with no copy, so `items` must outlast what others do between the turns."""

        def batch() -> bool:
            room = self.batch
            for item in itertools.islice(items, room):
                action(item)
                room -= 1
            if room:
                then()
            return not room

        def rest(more: bool = True) -> None:
            while more:
                with self.lock:
                    more = batch()

        if batch():
            self.spawn(rest)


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
