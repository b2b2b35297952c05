import queue
import threading
import time

import pytest

from kvlink.runtime import workers
from kvlink.runtime.threads import Threads
from tests.support.nodes import until


@pytest.fixture
def runtime():
    before = set(threading.enumerate())
    runtime = Threads(0)
    runtime.workers = lambda: [
        thread for thread in set(threading.enumerate()) - before if thread.name == "kvlink-work"
    ]
    yield runtime
    runtime.stop()
    assert not runtime.workers()


def test_blocked_tasks_delay_no_others(runtime):
    together, done = threading.Barrier(21), queue.SimpleQueue()
    for _ in range(20):
        runtime.spawn(together.wait)
    runtime.spawn(lambda: done.put("short"))
    assert done.get(timeout=10) == "short"
    together.wait(10)


def test_a_task_that_raises_is_logged_and_the_work_goes_on(runtime, caplog):
    done = queue.SimpleQueue()
    for _ in range(5):
        runtime.spawn(lambda: 1 / 0)
    runtime.spawn(lambda: done.put("next"))
    assert done.get(timeout=10) == "next"
    until(lambda: len(caplog.records) == 5)
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError] * 5


def test_a_finishing_task_runs_the_next_one_itself(runtime):
    threads = queue.SimpleQueue()

    def first():
        threads.put(threading.current_thread())
        runtime.finishing()
        runtime.spawn(lambda: threads.put(threading.current_thread()))

    runtime.spawn(first)
    assert threads.get(timeout=10) is threads.get(timeout=10)


def test_surplus_threads_leave_under_a_trickle_of_tasks(runtime, monkeypatch):
    monkeypatch.setattr(workers, "IDLE_S", 0.3)
    together, done = threading.Barrier(21), queue.SimpleQueue()
    for _ in range(20):
        runtime.spawn(together.wait)
    together.wait(10)
    deadline = time.monotonic() + 5
    while len(runtime.workers()) > 3:
        assert time.monotonic() < deadline
        runtime.spawn(lambda: done.put("followed"))
        assert done.get(timeout=10) == "followed"
        time.sleep(0.005)


def test_bulk_work_lets_others_have_the_lock(runtime):
    done, seen, finished = [], set(), threading.Event()
    with runtime.lock:
        runtime.for_each(range(200_000), done.append, finished.set)
    while not finished.is_set():
        with runtime.lock:
            seen.add(len(done))
    assert done == list(range(200_000)) and len(seen) > 2
