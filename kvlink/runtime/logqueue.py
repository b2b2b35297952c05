"""Logging from under the daemon's lock, where a handler that blocks would stop everything."""

import contextlib
import logging
import queue
from logging.handlers import QueueListener

log = logging.getLogger("kvlink")

_MAX_LINES = 4096  # that wait for a slow handler


class _Listener(QueueListener):
    queue: "queue.SimpleQueue[logging.LogRecord]"
    dropped = 0

    def handle(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(Exception):  # of the program's own handler
            log.handle(record)
            if self.dropped and self.queue.empty():
                lines, self.dropped = self.dropped, 0
                fields = {"kind": "log.dropped", "lines": lines}
                log.warning("log.dropped lines=%d", lines, extra={"kvlink": fields})


class LogQueue(logging.Logger):
    """Stands in for the logger "kvlink", to which a thread passes its lines on."""

    def __init__(self) -> None:
        super().__init__(log.name)
        self._listener = _Listener(queue.SimpleQueue())
        self._listener.start()

    def isEnabledFor(self, level: int) -> bool:
        return log.isEnabledFor(level)

    def handle(self, record: logging.LogRecord) -> None:
        if self._listener.queue.qsize() < _MAX_LINES:
            self._listener.queue.put(record)
        else:
            self._listener.dropped += 1

    def close(self, timeout_s: float) -> None:
        self._listener.enqueue_sentinel()
        if self._listener._thread is not None:  # `stop` would wait for ever on a blocked handler
            self._listener._thread.join(timeout_s)
