"""Each limit refuses by name, here and at a peer, and what is within it still works."""

import pytest

import kvlink
from kvlink import BusyError, InvalidRequestError
from tests.support import kv
from tests.support.nodes import WAIT_S, until

SMALL = {
    "max_key_bytes": 16,
    "max_meta_bytes": 5000,
    "max_message_bytes": 8192,
    "max_region_blocks": 4,
    "max_keys": 2,
    "max_queued_transfers": 3,
    "max_links": 2,
    "max_staging_bytes": 8192,
}


@pytest.fixture
def small(fleet, capped, mode):
    return fleet.connect(capped(**SMALL)) if mode == "standalone" else fleet.node(**SMALL)


def refused(kind, name, call):
    with pytest.raises(kind, match=name):
        call().result(WAIT_S)


def test_sizes_are_refused_here_and_from_a_peer_with_larger_limits(fleet, small):
    big = fleet.node()
    ours, theirs = kv.poisoned(small), kv.source(big)
    here, there, at, key = ours.region([0]), theirs.region([1]), small.address, "é" * 9
    five = theirs.region(range(5))
    cases = {
        "max_key_bytes": [
            lambda: small.publish(key, here),
            lambda: small.expect(key, here),
            lambda: small.pull(big.address, key, here),
            lambda: big.pull(at, key, there),
            lambda: big.push(at, there, key),
            lambda: big.stat(key, at),
            lambda: big.renew(key, at),
            lambda: big.release(key, at),
        ],
        "max_meta_bytes": [
            lambda: small.publish("k", here, meta=bytes(5001)),
            lambda: small.push(big.address, here, "k", meta=bytes(5001)),
            lambda: big.push(at, there, "e", meta=bytes(5001)),
        ],
        "max_region_blocks": [
            lambda: small.publish("k", ours.region(range(5))),
            lambda: small.pull(big.address, theirs.remote(range(5)), here),
            lambda: big.pull(at, ours.remote(range(5)), five),
            lambda: big.push(at, five, ours.remote(range(5))),
        ],
        "max_message_bytes": [
            lambda: big.push(at, there, "e", meta=bytes(9000)),
            lambda: small.pull(big.address, "long", here),
        ],
    }
    expect = small.expect("e", here)
    big.publish("long", there, meta=bytes(9000))
    for name, calls in cases.items():
        for call in calls:
            refused(InvalidRequestError, name, call)
    ours.verify()
    big.release("long")
    big.push(at, there, "e", meta=bytes(5000)).result(WAIT_S)
    assert expect.result(WAIT_S).meta == bytes(5000)
    ours.receives(theirs, [1], [0])
    ours.verify()


def test_a_reply_over_the_servers_limit_is_refused_by_name(fleet):
    server, asker = fleet.node(max_message_bytes=4096), fleet.node()
    server.publish("k", kv.source(server).region([0]), meta=bytes(5000))
    refused(InvalidRequestError, "max_message_bytes", lambda: asker.stat("k", server.address))
    asker.release("k", server.address).result(WAIT_S)


def test_a_long_push_whose_header_is_over_the_peers_limit_is_refused_by_name(fleet):
    p, d = fleet.node(stripes=1), fleet.node(max_message_bytes=4096)
    src, dst = kv.source(p, kv.LARGE), kv.poisoned(d, kv.LARGE)
    link, blocks = p.link(d.address, transport="tcp"), range(kv.LARGE.blocks)
    push = p.push(link, src.region(blocks), dst.remote(blocks), meta=bytes(5000))
    refused(InvalidRequestError, "max_message_bytes", lambda: push)
    dst.verify()


def test_full_tables_are_busy_until_there_is_room(fleet, small):
    region, peers = kv.source(small).region([0]), [fleet.node() for _ in range(3)]
    small.publish("a", region), small.publish("b", region)
    refused(BusyError, "max_keys", lambda: small.publish("c", region))
    refused(BusyError, "max_keys", lambda: small.expect("c", region))
    small.release("a").result(WAIT_S)
    small.publish("c", region)
    small.release("b"), small.release("c")

    small.link(peers[0].address), peers[1].link(small.address)
    refused(BusyError, "max_links", lambda: small.link(peers[2].address))
    refused(BusyError, "max_links", lambda: peers[2].link(small.address))
    small.unlink(peers[0].address)
    peers[2].link(small.address)


