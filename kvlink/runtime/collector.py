"""Putting off Python's full garbage collections while a daemon has very many objects.

A full collection walks every object and holds the GIL. At the limit of keys that takes seconds, so
peers would take us for dead. The young collections go on, and a full one is let through now and
then, so that the process's own old garbage stays bounded.
"""

import gc
import os
import threading

_MANY = 1024  # keys, caches and transfers
_PUT_OFF_S, _LET_THROUGH_S = 600.0, 5.0
_NEVER = 1 << 30

_lock = threading.Lock()
_crowded: dict[object, float] = {}  # daemons, and since when
_found: list[int] = []  # the process's own threshold, while ours stands


def note(daemon: object, count: int, now: float) -> None:
    """How many keys, caches and transfers a daemon has."""
    with _lock:
        if count > _MANY:
            _crowded.setdefault(daemon, now)
        else:
            _crowded.pop(daemon, None)
        crowded_s = now - min(_crowded.values(), default=now)
        _put_off(bool(_crowded) and crowded_s % _PUT_OFF_S < _PUT_OFF_S - _LET_THROUGH_S)


def _put_off(wanted: bool) -> None:
    young, older, full = gc.get_threshold()
    if wanted and full != _NEVER:
        _found[:] = [full]
        gc.set_threshold(young, older, _NEVER)
    elif not wanted and full == _NEVER and _found:
        gc.set_threshold(young, older, _found.pop())


def _disown() -> None:
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
    _crowded.clear()
    _put_off(False)


os.register_at_fork(after_in_child=_disown)
