import queue
import threading

import pytest

from kvlink.workers import TaskQueue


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
