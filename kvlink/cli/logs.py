"""How `kvlink serve` writes its log. An embedded daemon's logging is its program's."""

import json
import logging
import logging.handlers
import sys
from collections.abc import Callable
from datetime import UTC, datetime

from kvlink.daemon.monitoring.logs import log
from kvlink.errors import printable
from kvlink.settings import Settings

_EARLY_LINES = 4096


class _Plain(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(f"{record.levelname} {record.name}: {record.message}")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "kvlink", {}))


def configure(load: Callable[[], Settings]) -> Settings:
    """Send this process's logs to standard error as the settings say, those of `load` too."""
    root, handler = logging.getLogger(), logging.StreamHandler(sys.stderr)
    early = logging.handlers.MemoryHandler(_EARLY_LINES, logging.CRITICAL, handler)
    handler.setFormatter(_Plain())
    root.addHandler(early)
    try:
        settings = load()
        if settings.log_format == "json":
            handler.setFormatter(_Json())
        log.setLevel(settings.log_level.upper())
        logging.captureWarnings(True)
        return settings
    finally:
        root.removeHandler(early)
        early.close()
        root.addHandler(handler)
