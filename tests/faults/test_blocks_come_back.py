"""However a request ends, it ends once and its blocks are free."""

import itertools
import time

import pytest

import kvlink
from kvlink.wire.peer import Confirm
from tests.support import kv
from tests.support.nodes import WAIT_S, assert_settles, keys, until
from tests.support.phases import withheld


def test_cancelled_expects_end_once_though_their_pusher_is_killed(any_pair, fleet):
    d, dst, served = any_pair.d, any_pair.poisoned(kv.PAGED.but(blocks=20)), fleet.serve()
    p, ended = fleet.connect(served), []
    src, link = kv.source(p), p.link(d.address, transport=any_pair.transport)
    expects = [d.expect(f"k{n}", dst.region([n])) for n in range(20)]
    for n, expect in enumerate(expects):
        expect.add_done_callback(lambda _, n=n: ended.append(n))
        p.push(link, src.region([0]), f"k{n}", layered=True).layer_ready(0)
    for expect in expects:
        expect.layer(0).result(WAIT_S)
    for expect in expects[:10]:
        expect.cancel()
    served.kill()
    for expect in expects[10:]:
        expect.cancel()
    for expect in expects:
        with pytest.raises((kvlink.CancelledError, kvlink.LinkError)):
            expect.result(WAIT_S)
    assert_settles(d)
    until(lambda: len(ended) >= 20)
    assert sorted(ended) == list(range(20))
    dst.receives(src, [0] * 20, range(20), layers=[0])
    dst.verify()


def test_a_cache_whose_every_block_is_published_empties_with_no_traffic(pair):
    src, started = pair.source(), time.monotonic()
    leases = [pair.p.publish(f"k{n}", src.region([n]), ttl_s=0.3) for n in range(src.spec.blocks)]
    assert leases[0].result(WAIT_S) == "expired"
    assert time.monotonic() - started >= 0.3
    assert {lease.result(5) for lease in leases} == {"expired"}
    assert pair.p.status()["caches"][0]["holds"] == 0


def test_finish_cancel_expiry_and_release_in_any_order_end_a_lease_once(any_pair):
    p, d, link = any_pair.p, any_pair.d, any_pair.to_p()
    src, dst, ended = any_pair.source(), any_pair.poisoned(), []
    outcomes = {"pull": "pulled", "cancel": "released", "release": "released", "wait": "expired"}
    orders = list(itertools.permutations(outcomes))
    leases = [
        p.publish(str(order), src.region([1]), ttl_s=0.1 if order[0] == "wait" else 60)
        for order in orders
    ]
    for order, lease in zip(orders, leases, strict=True):
        lease.add_done_callback(lambda _, order=order: ended.append(order))
        for step in order:
            if step == "cancel":
                lease.cancel()
            elif step == "release":
                d.release(str(order), link).result(WAIT_S)
            elif step == "pull" and order[0] == "pull":
                d.pull(link, str(order), dst.region([2])).result(WAIT_S)
            elif step == "pull":
                with pytest.raises(kvlink.NotFoundError):
                    d.pull(link, str(order), dst.region([3])).result(WAIT_S)
            assert lease.result(WAIT_S) == outcomes[order[0]]
    until(lambda: len(ended) >= len(orders))
    assert sorted(ended) == sorted(orders)
    dst.receives(src, [1], [2])
    dst.verify()


def test_a_reader_that_dies_in_mid_pull_leaves_the_key_for_another(any_pair, fleet):
    p, src, relay = any_pair.p, any_pair.source(), fleet.relay(any_pair.p.address)
    lease, doomed = p.publish("k", src.region([1])), fleet.node()
    link = doomed.link(relay.address, transport=any_pair.transport)
    with withheld(relay, Confirm) as reached:
        doomed.pull(link, "k", kv.poisoned(doomed).region([0]))
        reached()
        relay.cut()
        doomed.close()
    assert keys(p) == ["k"]
    dst = any_pair.poisoned()
    any_pair.d.pull(any_pair.to_p(), "k", dst.region([2])).result(WAIT_S)
    assert lease.result(WAIT_S) == "pulled"
    dst.receives(src, [1], [2])
    dst.verify()
