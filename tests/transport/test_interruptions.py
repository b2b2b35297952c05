"""A system call that returns early must not shift a byte, and an ended transfer writes no more."""

import ctypes
import os
import random
import signal
import threading
import time

import pytest

import kvlink
from tests.support.kv import LARGE, Spec
from tests.support.nodes import WAIT_S, assert_settles, links

FINE = Spec(blocks=512, block_size=8, heads=2, dim=64)  # 16 MiB in runs of 4 KiB
TINY = Spec(dim=4)
BLOCKS, TO_BLOCKS = (random.Random(seed).sample(range(512), 500) for seed in (1, 2))
EVERY = (range(64),)


def move_under(disturb, pair, verb):
    """Repeat a transfer until `disturb` has struck often while it ran."""
    src, dst, struck = pair.source(FINE), pair.poisoned(FINE), 0
    while struck < 10:
        transfer = pair.start(verb, src, (BLOCKS,), dst.poison(), (TO_BLOCKS,))
        while not transfer.done():
            disturb()
            struck += not transfer.done()
            time.sleep(0.0005)
        assert transfer.result().nbytes == dst.receives(src, BLOCKS, TO_BLOCKS)
        dst.verify()


@pytest.mark.parametrize("mode", ["embedded"])
@pytest.mark.parametrize("way", ["tcp", "local"])
def test_signals_to_the_daemons_threads_shift_no_byte(make_pair, way, verb):
    def interrupt():
        for thread in threading.enumerate():
            if thread is not threading.current_thread() and thread.native_id:
                tgkill(os.getpid(), thread.native_id, signal.SIGUSR1)

    tgkill = ctypes.CDLL(None).tgkill  # unlike pthread_kill, safe on a thread that has just ended
    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        move_under(interrupt, make_pair(way), verb)
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # discards those still pending
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("mode", ["standalone"])
@pytest.mark.parametrize("way", ["tcp", "local"])
def test_stopping_and_continuing_either_daemon_shifts_no_byte(make_pair, way, verb):
    pair = make_pair(way)

    def stop():
        for served in pair.served:
            with served.stopped():
                time.sleep(0.001)

    move_under(stop, pair, verb)


@pytest.mark.parametrize("mode", ["standalone"])
def test_a_receiver_stopped_in_the_middle_of_a_run_goes_on_from_there(pair, verb, fleet):
    relay, src, dst = fleet.relay(pair.server(verb).address), pair.source(FINE), pair.poisoned(FINE)
    relay.pause(after=1_000_003)
    transfer = pair.start(verb, src, (BLOCKS,), dst, (TO_BLOCKS,), via=relay)
    relay.wait_stalled()
    time.sleep(0.05)
    with pair.served[1].stopped():
        relay.resume()
    assert transfer.result(WAIT_S).nbytes == dst.receives(src, BLOCKS, TO_BLOCKS)
    dst.verify()


def test_a_stream_that_comes_a_few_bytes_at_a_time_lands_whole(pair, verb, fleet):
    relay, src, dst = fleet.relay(pair.server(verb).address), pair.source(TINY), pair.poisoned(TINY)
    relay.chunk_bytes = 3
    pair.move(verb, src, ([5, 1], 13), dst, ([0, 9], 13), via=relay)
    dst.receives(src, [5, 1], [0, 9], 13)
    dst.verify()


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("cancel", kvlink.CancelledError),
        ("deadline", kvlink.DeadlineError),
        ("cut", kvlink.LinkError),
    ],
)
def test_a_transfer_ended_in_mid_stream_writes_no_more(pair, verb, fleet, ending, error):
    relay, src, dst = (
        fleet.relay(pair.server(verb).address),
        pair.source(LARGE),
        pair.poisoned(LARGE),
    )
    pair.move(verb, src, ([],), dst, ([],), via=relay)
    relay.pause(after=1 << 20)
    timeout_s = 0.5 if ending == "deadline" else 60
    transfer = pair.start(verb, src, EVERY, dst, EVERY, via=relay, timeout_s=timeout_s)
    relay.wait_stalled()
    if ending == "cancel":
        transfer.cancel()
    elif ending == "cut":
        relay.cut(only_stalled=True)
    with pytest.raises(error):
        transfer.result(WAIT_S)
    dst.poison()
    relay.resume()
    assert_settles(pair.p)
    assert_settles(pair.d)
    assert [link["state"] for link in links(pair.asker(verb))] == ["up"]
    pair.move(verb, src, ([9],), dst, ([3],), via=relay)
    dst.receives(src, [9], [3])
    dst.verify()
