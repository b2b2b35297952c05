"""The daemon, in either home: a core on real threads, a port, and perhaps a control service."""

import threading
import time

from kvlink.daemon import starting
from kvlink.daemon.core import Core
from kvlink.daemon.listener import Listener
from kvlink.daemon.monitoring.monitor import Monitor
from kvlink.daemon.switching import Switching
from kvlink.runtime.threads import Threads
from kvlink.settings import Settings


class Daemon:
    @starting.explained()
    def __init__(self, settings: Settings, *, embedded: bool = False) -> None:
        starting.allow_descriptors()
        self._closing = threading.Lock()
        self._control = None
        self._listener = Listener(settings)
        self.address = self._listener.address
        try:
            self._threads: Threads | None = Threads()
        except BaseException:
            self._listener.close()
            raise
        try:
            with self._threads.lock:  # so that no link comes up unseen
                self.core = Core(settings, self._threads, self.address)
                self._monitor = Monitor(self.core)
        except BaseException:
            self._listener.close()
            self._threads.stop()
            raise
        self._switching = switching = Switching(settings.switch_interval_s if embedded else 0)
        self.core.context.hurry, self.core.relax = switching.hurry, switching.relax
        try:
            self._listener.start(self.core)
            if settings.control is not None:
                from kvlink.daemon.control import Control  # ZeroMQ, only where it is used

                self._control = Control(self.core)
            self._monitor.open()
        except BaseException:
            self.close()
            raise

    def healthy(self) -> bool:
        """Whether every loop has made progress lately."""
        return self.core.healthy()

    def close(self) -> None:
        """Returns when nothing touches any cache."""
        with self._closing:
            if self._threads is None:
                return
            core, lock = self.core, self._threads.lock
            self._listener.close()
            with lock:
                core.close()
            while True:
                with lock:
                    if core.idle():
                        core.release()
                        break
                time.sleep(0.002)
            while core.context.caches.caches:
                time.sleep(0.002)
            core.context.paths.close()
            self._monitor.close()
            if self._control is not None:
                self._control.close()
            self._threads.stop()
            self._threads = None
            self._switching.relax(now=True)
