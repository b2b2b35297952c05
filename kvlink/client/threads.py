"""Starting a thread from the caller's, which can be interrupted anywhere."""

import _thread
import contextlib
import queue
import threading


def start_thread(thread: threading.Thread, wait_s: float | None = None) -> None:
    """An interrupt in `Thread.start` can leave a lock held that every later thread waits for.

    So a bare thread, which takes one call to make, does the starting. After `wait_s` it goes
    on unwatched, and a failure is not told.
    """
    outcome = queue.SimpleQueue[Exception | None]()

    def start() -> None:
        try:
            thread.start()
            outcome.put(None)
        except Exception as error:
            outcome.put(error)

    _thread.start_new_thread(start, ())
    with contextlib.suppress(queue.Empty):
        if error := outcome.get(timeout=wait_s):
            raise error
