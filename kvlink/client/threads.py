"""Starting a thread from the caller's, which can be interrupted anywhere."""

import _thread
import contextlib
import queue
import threading

_START_S = 1.0


def start_thread(thread: threading.Thread) -> None:
    """An interrupt in `Thread.start` can leave a lock held that every later thread waits for.

    So a bare thread, which takes one call to make, does the starting.
    """
    outcome = queue.SimpleQueue[Exception | None]()

    def start() -> None:
        try:
            thread.start()
            outcome.put(None)
        except Exception as error:
            outcome.put(error)

    _thread.start_new_thread(start, ())
    # A signal's handler may run while the program holds that lock. The thread then starts later.
    with contextlib.suppress(queue.Empty):
        if error := outcome.get(timeout=_START_S):
            raise error
