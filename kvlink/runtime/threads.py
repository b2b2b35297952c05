"""The real runtime: the clock, the threads, and waiting on sockets."""

import contextlib
import logging
import os
import select
import threading
import time

from kvlink.runtime import sockets
from kvlink.runtime.base import Runtime
from kvlink.runtime.channel import Channel
from kvlink.runtime.timers import Timers
from kvlink.runtime.workers import Action, Task, TaskQueue, Workers

log = logging.getLogger("kvlink")

_HUNG_UP = select.EPOLLRDHUP | select.EPOLLONESHOT
_JOIN_S = 1.0


class Threads(Runtime):
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._due = threading.Event()
        self.timers = Timers(self._due.set)
        self._stopped = False
        # First, since it raises where no thread can be had, and workers only warn.
        self._clock = threading.Thread(target=self._keep_time, name="kvlink-timers", daemon=True)
        self._clock.start()
        self._poller = select.epoll()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC)
        self._poller.register(self._bell, select.EPOLLIN)
        self._watched: dict[int, Action | None] = {}
        self._tasks = TaskQueue("kvlink-work")
        self._servers = Workers("kvlink-serve", self._take)

    def now(self) -> float:
        return time.monotonic()

    def soon(self, action: Action) -> None:
        self._tasks.soon(action)

    def spawn(self, action: Action) -> None:
        self._tasks.spawn(action)

    def watch(self, channel: Channel, action: Action, *, readable: bool) -> None:
        fd = channel.socket.fileno()
        arm = self._poller.modify if fd in self._watched else self._poller.register
        self._watched[fd] = action
        arm(fd, _HUNG_UP | select.EPOLLIN if readable else _HUNG_UP)

    def unwatch(self, channel: Channel) -> None:
        fd = channel.socket.fileno()
        if fd in self._watched:
            del self._watched[fd]
            with contextlib.suppress(ValueError):  # the poller has been closed
                self._poller.unregister(fd)

    def _take(self, timeout_s: float) -> Task | None:
        for fd, _ in self._poller.poll(timeout_s, 1):
            with self.lock:
                action = self._watched.get(fd)
                if action is not None:
                    self._watched[fd] = None
                    return action, True
        return None

    def dial(self, address: str, timeout_s: float) -> Channel:
        return sockets.dial(address, timeout_s)

    def _keep_time(self) -> None:
        while not self._stopped:
            with self.lock:
                self._due.clear()
                action = self.timers.pop_due(self.now())
                if action is not None:
                    try:
                        action()
                    except Exception:
                        log.exception("a timer failed")
                    continue
                wait_s = min(60.0, self.timers.next_due() - self.now())
            if not self._stopped:
                self._due.wait(wait_s)

    def stop(self) -> None:
        self._stopped = True
        self._due.set()
        self._clock.join(_JOIN_S)
        self._tasks.stop(_JOIN_S)
        self._servers.stop(lambda: os.eventfd_write(self._bell, 1), _JOIN_S)
        self._poller.close()
        os.close(self._bell)
