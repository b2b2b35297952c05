"""Requests that could end in a false success, or write memory that is not theirs."""

import os
import socket
import threading

import pytest
import torch

import kvlink
from kvlink.transport import Route
from tests.support import kv
from tests.support.nodes import WAIT_S, until


def test_an_early_push_is_not_planned_against_the_last_expect_of_its_key(pair):
    src, dst = pair.source(), pair.poisoned()
    pair.d.expect("k", dst.region([3], 0)).result(WAIT_S)
    push = pair.p.push(pair.to_d(), src.region([1]), "k")
    with pytest.raises(TimeoutError):
        push.result(0.2)
    landed = pair.d.expect("k", dst.region([3])).result(WAIT_S)
    assert landed.nbytes == push.result(WAIT_S).nbytes == dst.receives(src, [1], [3])
    dst.verify()


def test_a_push_that_skips_the_first_expected_blocks_is_refused(pair):
    src, dst = pair.source(), pair.poisoned()
    expect = pair.d.expect("k", dst.region([0, 1, 2]))
    with pytest.raises(kvlink.InvalidRequestError, match="first expected"):
        pair.p.push(pair.to_d(), src.region([0, 1, 2], range(16, 24)), "k").result(WAIT_S)
    assert not expect.done()
    expect.cancel()
    dst.verify()


@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, lambda t: t.resize_(1 << 20)])
def test_a_tensor_whose_memory_has_moved_is_refused(fleet, move):
    node, tensor = fleet.node(), torch.zeros(4, 1024)
    src, dst = node.register([torch.ones(4, 1024)]), node.register([tensor])
    move(tensor)
    with pytest.raises(kvlink.InvalidRequestError, match="has moved"):
        node.copy(src.region([0]), dst.region([0])).result(WAIT_S)


@pytest.mark.parametrize("verb", ["pull", "push"])
def test_overlapping_regions_over_a_link_to_itself_are_refused(fleet, verb):
    node = fleet.node()
    both = kv.source(node)
    move = getattr(node, verb)
    with pytest.raises(kvlink.InvalidRequestError, match="overlap"):
        move(node.address, both.region([0, 1]), both.region([1, 2])).result(WAIT_S)
    move(node.address, both.region([0, 1]), both.region([2, 3])).result(WAIT_S)
    both.receives(both, [0, 1], [2, 3])
    both.verify()


def test_two_layers_that_are_one_tensor_cannot_both_be_written(fleet):
    node, shared = fleet.node(), torch.zeros(4, 8)
    src = node.register([torch.ones(4, 8), torch.full((4, 8), 2.0)])
    dst = node.register([shared, shared])
    with pytest.raises(kvlink.InvalidRequestError, match="same tensor"):
        node.copy(src.region([0]), dst.region([0])).result(WAIT_S)
    node.copy(src.region([0]), dst.region([0], layers=[1])).result(WAIT_S)
    assert shared.sum(1).tolist() == [16, 0, 0, 0]


def test_a_pull_whose_key_ends_in_mid_stream_says_so(fleet):
    p, d = fleet.node(), fleet.node(stripes=1)
    src, dst, relay = kv.source(p, kv.LARGE), kv.poisoned(d, kv.LARGE), fleet.relay(p.address)
    link = d.link(relay.address, transport="tcp")
    lease = p.publish("k", src.region(range(64)))
    relay.pause(after=1 << 20)
    pull = d.pull(link, "k", dst.region(range(64)))
    until(lambda: p.status()["keys"][0]["holds"])
    p.release("k")
    assert lease.result(WAIT_S) == "released"
    relay.resume()
    with pytest.raises(kvlink.NotFoundError, match="has ended"):
        pull.result(WAIT_S)


def test_a_forked_child_gets_closed_error_from_its_parents_client(fleet):
    node = fleet.node()
    cache = node.register([torch.zeros(4, 8)])
    if (child := os.fork()) == 0:
        try:
            node.copy(cache.region([0]), cache.region([1])).result(2)
        except kvlink.ClosedError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["pull", "push", "expect"])
def test_the_most_regions_move_and_one_overlap_among_them_is_found(fleet, verb):
    p, d, count = fleet.node(), fleet.node(), 4096
    values, landed = torch.arange(count * 4).view(count, 4), torch.zeros(count, 4, dtype=torch.long)
    src, dst = p.register([values]), d.register([landed])
    sources, targets = ([cache.region([i]) for i in range(count)] for cache in (src, dst))

    def move(into):
        if verb == "pull":
            return d.pull(p.address, sources, into, timeout_s=100).result()
        if verb == "push":
            return p.push(d.address, sources, into, timeout_s=100).result()
        expect = d.expect("k", into, timeout_s=100)
        if not expect.done():
            p.push(d.address, sources, "k", timeout_s=100).result()
        return expect.result()

    with pytest.raises(kvlink.InvalidRequestError, match="regions 7 and 4095 overlap"):
        move([*targets[:-1], targets[7]])
    assert not landed.any()
    move(targets)
    assert torch.equal(landed, values)


def test_a_push_by_id_of_the_most_blocks_fits_in_a_message(fleet):
    p, d, blocks = fleet.node(), fleet.node(), range(1 << 20)
    values = torch.arange(1 << 20, dtype=torch.int32).view(-1, 1)
    src, dst = p.register([values]), d.register([torch.zeros_like(values)])
    p.push(d.address, src.region(blocks), dst.region(blocks)).result(WAIT_S)
    assert torch.equal(dst.tensors[0], values)


def test_an_expect_whose_pusher_closes_gets_a_link_error_and_not_its_closed_error(fleet):
    p, d = fleet.node("standalone"), fleet.node()
    src, dst = kv.source(p), kv.poisoned(d)
    expect = d.expect("k", dst.region([0]))
    p.push(d.address, src.region([0]), "k", layered=True).layer_ready(0)
    expect.layer(0).result(WAIT_S)
    p.close()
    with pytest.raises(kvlink.LinkError, match="has closed"):
        expect.result(WAIT_S)


def test_a_push_by_id_whose_connection_is_cut_ends_only_after_the_receiver_stops(
    fleet, monkeypatch
):
    p, d = fleet.node(stripes=1, small_bytes=0), fleet.node()
    src, dst, relay = kv.source(p), kv.poisoned(d), fleet.relay(d.address)
    link, read = p.link(relay.address, transport="local"), Route.receive
    reading, go_on = threading.Event(), threading.Event()

    def slow(route, offer, target, channel, check):
        reading.set()
        go_on.wait(WAIT_S)
        return read(route, offer, target, channel, lambda: None)  # past its last check

    monkeypatch.setattr(Route, "receive", slow)
    push = p.push(link, src.region([0]), dst.remote([1]))
    assert reading.wait(WAIT_S)
    with p._daemon.daemon.runtime.lock:  # as if something on the way had closed it
        (job,) = next(iter(p._daemon.daemon.core.operations)).jobs
        job.channel.socket.shutdown(socket.SHUT_RDWR)
    with pytest.raises(TimeoutError):
        push.result(0.3)
    go_on.set()
    with pytest.raises(kvlink.LinkError):
        push.result(WAIT_S)
    dst.receives(src, [0], [1])
    dst.verify()
