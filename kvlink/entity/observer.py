"""Where the core says what has happened. This one ignores it; `daemon.monitoring` listens."""

from typing import Any


class Observer:
    """Called under the lock, so nothing here may block or raise."""

    def emit(self, kind: str, fields: dict[str, Any]) -> None:
        """An event that needs no counting."""
