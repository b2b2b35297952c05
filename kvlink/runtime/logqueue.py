"""Logging from under the daemon's lock, where a handler that blocks would stop everything."""

import contextlib
import logging
import queue
from logging.handlers import QueueListener

log = logging.getLogger("kvlink")

_MAX_LINES = 4096  # that wait for a slow handler


class LogQueue(logging.Logger):
    """Stands in for the logger "kvlink", to which a thread passes its lines on."""

    def __init__(self) -> None:
        super().__init__(log.name)
        self._lines: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        self._dropped = 0
        self._listener = QueueListener(self._lines)
        self._listener.handle = self._pass_on  # type: ignore[method-assign]
        self._listener.start()

    def isEnabledFor(self, level: int) -> bool:
        return log.isEnabledFor(level)

    def handle(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() < _MAX_LINES:
            self._lines.put(record)
        else:
            self._dropped += 1

    def _pass_on(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(Exception):  # of the program's own handler
            log.handle(record)
            if self._dropped and self._lines.empty():
                lines, self._dropped = self._dropped, 0
                fields = {"kind": "log.dropped", "lines": lines}
                log.warning("log.dropped lines=%d", lines, extra={"kvlink": fields})

    def close(self, timeout_s: float) -> None:
        self._listener.enqueue_sentinel()
        if self._listener._thread is not None:  # `stop` would wait for ever on a blocked handler
            self._listener._thread.join(timeout_s)
