"""Handles behave as Python's futures do."""

import asyncio
import concurrent.futures as futures
import sys
import threading

import pytest

import kvlink
from kvlink.client import callbacks
from tests.support.nodes import WAIT_S, until


def leases(pair, count):
    src = pair.source()
    return [pair.p.publish(f"k{index}", src.region([0])) for index in range(count)]


def test_concurrent_futures_waits_for_handles(pair):
    first, second = leases(pair, 2)
    assert futures.wait([first, second], timeout=0.01).not_done == {first, second}
    ending = futures.as_completed([first, second], WAIT_S)
    threading.Timer(0.05, second.cancel).start()
    assert next(ending) is second
    pair.p.release("k0")
    assert [handle.result(0) for handle in ending] == ["released"]


def test_concurrent_futures_sees_a_failure_first(pair):
    (lease,), dst = leases(pair, 1), pair.poisoned()
    pull = pair.d.pull(pair.to_p(), "absent", dst.region([0]))
    done, waiting = futures.wait([lease, pull], WAIT_S, futures.FIRST_EXCEPTION)
    assert (done, waiting) == ({pull}, {lease})
    assert isinstance(pull.exception(), kvlink.NotFoundError)
    lease.cancel()


def test_asyncio_waits_for_gathers_and_wraps_handles(pair):
    first, second, third, fourth = leases(pair, 4)

    async def main():
        assert await asyncio.wait([first], timeout=0.01) == (set(), {first})
        asyncio.get_running_loop().call_later(0.02, first.cancel)
        done, _ = await asyncio.wait([first, second], return_when=asyncio.FIRST_COMPLETED)
        assert done == {first}
        for lease in (second, third, fourth):
            lease.cancel()
        assert [await each for each in asyncio.as_completed([second])] == ["released"]
        return await asyncio.gather(third, asyncio.wrap_future(fourth))

    assert asyncio.run(asyncio.wait_for(main(), WAIT_S)) == ["released", "released"]


def test_a_cancel_only_asks_and_the_handle_ends_when_the_transfer_has_stopped(pair, fleet):
    pull, relay, _, dst = pair.start_paused("pull", fleet, after=1 << 16)
    relay.wait_stalled()
    assert pull.running() and not pull.cancel()
    assert futures.wait([pull], WAIT_S).done == {pull}
    assert isinstance(pull.exception(), kvlink.CancelledError) and not pull.cancelled()
    dst.snapshot()
    relay.resume()
    pair.d.check(relay.address)
    dst.verify()


def test_blocked_callbacks_take_few_threads_and_stop_no_transfer(pair):
    go, ran, before = threading.Event(), [], threading.active_count()
    for lease in (many := leases(pair, 400)):
        lease.add_done_callback(lambda handle: ran.append(go.wait(WAIT_S)))
        lease.cancel()
    assert not futures.wait(many, WAIT_S).not_done
    src, dst = pair.source(), pair.poisoned()
    pair.move("pull", src, ([1],), dst, ([2],))
    assert threading.active_count() - before < callbacks.MAX_THREADS + 20
    go.set()
    until(lambda: ran == [True] * 400, "every callback")


def test_blocked_callbacks_do_not_hide_an_end_that_came_as_a_wait_began(pair):
    go = threading.Event()
    *blocking, lease = leases(pair, callbacks.MAX_THREADS + 1)
    try:
        for each in blocking:
            each.add_done_callback(lambda _: go.wait())
            each.cancel()
        assert not futures.wait(blocking, WAIT_S).not_done
        with lease._condition:  # as `futures.wait` has it, while it looks
            lease.cancel()
            until(lease.done, "the lease to end")
        assert futures.wait([lease], WAIT_S).done == {lease}
    finally:
        go.set()


def test_a_callback_that_found_no_thread_runs_once_there_is_one(pair, monkeypatch):
    (lease,), ran, start = leases(pair, 1), threading.Event(), threading.Thread.start
    until(lambda: all(t.name != "kvlink-callback" for t in threading.enumerate()), "an empty pool")

    def refuse(thread):
        if thread.name == "kvlink-callback":
            raise RuntimeError("can't start new thread")
        start(thread)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        lease.add_done_callback(lambda _: ran.set())
        lease.cancel()
        assert lease.result(WAIT_S) == "released" and not ran.wait(0.05)
    assert ran.wait(WAIT_S)


def test_a_pull_can_wait_for_its_key(any_pair):
    src, dst, link = any_pair.source(), any_pair.poisoned(), any_pair.to_p()
    pull = any_pair.d.pull(link, "late", dst.region([2, 5]), wait=True)
    with pytest.raises(TimeoutError):
        pull.result(0.1)
    lease = any_pair.p.publish("late", src.region([1, 0]))
    assert pull.result(WAIT_S).nbytes == dst.receives(src, [1, 0], [2, 5])
    assert lease.result(WAIT_S) == "pulled"
    with pytest.raises(kvlink.DeadlineError, match="has not published key 'never'"):
        any_pair.d.pull(link, "never", dst.region([3]), wait=True, timeout_s=0.1).result(WAIT_S)
    dst.verify()


def test_a_callback_can_be_given_by_name(pair):
    (lease,), ran = leases(pair, 1), threading.Event()
    lease.add_done_callback(callback=lambda _: ran.set())
    lease.add_done_callback(callback=print)
    assert lease.remove_done_callback(callback=print) == 1
    lease.cancel()
    assert ran.wait(WAIT_S)


def test_callbacks_still_run_after_more_have_exited_than_the_pool_has_threads(pair, caplog):
    *exiting, last = leases(pair, callbacks.MAX_THREADS + 2)
    for lease in exiting:
        lease.add_done_callback(sys.exit)
        lease.cancel()
    ran = threading.Event()
    last.add_done_callback(lambda _: ran.set())
    last.cancel()
    assert ran.wait(WAIT_S)
    until(lambda: caplog.messages.count("a done callback failed") == len(exiting))
    caplog.clear()
