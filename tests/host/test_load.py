"""Bursts, backlogs and churn. benchmarks/overload.py has the times."""

import collections
import concurrent.futures as futures
import gc
import threading
import time

import pytest
import torch

import kvlink
from kvlink.transport import Paths
from tests.support import kv
from tests.support.nodes import WAIT_S, links, until


@pytest.mark.slow
def test_each_of_a_burst_of_pulls_succeeds_or_is_refused_as_busy(make_pair):
    pair = make_pair("small", peer_timeout_s=1)
    src, dst, link = pair.source(), pair.poisoned(), pair.to_p()
    pulls = [pair.d.pull(link, src.remote([1]), dst.region([2])) for _ in range(10_000)]
    outcomes = collections.Counter(type(pull.exception(6 * WAIT_S)).__name__ for pull in pulls)
    assert outcomes.keys() <= {"NoneType", "BusyError"} and outcomes["NoneType"] >= 4096
    assert "LinkError" not in pair.d.status()["errors"]
    dst.receives(src, [1], [2])
    dst.verify()


def test_a_peer_is_answered_in_the_middle_of_an_abort_of_many_keys(fleet):
    node, peer = fleet.node(), fleet.node()
    region, link = kv.source(node).region([0]), peer.link(node.address)
    leases = [node.publish(str(key), region, ttl_s=600) for key in range(5000)]
    with futures.ThreadPoolExecutor(1) as pool:
        abort, midway = pool.submit(node.abort, all=True), 0
        while not abort.done():
            began = leases[0].done()
            peer.check(link)
            midway += began and not leases[-1].done()
    assert midway and len(abort.result()["aborted"]) == 5000


def test_a_short_transfer_overtakes_a_backlog_and_the_oldest_is_not_starved(make_pair, fleet, verb):
    pair = make_pair("tcp", connections=1)
    src, dst = pair.source(kv.LARGE), pair.poisoned(kv.LARGE)
    relay, ended = fleet.relay(pair.server(verb).address), []
    pair.move(verb, src, ([0],), dst, ([0],), via=relay)
    relay.pause(after=1 << 12)
    start = getattr(pair.asker(verb), verb)
    ends, moves = (src.remote, dst.region) if verb == "pull" else (src.region, dst.remote), []
    for name, blocks in [*enumerate([range(1, 33)] * 12), ("short", [0])]:
        moves.append(start(relay.address, *(end(blocks) for end in ends)))
        moves[-1]._on_end(lambda name=name: ended.append(name))  # callbacks keep no order
    assert links(pair.asker(verb))[0]["queued"] > 30
    relay.resume()
    assert [move.exception(WAIT_S) for move in moves] == [None] * 13
    assert {"short", 0} <= set(ended[:3])


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.full)])
def test_linking_pulling_and_unlinking_in_a_loop_never_fails(fleet, count):
    """A late event for a closed socket must not strike the next that gets its descriptor."""
    p, d = fleet.node(small_bytes=0), fleet.node(small_bytes=0)
    src, dst = (n.register([torch.full((2, 4096), v)]) for n, v in ((p, 1), (d, 0)))
    for turn in range(count):
        link = d.link(p.address, transport=("tcp", "local")[turn % 2])
        d.pull(link, kvlink.Region(src.id, [0]), dst.region([1])).result(WAIT_S)
        d.unlink(link)
    assert not d.status()["errors"] and dst.tensors[0].sum() == 4096


def test_full_collections_are_put_off_only_while_there_are_many_keys(fleet):
    usual, node = gc.get_threshold(), fleet.node()
    region = kv.source(node).region([0])
    for key in range(1100):
        node.publish(str(key), region, ttl_s=600)
    until(lambda: gc.get_threshold()[2] > 1 << 20, "full collections to be put off")
    assert gc.get_threshold()[:2] == usual[:2]
    node.abort(all=True)
    until(lambda: gc.get_threshold() == usual, "the host's own thresholds")


@pytest.mark.parametrize("forget_s", [0, 0.02])
def test_a_burst_of_calls_starts_few_threads(fleet, monkeypatch, forget_s):
    forget = Paths.forget
    monkeypatch.setattr(Paths, "forget", lambda *args: time.sleep(forget_s) or forget(*args))
    node, before = fleet.node(), threading.active_count()
    cache = node.allocate(1, (2, 8), torch.uint8)
    views = [node.register(cache.tensors) for _ in range(500)]
    refused = [node.copy(cache.region([0]), cache.region([0])) for _ in range(2000)]
    assert not futures.wait(refused, WAIT_S).not_done and views
    most = [threading.active_count()]
    closing = threading.Thread(target=node.close)  # which frees every cache at once
    closing.start()
    while closing.is_alive():
        most.append(threading.active_count())
        closing.join(0.001)
    assert max(most) - before < 32
