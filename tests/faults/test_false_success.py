"""Success means that the right bytes, from one writer, are in the destination."""

import pytest

import kvlink
from tests.support import kv
from tests.support.nodes import WAIT_S


@pytest.mark.parametrize("mode", ["standalone"])
def test_a_push_that_fits_the_socket_buffer_is_pending_while_its_receiver_is_stopped(any_pair):
    pair, spec = any_pair, kv.PAGED.but(layers=1)
    src, dst, link = pair.source(spec), pair.poisoned(spec), pair.to_d()
    pair.move("push", src, ([0],), dst, ([0],))
    with pair.served[1].stopped():
        push = pair.p.push(link, src.region([1]), dst.remote([1]))
        with pytest.raises(TimeoutError):
            push.result(0.3)
    assert push.result(WAIT_S).nbytes == 16 << 10
    dst.receives(src, [0, 1], [0, 1])
    dst.verify()


@pytest.mark.parametrize("rival", ["same daemon", "another daemon"])
def test_two_pushes_to_one_expect_cannot_each_land_half(any_pair, fleet, rival):
    pair, other = any_pair, any_pair.p if rival == "same daemon" else fleet.node()
    src, wrong, dst = pair.source(), kv.source(other), pair.poisoned()
    expect = pair.d.expect("k", dst.region([0, 1]))
    first = pair.p.push(pair.to_d(), src.region([2, 3]), "k", layered=True)
    second = other.push(pair.d.address, wrong.region([2, 3]), "k", layered=True)
    for layer in (0, 1):
        first.layer_ready(layer)
        expect.layer(layer).result(WAIT_S)
    for layer in (2, 3):
        second.layer_ready(layer)
    with pytest.raises(kvlink.InvalidRequestError, match="overlap"):
        second.result(5)
    assert not expect.done()
    for layer in (2, 3):
        first.layer_ready(layer)
    assert expect.result(WAIT_S).nbytes == first.result(WAIT_S).nbytes
    dst.receives(src, [2, 3], [0, 1])
    dst.verify()


def test_two_pushes_to_one_expect_cannot_each_land_a_region(any_pair):
    pair = any_pair
    src, dst, link = pair.source(), pair.poisoned(), pair.to_d()
    expect = pair.d.expect("k", [dst.region([0], layers=[0]), dst.region([1], layers=[1])])
    first, second = (
        pair.p.push(link, [src.region([n], layers=[at]) for at in (0, 1)], "k", layered=True)
        for n in (4, 5)
    )
    first.layer_ready(0)
    expect.layer(0).result(WAIT_S)
    second.layer_ready(1)
    with pytest.raises(kvlink.InvalidRequestError, match="overlap"):
        second.result(5)
    first.layer_ready(1)
    expect.result(WAIT_S)
    for at in (0, 1):
        dst.receives(src, [4], [at], layers=[at])
    dst.verify()
