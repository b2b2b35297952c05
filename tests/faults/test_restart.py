"""A peer or a connection goes, and the next transfer works."""

import threading
import time

import pytest

import kvlink
from kvlink.wire.peer import Data, Write
from tests.support import kv
from tests.support.kv import LARGE
from tests.support.nodes import WAIT_S, assert_settles, links, until
from tests.support.phases import at, withheld


@pytest.mark.parametrize("transport", ["tcp", "local"])
def test_a_late_failure_of_the_old_link_spares_the_new_one(fleet, mode, transport):
    old, new, d = fleet.node(), fleet.node(), fleet.node(mode, peer_timeout_s=1)
    stale, src, dst, relay = (
        kv.source(old),
        kv.source(new),
        kv.poisoned(d),
        fleet.relay(old.address),
    )
    link = d.link(relay.address, transport=transport)
    with withheld(relay, Data) as reached:
        pull = d.pull(link, stale.remote([1]), dst.region([0]))
        reached()
        relay.corrupt(None)
        relay.target = new.address
        relay._sever(relay.streams[0])  # only the pulse: the old stripe is still on its way
        with pytest.raises(kvlink.LinkError):
            pull.result(WAIT_S)
        until(lambda: links(new, "in") and links(d)[0]["state"] == "up", "the new link")
        entities = {entity["id"] for entity in links(d)[0]["entities"]}
    old.close()
    d.pull(link, src.remote([2]), dst.region([3])).result(WAIT_S)
    assert entities <= {entity["id"] for entity in links(d)[0]["entities"]}
    dst.receives(src, [2], [3])
    dst.verify()


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["tcp", "local"])
def test_two_prefills_outlive_five_generations_of_decodes_killed_in_mid_pull(fleet, transport):
    ps = [fleet.node(mode, small_bytes=0) for mode in ("embedded", "standalone")]
    sources, relays = [kv.source(p) for p in ps], [fleet.relay(p.address) for p in ps]
    for _ in range(6):
        served = [fleet.serve(small_bytes=0) for _ in range(2)]
        routes = [
            (d, d.link(relay.address, transport=transport), src, kv.poisoned(d))
            for d in map(fleet.connect, served)
            for relay, src in zip(relays, sources, strict=True)
        ]
        for d, link, src, dst in routes:
            d.pull(link, src.remote([1]), dst.region([2])).result(WAIT_S)
            dst.receives(src, [1], [2])
            dst.verify()
        with withheld(relays[0], Data) as first, withheld(relays[1], Data) as second:
            pulls = [d.pull(to, src.remote([3]), dst.region([4])) for d, to, src, dst in routes]
            first()
            second()
            for process in served:
                process.kill()
            for pull in pulls:
                with pytest.raises(kvlink.ClosedError):
                    pull.result(WAIT_S)
        for p in ps:
            until(lambda p=p: not links(p, "in"), "the dead peers to be forgotten")
            assert_settles(p)


def test_a_cut_connection_fails_its_transfer_and_the_next_works(any_pair, fleet, verb):
    pair, relay = any_pair, fleet.relay(any_pair.server(verb).address)
    src, dst = pair.source(), pair.poisoned()
    once = threading.Lock()

    def cut():
        if once.acquire(blocking=False):
            raise ConnectionResetError  # the relay then ends this connection

    at(relay, Data if verb == "pull" else Write, cut)
    with pytest.raises(kvlink.LinkError):
        pair.move(verb, src, ([1],), dst, ([2],), via=relay)
    pair.move(verb, src, ([3],), dst.poison(), ([4],), via=relay)
    dst.receives(src, [3], [4])
    dst.verify()


@pytest.mark.parametrize("order", ["refused, then given up", "given up, then refused"])
def test_a_failed_push_by_id_does_not_wait_out_its_fence_on_a_live_peer(fleet, mode, order):
    """The receiver is reading past a stripe that it has refused, and that stream has stalled."""
    p, d = fleet.node(stripes=1, peer_timeout_s=100), fleet.node(mode, peer_timeout_s=100)
    src, dst, relay = kv.source(p, LARGE), kv.poisoned(d, LARGE), fleet.relay(d.address)
    link = p.link(relay.address, transport="tcp")
    p.push(link, src.region([]), dst.remote([])).result(WAIT_S)
    relay.pause(after=1 << 16)
    with withheld(relay, Write) as reached:
        push = p.push(link, src.region(range(64)), dst.remote(range(64)), timeout_s=100)
        reached()
        dst.cache.free().result(WAIT_S)
        if order == "given up, then refused":
            push.cancel()
            time.sleep(0.1)
    until(lambda: links(d, "in")[0]["transfers"]["failed"] or push.done())
    push.cancel()
    with pytest.raises(kvlink.CancelledError):
        push.result(10)
    dst.verify()
