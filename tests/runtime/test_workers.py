import queue
import threading
import time

import pytest

from kvlink.runtime import workers
from kvlink.runtime.workers import TaskQueue


@pytest.fixture
def tasks():
    tasks = TaskQueue("test-worker")
    yield tasks
    tasks.stop(10)
    assert "test-worker" not in [thread.name for thread in threading.enumerate()]


def test_blocked_tasks_delay_no_others(tasks):
    together, done = threading.Barrier(21), queue.SimpleQueue()
    for _ in range(20):
        tasks.spawn(together.wait)
    tasks.soon(lambda: done.put("short"))
    assert done.get(timeout=10) == "short"
    together.wait(10)


def test_a_task_that_raises_is_logged_and_the_work_goes_on(tasks, caplog):
    done = queue.SimpleQueue()
    for _ in range(5):
        tasks.soon(lambda: 1 / 0)
    tasks.soon(lambda: done.put("next"))
    tasks.stop(10)
    assert done.get_nowait() == "next"
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError] * 5


def test_surplus_threads_leave_under_a_trickle_of_tasks(tasks, monkeypatch):
    monkeypatch.setattr(workers, "IDLE_S", 0.3)
    together, done = threading.Barrier(21), queue.SimpleQueue()
    for _ in range(20):
        tasks.spawn(together.wait)
    together.wait(10)
    deadline = time.monotonic() + 5
    while sum(thread.name == "test-worker" for thread in threading.enumerate()) > 2:
        assert time.monotonic() < deadline
        tasks.soon(lambda: tasks.spawn(lambda: done.put("followed")))
        assert done.get(timeout=10) == "followed"
        time.sleep(0.005)