def test_requests_to_a_stalled_peer_are_bounded_and_other_peers_still_hear(fleet, small):
    stalled, well = fleet.serve(), fleet.node()
    lease = well.publish("k", kv.source(well).region([0]))
    small.link(stalled.address)
    with stalled.stopped():
        queued = [small.release("k", stalled.address) for _ in range(3)]
        both = [stalled.address, well.address]
        refused(BusyError, "max_queued_transfers", lambda: small.check(stalled.address))
        refused(BusyError, "max_queued_transfers", lambda: small.release("k", both))
        assert lease.result(WAIT_S) == "released"
    assert [handle.result(WAIT_S) for handle in queued] == [None] * 3
    small.check(stalled.address)


def test_a_transfer_larger_than_staging_goes_through_it(fleet, small):
    big, spec = fleet.node(), kv.PAGED.but(dim=8)
    src, dst = kv.source(big, spec), kv.poisoned(small, spec.but(order="kv block head token dim"))
    small.pull(big.address, src.remote(range(4)), dst.region(range(4))).result(WAIT_S)
    assert 0 < small.status()["staging_bytes"] <= 8192 < dst.receives(src, range(4), range(4))
    dst.verify()


def test_what_a_peer_can_make_us_remember_is_bounded(fleet, monkeypatch):
    monkeypatch.setattr("kvlink.link.requests._MAX_WATCHED", 1)
    monkeypatch.setattr("kvlink.link.inbound._MAX_SERVED", 1)
    p, d = fleet.node(connections=1), fleet.node(max_region_blocks=1)
    src, dst = kv.source(p), kv.poisoned(d)
    for key in "ab":  # the second round shows that the first one's place was given back
        early = p.push(d.address, src.region([0]), key)
        refused(BusyError, "wait for their keys", lambda: p.push(d.address, src.region([0]), "x"))
        d.expect(key, dst.region([0])).result(WAIT_S)
        early.result(WAIT_S)
    for kind, name in ((InvalidRequestError, "max_region_blocks"), (BusyError, "just failed")):
        refused(kind, name, lambda: p.push(d.address, src.region([0, 1]), dst.remote([0, 1])))


def test_layer_waiters_and_caches_are_bounded(fleet, monkeypatch):
    monkeypatch.setattr("kvlink.cache.progress._MAX_WAITERS", 2)
    monkeypatch.setattr("kvlink.cache.manager._MAX_CACHES", 2)
    node = fleet.node()
    src, dst = kv.source(node), kv.poisoned(node)
    refused(BusyError, "2 caches", lambda: kv.source(node))
    expect = node.expect("k", dst.region([0]))
    waiting = [expect.layer(0), expect.layer(1)]
    refused(BusyError, "already wait", lambda: expect.layer(2))
    node.push(node.address, src.region([0]), "k").result(WAIT_S)
    assert [handle.result(WAIT_S) for handle in waiting] == [None, None]


@pytest.mark.parametrize("form", ["tcp://127.0.0.1:{}", " localhost:{} \n", "TCP://[::1]:{}/"])
def test_addresses_work_as_people_type_them(fleet, form):
    try:
        server = fleet.node(listen=form.format(0))
    except kvlink.LinkError:
        if "::" in form:
            pytest.skip("this host has no IPv6 loopback")
        raise
    control = "tcp://" + form.strip().lower().removeprefix("tcp://")
    asker, typed = fleet.node(), form.format(server.address.rpartition(":")[2])
    assert asker.link(typed) == asker.link(typed.strip().upper())
    asker.unlink(typed)
    until(lambda: not server.status()["links"], "the link to end")
    guarded = fleet.node(control=f" {control.format(0)} ", secret="s")
    port = guarded.status()["control"].rpartition(":")[2]
    with kvlink.connect(f" {control.format(port)}\n", secret="s") as client:
        assert client.address == guarded.address
