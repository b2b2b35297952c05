import sys

import pytest

from kvlink.runtime.gil import SwitchInterval
from tests.support import kv
from tests.support.nodes import WAIT_S, until


@pytest.fixture(autouse=True)
def usual():
    until(lambda: sys.getswitchinterval() == 0.005, "the usual interval")
    yield
    sys.setswitchinterval(0.005)


def test_the_interval_is_short_during_transfers_and_comes_back(fleet):
    p, d = fleet.node(), fleet.node()
    src, dst = kv.source(p), kv.poisoned(d)
    expect = d.expect("k", dst.region([0]))
    push = p.push(d.address, src.region([0]), "k", layered=True)
    until(lambda: sys.getswitchinterval() < 0.001, "a short interval")
    for layer in src.spec.layer_ids:
        push.layer_ready(layer)
    assert push.result(WAIT_S).nbytes == expect.result(WAIT_S).nbytes
    until(lambda: sys.getswitchinterval() == 0.005, "the interval to come back")


def test_zero_leaves_it_alone():
    SwitchInterval(0).hurry()
    assert sys.getswitchinterval() == 0.005


def test_an_interval_that_the_engine_set_meanwhile_stays():
    switching = SwitchInterval(0.001)
    switching.hurry()
    sys.setswitchinterval(0.002)
    switching.restore()
    assert sys.getswitchinterval() == 0.002
