"""Getting the GIL back soon, inside an engine whose own threads never let go of it.

A thread that returns from a system call waits out Python's switch interval, 5 ms, and a transfer
returns dozens of times. So the interval is short while transfers run. It costs a thread nothing
unless another is waiting.
"""

import sys
import threading

_lock = threading.Lock()
_hurried: set["Switching"] = set()
_restore: list[float] = []  # the interval that we found, and the one that we set


class Switching:
    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._wanted = False

    def hurry(self) -> None:
        self._wanted = True
        if self._interval_s and self not in _hurried:
            with _lock:
                if not _hurried and (found := sys.getswitchinterval()) > self._interval_s:
                    sys.setswitchinterval(self._interval_s)
                    _restore[:] = found, sys.getswitchinterval()
                _hurried.add(self)

    def relax(self, *, now: bool = False) -> None:
        """Takes effect if there has been no `hurry` since the last call."""
        wanted, self._wanted = self._wanted, False
        if (now or not wanted) and self in _hurried:
            with _lock:
                _hurried.discard(self)
                if not _hurried and _restore:
                    found, ours = _restore
                    _restore.clear()
                    if sys.getswitchinterval() == ours:  # unless the engine has set its own since
                        sys.setswitchinterval(found)
