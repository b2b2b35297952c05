"""A result's queue, wait and wire. Each test holds a transfer in one of them, for a known time."""

import time

import pytest

from kvlink.cache.progress import Account
from tests.support import kv
from tests.support.nodes import WAIT_S, links, until

HELD_S = 0.2


def split(handle):
    result = handle.result(WAIT_S)
    assert min(result.queue_s, result.wait_s, result.wire_s) >= 0
    assert result.queue_s + result.wait_s + result.wire_s == pytest.approx(result.seconds, abs=1e-9)
    return result


def test_a_moment_counts_once_and_wire_outranks_queue():
    watch = Account("pull", 10)
    for now, queued, moving in [(11, 2, 0), (13, -1, 1), (14, -1, 1), (16, 0, -1), (17, 0, -1)]:
        watch.change(now, queued, moving)
    watch.change(24)
    result = watch.result()
    assert (result.queue_s, result.wait_s, result.wire_s) == (2, 8, 4)


def test_every_kind_of_transfer_splits_its_seconds(any_pair):
    p, d = any_pair.p, any_pair.d
    src, dst = any_pair.source(), any_pair.poisoned()
    p.publish("a", src.region([0, 1]))
    assert split(d.pull(any_pair.to_p(), "a", dst.region([0, 1]))).wire_s > 0
    expect = d.expect("b", dst.region([2, 3]))
    assert split(p.push(any_pair.to_d(), src.region([2, 3]), "b")).wire_s > 0
    assert split(expect).wire_s > 0
    copied = split(d.copy(dst.region([0]), dst.region([5])))
    assert copied.wire_s > 0 and copied.queue_s > 0
    assert split(d.expect("empty", dst.region([]))).wire_s == 0


def test_waiting_for_a_layer_is_wait_at_both_ends(fleet):
    p, d = fleet.node(), fleet.node()
    src, dst = kv.source(p), kv.poisoned(d)
    expect = d.expect("k", dst.region([0]))
    push = p.push(p.link(d.address), src.region([0]), "k", layered=True)
    push.layer_ready(0)
    expect.layer(0).result(WAIT_S)
    push.layer(0).result(WAIT_S)
    time.sleep(HELD_S)
    for layer in range(1, 4):
        push.layer_ready(layer)
    assert split(push).wait_s >= HELD_S
    assert split(expect).wait_s >= HELD_S


def test_a_stalled_stream_is_wire_and_the_transfer_behind_it_queues(fleet):
    p, d = fleet.node(connections=1, stripes=1, small_bytes=0), fleet.node()
    src, dst = kv.source(p, kv.LARGE), kv.poisoned(d, kv.LARGE)
    relay = fleet.relay(d.address)
    link = p.link(relay.address, transport="tcp")
    p.push(link, src.region([0]), dst.remote([0])).result(WAIT_S)
    expect = d.expect("k", dst.region(range(8)))
    relay.pause(after=100_000)
    first = p.push(link, src.region(range(8)), "k")
    relay.wait_stalled()
    until(lambda: d.status()["keys"][0]["holds"])
    behind = [p.push(link, src.region([9]), dst.remote([9 + n])) for n in range(17)]
    until(lambda: p.status()["running"] == 18 and links(p)[0]["queued"])
    time.sleep(HELD_S)
    relay.resume()
    assert split(first).wire_s >= HELD_S
    assert split(expect).wire_s >= HELD_S
    assert [split(push) for push in behind][-1].queue_s >= HELD_S
