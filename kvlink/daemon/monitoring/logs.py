"""The log lines that a daemon says."""

import json
import logging
import weakref
from typing import Any

from kvlink.errors import printable
from kvlink.link.base import Link
from kvlink.link.table import LinkTable

log = logging.getLogger("kvlink")

Fields = dict[str, Any]


def words(fields: Fields) -> str:
    """`name=value` pairs. Text is quoted unless it is one plain word, so it can forge no pair."""
    return " ".join(f"{name}={_word(value)}" for name, value in fields.items() if value is not None)


def _word(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").rstrip(".")
    if isinstance(value, str) and value and value.isprintable() and not set(value) & set(' ="\\'):
        return value
    return printable(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def say(logger: logging.Logger, level: int, kind: str, fields: Fields, text: str = "") -> None:
    if logger.isEnabledFor(level):
        said = printable(text) or f"{kind} {words(fields)}"
        logger.log(level, "%s", said, extra={"kvlink": {"kind": kind} | fields})


class BusyLinks:
    """Every `log_interval_s`, a line for each link that has had work."""

    def __init__(self, links: LinkTable) -> None:
        self._links, self._runtime = links, links.runtime
        self._interval_s, self._at = links.settings.log_interval_s, self._runtime.now()
        self._before = weakref.WeakKeyDictionary[Link, tuple[int, int, int, float]]()

    def start(self) -> None:
        self._runtime.after(self._interval_s, self._report)

    def _report(self) -> None:
        self._runtime.after(self._interval_s, self._report)
        elapsed, self._at = self._runtime.now() - self._at, self._runtime.now()
        self._runtime.for_each(self._links, lambda link: self._line(link, elapsed))

    def _line(self, link: Link, elapsed: float) -> None:
        stats, last = link.stats, self._before.get(link, (0, 0, 0, 0.0))
        self._before[link] = totals = stats.count, stats.failed, stats.nbytes, stats.seconds
        if totals == last and not link.running:
            return
        count, failed, nbytes, seconds = (a - b for a, b in zip(totals, last, strict=True))
        status = link.status()
        fields = {name: status[name] for name in ("address", "direction", "name", "transport")}
        fields |= {"transfers": count, "failed": failed, "bytes": nbytes}
        fields |= {"bytes_per_s": round(nbytes / elapsed), "running": link.running}
        fields |= {"queued": link.queued, "mean_s": seconds / count if count else None}
        say(self._runtime.log, logging.INFO, "link.busy", fields)
