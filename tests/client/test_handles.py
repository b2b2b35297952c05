"""Handles, for callers that block, await or share a client between threads."""

import asyncio
import gc
import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvlink
from tests.support import kv
from tests.support.kv import PAGED
from tests.support.nodes import WAIT_S, keys, until


@pytest.fixture
def src(pair):
    return pair.source()


@pytest.fixture
def dst(pair):
    return pair.poisoned()


def test_a_timeout_of_result_ends_nothing(pair, src, dst):
    expected = pair.d.expect("k", dst.region([0]))
    with pytest.raises(TimeoutError) as raised:
        expected.result(0.01)
    assert not isinstance(raised.value, kvlink.KVLinkError) and not expected.done()
    pair.p.push(pair.to_d(), src.region([3]), "k").result(WAIT_S)
    assert expected.result(WAIT_S).tokens == 8 and expected.done()


def test_a_cancel_after_the_end_changes_nothing(pair, src, dst):
    transfer = pair.start("pull", src, ([1],), dst, ([2],))
    result = transfer.result(WAIT_S)
    transfer.cancel()
    assert transfer.result() == result


def test_a_callback_runs_once_whether_added_before_or_after_the_end(pair, src):
    lease, called = pair.p.publish("k", src.region([3])), queue.SimpleQueue()
    lease.add_done_callback(lambda handle: called.put((handle, handle.result(0))))
    pair.p.release("k").result(WAIT_S)
    assert called.get(timeout=WAIT_S) == (lease, "released")
    lease.add_done_callback(called.put)
    assert called.get(timeout=WAIT_S) is lease and called.empty()


def test_a_callback_may_use_the_client_and_wait(pair, src, dst):
    results = queue.SimpleQueue()

    def pull_more(_):
        results.put(pair.move("pull", src, ([5],), dst, ([6],)))

    expected = pair.d.expect("k", dst.region([0]))
    expected.add_done_callback(pull_more)
    pair.p.push(pair.to_d(), src.region([3]), "k").result(WAIT_S)
    assert results.get(timeout=WAIT_S).tokens == 8
    dst.receives(src, [3, 5], [0, 6])
    dst.verify()


def test_a_callback_that_raises_is_logged_and_the_next_still_runs(pair, src, caplog):
    lease, called = pair.p.publish("k", src.region([3])), threading.Event()
    lease.add_done_callback(lambda _: 1 / 0)
    lease.add_done_callback(lambda _: called.set())
    lease.cancel()
    assert called.wait(WAIT_S)
    until(lambda: "ZeroDivisionError" in caplog.text, "the log")
    caplog.clear()


def test_asyncio_callers_await_results_and_errors(pair, src, dst):
    link = pair.to_p()

    async def request(block):
        lease = pair.p.publish(f"k{block}", src.region([block]))
        result = await pair.d.pull(link, f"k{block}", dst.region([11 - block]))
        return result.tokens, await lease

    async def main():
        assert await asyncio.gather(*map(request, range(12))) == [(8, "pulled")] * 12
        with pytest.raises(kvlink.NotFoundError):
            await pair.d.pull(link, "k0", dst.region([0]))

    asyncio.run(asyncio.wait_for(main(), WAIT_S))
    dst.receives(src, range(12), range(11, -1, -1))
    dst.verify()


def test_awaiting_leaves_the_loop_free_and_works_from_a_second_loop(pair, src):
    lease = pair.p.publish("k", src.region([3]))

    async def wait():
        return await lease

    async def main():
        asyncio.get_running_loop().call_later(0.02, pair.p.release, "k")
        return await asyncio.wait_for(wait(), WAIT_S)

    assert asyncio.run(main()) == asyncio.run(wait()) == "released"


def test_a_handle_outlives_an_event_loop_that_gave_up_on_it(pair, src):
    lease = pair.p.publish("k", src.region([3]))

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(lease, 0.02)

    asyncio.run(main())
    pair.p.release("k").result(WAIT_S)
    assert lease.result(WAIT_S) == "released"


def test_threads_share_a_client_and_every_reply_finds_its_request(pair):
    spec = PAGED.but(blocks=64, dim=4)
    src, dst, link = pair.source(spec), pair.poisoned(spec), pair.to_p()

    def work(thread):
        for block in range(8 * thread, 8 * thread + 8):
            key, tokens = f"k{block}", 1 + block % 8
            lease = pair.p.publish(key, src.region([block], tokens), meta=key.encode())
            assert pair.d.stat(key, link).tokens == tokens
            result = pair.d.pull(link, key, dst.region([63 - block])).result(WAIT_S)
            assert (result.meta, lease.result(WAIT_S)) == (key.encode(), "pulled")
            dst.receives(src, [block], [63 - block], tokens)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    dst.verify()


def test_closing_ends_every_handle_and_refuses_new_calls(pair, src, dst):
    pending = [pair.d.expect("k", dst.region([0])), pair.d.push(pair.to_p(), dst.region([1]), "no")]
    with pair.d as node:
        assert keys(node) == ["k"]
    node.close()
    for handle in pending:
        with pytest.raises((kvlink.ClosedError, kvlink.CancelledError)):
            handle.result(0)
    with pytest.raises(kvlink.ClosedError):
        node.status()
    with pytest.raises(kvlink.ClosedError):
        node.pull(pair.p.address, src.remote([0]), dst.region([0])).result(0)
    dst.verify()


def test_a_closed_daemon_leaves_no_thread_or_descriptor():
    def cycle():
        with kvlink.start(small_bytes=0) as p, kvlink.start(small_bytes=0) as d:
            src, dst = kv.source(p, allocated=True), kv.poisoned(d)
            d.pull(p.address, src.remote([1]), dst.region([2])).result(WAIT_S)

    def used():
        gc.collect()
        return threading.active_count(), len(os.listdir("/proc/self/fd"))

    cycle()
    threads, descriptors = used()
    for _ in range(3):
        cycle()
    until(lambda: (now := used())[0] <= threads and now[1] <= descriptors, "the baseline")
