"""The real runtime: the clock, the threads, and waiting on sockets."""

import contextlib
import logging
import os
import queue
import threading
import time
from dataclasses import dataclass
from select import EPOLLIN, EPOLLONESHOT, EPOLLOUT, EPOLLRDHUP

from kvlink.runtime import collector, descriptors, sockets
from kvlink.runtime.base import Action, Lock, Runtime, Watchable
from kvlink.runtime.channel import Channel
from kvlink.runtime.gil import SwitchInterval
from kvlink.runtime.logqueue import LogQueue
from kvlink.runtime.timers import Timers
from kvlink.runtime.workers import Task, Workers, next_up, this_thread

_JOIN_S = 1.0


class _FairLock(Lock):
    """Whoever waits holds the turnstile, so a thread that has just let go cannot jump the queue."""

    def __init__(self, log: logging.Logger) -> None:
        super().__init__(log)
        self._turnstile, self._mutex = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._turnstile:
            self._mutex.acquire()

    def _release(self) -> None:
        self._mutex.release()


@dataclass(slots=True)
class _Watch:
    since: int  # the count of descriptors that had been registered
    events: int = 0
    action: Action | None = None


class Threads(Runtime):
    def __init__(self, switch_interval_s: float) -> None:
        self._due, self._stopped = threading.Event(), False
        self.timers, self._interval = Timers(self._due.set), SwitchInterval(switch_interval_s)
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._watched: dict[int, _Watch] = {}
        self._registered = 0
        with contextlib.ExitStack() as stack:
            self.log = log = LogQueue()
            stack.callback(log.close, _JOIN_S)
            self.lock = _FairLock(log)
            self._epoll = descriptors.own(descriptors.Epoll)
            self._poller = stack.enter_context(self._epoll.poller)
            bell = stack.enter_context(descriptors.eventfd())
            self._poller.register(bell, EPOLLIN)
            for name, take, wake in (
                ("kvlink-serve", self._take_event, lambda: os.eventfd_write(bell.fileno(), 1)),
                ("kvlink-work", self._take_task, lambda: self._tasks.put(None)),
            ):
                stack.callback((workers := Workers(name, take, log, self.lock)).stop, wake, _JOIN_S)
                workers.start()
            clock = threading.Thread(target=self._keep_time, name="kvlink-timers", daemon=True)
            clock.start()
            stack.callback(clock.join, _JOIN_S)
            self._started = stack.pop_all()

    now = staticmethod(time.monotonic)

    def spawn(self, action: Task) -> None:
        if next_up.open:
            next_up.open, next_up.task = False, action
        else:
            self._tasks.put(action)

    def post(self, action: Task) -> None:
        """`spawn`, for a thread that is not ours. An exception at any point does no harm."""
        self._tasks.put(action)

    def finishing(self) -> None:
        next_up.open = next_up.task is None

    def hurry(self) -> None:
        self._interval.hurry()

    def relax(self) -> None:
        self._interval.relax()

    def carry(self, count: int) -> None:
        collector.note(self, count, self.now())

    def _take_task(self, timeout_s: float) -> Task | None:
        try:
            return self._tasks.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def watch(
        self,
        sock: Watchable,
        action: Action,
        *,
        readable: bool,
        writable: bool = False,
        half: bool = True,
    ) -> None:
        fd, arm = sock.fileno(), self._poller.modify
        if (watch := self._watched.get(fd)) is None:
            self._registered += 1
            watch, arm = _Watch(self._registered), self._poller.register
        watch.action = action
        watch.events = EPOLLONESHOT | EPOLLRDHUP * half | EPOLLIN * readable | EPOLLOUT * writable
        arm(fd, watch.events)
        self._watched[fd] = watch

    def unwatch(self, sock: Watchable) -> None:
        if self._watched.pop(fd := sock.fileno(), None) and not self._poller.closed:
            self._poller.unregister(fd)

    def _take_event(self, timeout_s: float) -> Task | None:
        registered = self._registered
        for fd, _ in self._poller.poll(timeout_s, 1):
            with self.lock:
                watch = self._watched.get(fd)
                if watch is None or watch.action is None:
                    return None
                if watch.since <= registered:
                    action, watch.action = watch.action, None
                    return action
                # The event may be that of a socket which has closed since, and whose number this
                # one has taken. If it is this one's, it comes again.
                self._poller.modify(fd, watch.events)
        return None

    def dial(self, address: str, timeout_s: float) -> Channel:
        return sockets.dial(address, timeout_s)

    def _keep_time(self) -> None:
        this_thread.needed = True
        while not self._stopped:
            try:
                with self.lock:
                    self._due.clear()
                    if (action := self.timers.pop_due(self.now())) is not None:
                        action()
                        continue
                    wait_s = min(60.0, self.timers.next_due() - self.now())
                if not self._stopped:
                    self._due.wait(wait_s)
            except Exception:
                self.log.exception("a timer failed")

    def stop(self) -> None:
        self._stopped = True
        self._due.set()
        self._started.close()
        self._interval.restore()
        self.carry(0)
