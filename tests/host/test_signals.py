"""An exception or a signal at any bytecode of a call leaves the client and its daemon whole."""

import contextlib
import faulthandler
import itertools
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

import kvlink
from kvlink.client.threads import start_thread
from tests.support.nodes import WAIT_S, assert_settles, until


@pytest.fixture(autouse=True)
def no_hang():
    faulthandler.dump_traceback_later(10 * WAIT_S, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


def strike(step, call, intruder):
    """Run `intruder` just before `call`'s bytecode number `step`. False if it has fewer."""
    steps = itertools.count()

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(steps) == step:
            sys.settrace(None)
            intruder()
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return next(steps) > step


def ctrl_c():
    raise KeyboardInterrupt


def everywhere(call, intruder=ctrl_c, stride=1):
    """Strikes at each bytecode in turn, and gives how many that were."""
    call()  # so that nothing is left to import
    return next(n for n in itertools.count() if not strike(n * stride, call, intruder))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["publish", "pull", "push", "check"])
def test_a_ctrl_c_anywhere_in_a_call_loses_nothing(pair, name):
    src, dst, keys = pair.source(), pair.poisoned(), map(str, itertools.count())
    to_p, to_d = pair.to_p(), pair.to_d()
    calls = {
        "publish": lambda: pair.p.publish(next(keys), src.region([1]), ttl_s=0.5).cancel(),
        "pull": lambda: pair.d.pull(to_p, src.remote([1]), dst.region([2])).result(WAIT_S),
        "push": lambda: pair.p.push(to_d, src.region([1]), dst.remote([2])).result(WAIT_S),
        "check": lambda: pair.d.check(to_p),
    }
    assert everywhere(calls[name]) > 200
    for node in (pair.p, pair.d):
        assert_settles(node)
    pair.move("pull", src, ([1],), dst, ([2],))
    dst.receives(src, [1], [2])
    dst.verify()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("stride", [29, pytest.param(1, marks=pytest.mark.slow)])
def test_a_ctrl_c_anywhere_in_a_start_or_a_close_hangs_nothing(fleet, daemons, mode, stride):
    made, served = [], daemons.get()

    def life():
        made.append(kvlink.start() if mode == "embedded" else kvlink.connect(served.control))
        made[-1].close()

    assert everywhere(life, stride=stride) > 10
    for node in made:
        node.close()
        with pytest.raises(kvlink.ClosedError):
            node.status()


@pytest.mark.parametrize("stride", [41, pytest.param(1, marks=pytest.mark.full)])
def test_a_signals_handler_may_close_the_client_anywhere_in_a_call(fleet, daemons, mode, stride):
    served = daemons.get()
    for step in itertools.count(0, stride):
        node = fleet.node() if mode == "embedded" else fleet.connect(served)
        region, leases = node.allocate(1, (2, 8), torch.uint8).region([0]), []

        def call(node=node, region=region, leases=leases, key=str(step)):
            with contextlib.suppress(kvlink.ClosedError):
                leases.append(node.publish(key, region, ttl_s=0.05))
                leases[0].exception(0.001)

        with contextlib.suppress(TimeoutError):
            if not strike(step, call, node.close):
                break
        if not node._daemon.closed:  # the call timed out first, so every step has been tried
            break
        until(lambda leases=leases: all(lease.done() for lease in leases), "the lease to end")
    assert step > 200


def test_a_finalizer_on_one_of_our_threads_may_cancel_and_close(fleet, mode):
    """The garbage collector runs on whichever thread allocates, even under the daemon's lock."""
    node, finished = fleet.node(mode), threading.Event()
    region = node.allocate(1, (2, 8), torch.uint8).region([0])
    expect = node.expect("k", region, timeout_s=600)

    class Engine:
        def __del__(self):
            expect.cancel()
            with pytest.raises(TimeoutError, match="finalizer"):
                expect.result()
            node.close()
            finished.set()

    lease, engines = node.publish("dropped", region), [Engine()]
    assert lease._on_end(engines.clear)
    lease.cancel()
    assert finished.wait(WAIT_S)
    assert isinstance(expect.exception(WAIT_S), kvlink.CancelledError | kvlink.ClosedError)


def test_a_signals_handler_may_wait_for_a_device_while_its_thread_does(fleet):
    node, keys, leases = fleet.node(), map(str, itertools.count()), []
    region = node.allocate(1, (2, 8), torch.uint8).region([0])

    def publish():
        leases.append(node.publish(next(keys), region, ready=SimpleNamespace(query=lambda: True)))

    assert everywhere(publish, publish, stride=7) > 30
    into = node.allocate(1, (2, 8), torch.uint8).region([0])
    node.pull(node.address, str(len(leases) - 1), into).result(WAIT_S)
    node.abort(all=True)


def test_a_handler_can_start_a_thread_while_the_program_is_inside_threading():
    ran = threading.Event()
    with threading._active_limbo_lock:  # as in `threading.enumerate`
        start_thread(threading.Thread(target=ran.set), 0.1)
    assert ran.wait(WAIT_S)
