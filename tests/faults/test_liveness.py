"""With no traffic, each side learns that the other has gone, and that it is back."""

import time

import pytest

import kvlink
from kvlink.wire.peer import Data
from tests.support import kv
from tests.support.nodes import WAIT_S, links, until
from tests.support.phases import withheld


def state(node):
    return links(node)[0]["state"]


@pytest.mark.parametrize("transport", ["tcp", "local"])
def test_a_stopped_peer_is_noticed_both_ways_and_the_links_return(fleet, mode, transport):
    served, d = fleet.serve(peer_timeout_s=1), fleet.node(mode, peer_timeout_s=1)
    p = fleet.connect(served)
    src, dst, link = kv.source(p), kv.poisoned(d), d.link(p.address, transport=transport)
    p.link(d.address, transport=transport)
    with served.stopped():
        stopped = time.monotonic()
        with pytest.raises(kvlink.DeadlineError):  # its kernel still takes the bytes
            d.check(link, timeout_s=0.1)
        until(lambda: state(d) == "down" and not links(d, "in"), "the silence to be noticed")
        assert time.monotonic() - stopped < 5
        assert links(d)[0]["error"]
    until(lambda: state(d) == "up" and links(d, "in"), "the links to return")
    assert d.pull(link, src.remote([1]), dst.region([2])).result(WAIT_S).transport == transport
    dst.receives(src, [1], [2])
    dst.verify()


def test_a_killed_peer_is_noticed_before_any_timeout_and_its_successor_is_linked(fleet, mode):
    served, d = fleet.serve(peer_timeout_s=1000), fleet.node(mode, peer_timeout_s=1000)
    link = d.link(served.address)
    served.kill()
    served.wait()
    until(lambda: state(d) == "down", "the death to be noticed")
    with pytest.raises(kvlink.LinkError, match=served.address):
        d.check(link)
    fleet.node(listen=served.address, name="successor")
    until(lambda: (state(d), links(d)[0]["name"]) == ("up", "successor"), "the link to return")


def test_a_partition_fails_waiting_transfers_long_before_their_deadlines(fleet, mode):
    p, d = fleet.node(peer_timeout_s=1), fleet.node(mode, peer_timeout_s=1)
    src, dst, relay = kv.source(p), kv.poisoned(d), fleet.relay(d.address)
    link, expect = p.link(relay.address), d.expect("k", dst.region([0]), timeout_s=1000)
    half = p.push(link, src.region([1]), "k", layered=True, timeout_s=1000)
    early = p.push(link, src.region([1]), "unexpected", timeout_s=1000)
    half.layer_ready(0)
    expect.layer(0).result(WAIT_S)
    relay.pause()
    for transfer in (half, early, expect):
        with pytest.raises(kvlink.LinkError):
            transfer.result(WAIT_S)
    relay.resume()
    until(lambda: state(p) == "up", "the link to return")


def test_a_stalled_transfer_is_not_taken_for_a_silent_peer(fleet):
    p, d = fleet.node(peer_timeout_s=1), fleet.node(peer_timeout_s=1)
    src, dst, relay = kv.source(p), kv.poisoned(d), fleet.relay(p.address)
    with withheld(relay, Data) as reached:
        pull = d.pull(relay.address, src.remote([1]), dst.region([2]))
        reached()
        time.sleep(1.6)
        assert d.check(relay.address).address == relay.address
    pull.result(WAIT_S)
    dst.receives(src, [1], [2])
    dst.verify()


def test_check_fails_while_a_peers_threads_run_but_its_state_is_locked(fleet):
    p, d = fleet.node(), fleet.node()
    link = d.link(p.address)
    with p._daemon.daemon.runtime.lock, pytest.raises(kvlink.DeadlineError):
        d.check(link, timeout_s=0.2)
    assert d.check(link).address == p.address
