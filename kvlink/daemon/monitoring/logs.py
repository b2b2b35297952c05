"""Log lines: what a daemon says, and how `kvlink serve` writes it."""

import json
import logging
import logging.handlers
import sys
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from kvlink.daemon.core import Core
from kvlink.entity.context import Context
from kvlink.entity.guest import Guest
from kvlink.entity.link import Link
from kvlink.errors import printable
from kvlink.settings import Settings

log = logging.getLogger("kvlink")

Fields = dict[str, Any]

_MAX_LINES = 4096  # that wait for a slow handler


def words(fields: Fields) -> str:
    """`name=value` pairs. Text is quoted unless it is one plain word, so it can forge no pair."""
    return " ".join(f"{name}={_word(value)}" for name, value in fields.items() if value is not None)


def _word(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").rstrip(".")
    if isinstance(value, str) and value and value.isprintable() and not set(value) & set(' ="\\'):
        return value
    return printable(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


class Journal:
    """Takes lines under the lock, and logs them outside it: a handler may block."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lines: deque[tuple[int, str, Fields, str]] = deque()
        self._writing, self._dropped = False, 0

    def add(self, level: int, kind: str, fields: Fields, text: str = "") -> None:
        if not log.isEnabledFor(level):
            return
        if len(self._lines) >= _MAX_LINES:
            self._dropped += 1
            return
        self._lines.append((level, kind, fields, text))
        if not self._writing:
            self._writing = True
            self._context.runtime.spawn(self._write)

    def _write(self) -> None:
        while True:
            with self._context.lock:
                lines, self._lines = self._lines, deque()
                dropped, self._dropped = self._dropped, 0
                self._writing = bool(lines)
            if not lines:
                return
            if dropped:
                lines.append((logging.WARNING, "log.dropped", {"lines": dropped}, ""))
            try:
                for level, kind, fields, text in lines:
                    said = printable(text) or f"{kind} {words(fields)}"
                    log.log(level, "%s", said, extra={"kvlink": {"kind": kind} | fields})
            except BaseException:  # of the program's own handler; the next line starts us again
                with self._context.lock:
                    self._writing = False
                raise


class BusyLinks:
    """Every `log_interval_s`, a line for each link that has had work."""

    def __init__(self, core: Core, journal: Journal) -> None:
        self._core, self._journal = core, journal
        self._before: dict[Link | Guest, tuple[int, int, int, float]] = {}
        self._at = core.context.now()
        core.context.after(core.context.settings.log_interval_s, self._report)

    def _report(self) -> None:
        core, context = self._core, self._core.context
        context.after(context.settings.log_interval_s, self._report)
        before, self._before, now = self._before, {}, context.now()
        elapsed, self._at = now - self._at, now
        links: list[Link | Guest] = [*core.links.by_address.values(), *core.server.guests.values()]
        for link in links:
            stats = link.stats
            self._before[link] = totals = stats.count, stats.failed, stats.nbytes, stats.seconds
            last = before.get(link, (0, 0, 0, 0.0))
            if totals == last and not link.transfers:
                continue
            count, failed, nbytes, seconds = (a - b for a, b in zip(totals, last, strict=True))
            status = link.status()
            fields = {name: status[name] for name in ("address", "direction", "name", "transport")}
            fields |= {"transfers": count, "failed": failed, "bytes": nbytes}
            fields |= {"bytes_per_s": round(nbytes / elapsed), "running": link.transfers}
            fields |= {"queued": status["queued"], "mean_s": seconds / count if count else None}
            self._journal.add(logging.INFO, "link.busy", fields)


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
    """Send this process's logs to standard error as the settings say, those of `load` too.

    Only `kvlink serve` calls it: an embedded daemon's logging is its program's.
    """
    root, handler = logging.getLogger(), logging.StreamHandler(sys.stderr)
    early = logging.handlers.MemoryHandler(_MAX_LINES, logging.CRITICAL, handler)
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
