import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvlink
from tests.support import kv
from tests.support.nodes import WAIT_S, until


def test_after_sigterm_a_published_key_is_served_new_ones_are_refused_and_it_exits_0(fleet):
    served, d = fleet.serve(name="p", drain_grace_s=600), fleet.node()
    p = fleet.connect(served)
    src, dst = kv.source(p), kv.poisoned(d)
    lease = p.publish("k", src.region([3, 1]), ttl_s=600)
    served.terminate()
    until(lambda: p.status()["draining"])
    for refused in (
        lambda: p.publish("new", src.region([2])),
        lambda: p.expect("new", src.region([2])).result(WAIT_S),
        lambda: d.pull(p.address, src.remote([2]), dst.region([2])).result(WAIT_S),
        lambda: d.push(p.address, dst.region([2]), "new").result(WAIT_S),
        p.resume,
    ):
        with pytest.raises(kvlink.BusyError, match="p is draining"):
            refused()
    d.pull(p.address, "k", dst.region([0, 5])).result(WAIT_S)
    assert (lease.result(WAIT_S), served.wait(WAIT_S)) == ("pulled", 0)
    dst.receives(src, [3, 1], [0, 5])
    dst.verify()


def test_what_outlasts_the_grace_period_is_aborted(fleet, mode):
    p = fleet.node(mode)
    src = kv.source(p)
    lease = p.publish("prefix", src.region([1]), keep=True, ttl_s=600)
    expect = p.expect("late", src.region([2]), timeout_s=600)
    assert p.drain(0.1) == {"aborted": ["prefix", "late"]}
    assert lease.result(WAIT_S) == "released"
    with pytest.raises(kvlink.CancelledError):
        expect.result(WAIT_S)
    assert [served.wait(WAIT_S) for served in fleet.processes] == [0] * (mode == "standalone")


def test_a_drain_waits_for_a_peers_transfer_by_id_and_lifts_a_pause(fleet):
    p, d = fleet.node(), fleet.node()
    src, dst = kv.source(p), kv.poisoned(d)
    push = p.push(d.address, src.region([1]), dst.remote([2]), layered=True)
    push.layer_ready(0)
    push.layer(0).result(WAIT_S)
    d.pause()
    with ThreadPoolExecutor() as pool:
        drain = pool.submit(d.drain, WAIT_S)
        until(lambda: d.status()["draining"])
        assert not d.status()["paused"]
        with pytest.raises(TimeoutError):
            drain.result(0.4)
        for layer in (1, 2, 3):
            push.layer_ready(layer)
        assert push.result(WAIT_S).nbytes == dst.receives(src, [1], [2])
        assert drain.result(WAIT_S) == {"aborted": []}
    dst.verify()


def test_a_second_drain_can_bring_the_end_closer(fleet):
    p = fleet.node()
    p.publish("k", kv.source(p).region([1]), ttl_s=600)
    with pytest.raises(kvlink.InvalidRequestError, match="grace_s"):
        p.drain(-1)
    assert not p.status()["draining"]
    with ThreadPoolExecutor() as pool:
        first = pool.submit(p.drain, 600)
        until(lambda: p.status()["draining"])
        assert p.drain(0) == first.result(WAIT_S) == p.drain() == {"aborted": ["k"]}


@pytest.mark.parametrize(
    ("numbers", "code"),
    [([signal.SIGINT], 0), ([signal.SIGTERM, signal.SIGTERM], -signal.SIGTERM)],
)
def test_sigint_or_a_second_signal_does_not_wait_for_keys(fleet, numbers, code):
    served = fleet.serve(drain_grace_s=600)
    p = fleet.connect(served)
    p.publish("k", kv.source(p).region([1]), ttl_s=600)
    for number in numbers[:-1]:
        served.send_signal(number)
        until(lambda: p.status()["draining"])
    served.send_signal(numbers[-1])
    assert served.wait(WAIT_S) == code
