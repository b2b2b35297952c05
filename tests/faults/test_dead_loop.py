"""Callers cannot wedge the loops that everybody shares."""

import threading
from concurrent.futures import ThreadPoolExecutor

import kvlink
from tests.support import kv
from tests.support.nodes import WAIT_S


def test_8_threads_that_submit_and_cancel_500_times_each_get_their_own_replies(pair):
    spec = kv.PAGED.but(layers=1, dim=4)
    src, dst, link = pair.source(spec), pair.poisoned(spec), pair.to_p()

    def work(n):
        """A thread's replies are told apart by their count of tokens."""
        for turn in range(500):
            pull = pair.d.pull(link, src.remote([n], n + 1), dst.region([n], n + 1))
            if turn < 499:
                pull.cancel()
            try:
                assert pull.result(WAIT_S).tokens == n + 1
            except kvlink.CancelledError:
                assert turn < 499

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    for n in range(8):
        dst.receives(src, [n], [n], n + 1)
    dst.verify()


def test_a_callback_that_blocks_holds_up_no_transfer_and_no_other_callback(pair):
    src, dst = pair.source(), pair.poisoned()
    entered, free, other = (threading.Event() for _ in range(3))
    blocked, later = (pair.d.expect(key, dst.region([n])) for n, key in enumerate("ab"))
    blocked.add_done_callback(lambda _: (entered.set(), free.wait(60)))
    later.add_done_callback(lambda _: other.set())
    try:
        pair.p.push(pair.to_d(), src.region([4]), "a").result(WAIT_S)
        assert entered.wait(WAIT_S)
        pair.p.push(pair.to_d(), src.region([5]), "b").result(WAIT_S)
        assert other.wait(WAIT_S)
        assert pair.d.status()["healthy"]
    finally:
        free.set()
    dst.receives(src, [4, 5], [0, 1])
    dst.verify()
