"""Getting the GIL back soon, inside an engine whose own threads never let go of it.

A thread that returns from a system call waits out Python's switch interval, 5 ms, and a transfer
returns dozens of times. So the interval is short while transfers run. It costs a thread nothing
unless another is waiting.
"""

import os
import sys
import threading

# Each waiting thread wakes once an interval, so with many it grows back, or they do nothing else.
_THREADS = 48

_lock = threading.Lock()
_hurried: set["SwitchInterval"] = set()
_restore: list[float] = []  # the interval that we found, and the one that we set


class SwitchInterval:
    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._wanted, self._crowd = False, 0

    def hurry(self) -> None:
        self._wanted = True
        crowd = 1 + threading.active_count() // _THREADS
        if not self._interval_s or (self in _hurried and crowd == self._crowd):
            return
        with _lock:
            self._crowd, current = crowd, sys.getswitchinterval()
            found = _restore[0] if _restore and current == _restore[1] else current
            sys.setswitchinterval(min(found, self._interval_s * crowd**2))
            _restore[:] = found, sys.getswitchinterval()
            _hurried.add(self)

    def relax(self) -> None:
        """Takes effect if there has been no `hurry` since the last call."""
        if not self._wanted:
            self.restore()
        self._wanted = False

    def restore(self) -> None:
        if self in _hurried:
            with _lock:
                _hurried.discard(self)
                if not _hurried and _restore:
                    found, ours = _restore
                    _restore.clear()
                    if sys.getswitchinterval() == ours:  # unless the engine has set its own since
                        sys.setswitchinterval(found)


def _disown() -> None:
    """A forked child has none of its parent's transfers."""
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
    for interval in list(_hurried):
        interval.restore()


os.register_at_fork(after_in_child=_disown)
