"""Starting a thread from the caller's, which can be interrupted anywhere."""

import _thread
import queue
import threading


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
    if error := outcome.get():
        raise error
