"""Blocks that go to a new request never meet the bytes of an old one."""

import time

import pytest

import kvlink
from kvlink.wire.peer import Confirm, Data, Write
from tests.support import kv
from tests.support.kv import LARGE
from tests.support.nodes import WAIT_S, assert_settles, until
from tests.support.phases import withheld

SKEWED = """
import sys, time
for name in ("time", "monotonic"):
    setattr(time, name, lambda real=getattr(time, name): real() + 10_000)
from kvlink.cli import main
sys.exit(main())
"""


@pytest.mark.parametrize("ending", ["expired", "released"])
def test_a_pull_that_outlasts_its_lease_gets_the_old_bytes_or_an_error(any_pair, fleet, ending):
    pair, relay = any_pair, fleet.relay(any_pair.p.address)
    spec = LARGE if pair.transport == "tcp" else kv.PAGED  # more than the sockets hold
    src, dst, link, blocks = pair.source(spec), pair.poisoned(spec), pair.to_p(relay), spec.blocks
    dst.receives(src, range(blocks), range(blocks))
    lease = pair.p.publish("k", src.region(range(blocks)), ttl_s=1 if ending == "expired" else 60)
    with withheld(relay, Data) as reached:
        pull = pair.d.pull(link, "k", dst.region(range(blocks)))
        reached()
        if ending == "released":
            pair.p.release("k")
        assert lease.result(WAIT_S) == ending
        src.fill()
    try:
        pull.result(WAIT_S)
    except (kvlink.NotFoundError, kvlink.LinkError):
        return
    dst.verify()


@pytest.mark.parametrize("phase", [Write, Confirm], ids=lambda kind: kind.__name__)
def test_a_paused_push_spares_blocks_that_were_cancelled_and_refilled(any_pair, fleet, phase):
    pair, relay = any_pair, fleet.relay(any_pair.d.address)
    src, dst, link = pair.source(), pair.poisoned(), pair.to_d(relay)
    expect = pair.d.expect("k", dst.region(range(12)))
    with withheld(relay, phase) as reached:
        push = pair.p.push(link, src.region(range(12)), "k")
        reached()
        expect.cancel()
        with pytest.raises(kvlink.CancelledError):
            expect.result(WAIT_S)
        dst.fill()
    with pytest.raises((kvlink.NotFoundError, kvlink.LinkError)):
        push.result(WAIT_S)
    assert_settles(pair.d)
    dst.verify()


def test_a_lease_lasts_its_time_though_the_clocks_differ(fleet):
    where = "--listen", "127.0.0.1:0", "--control", f"ipc://{fleet.folder()}/control"
    served = fleet.python("-c", SKEWED, "serve", "--json", *where)
    vars(served).update(served.said())
    ahead, behind = fleet.connect(served), fleet.node()
    for p, d in ((ahead, behind), (behind, ahead)):
        src, dst, link = kv.source(p), kv.poisoned(d), d.link(p.address)
        lease = p.publish("k", src.region([1]), ttl_s=1)
        assert 0 < d.stat("k", link).expires_s <= 1
        renewed = time.monotonic()
        d.renew("k", link).result(WAIT_S)
        d.pull(link, "k", dst.region([2]), consume=False).result(WAIT_S)
        assert lease.result(5) == "expired"
        assert time.monotonic() - renewed >= 1
        dst.receives(src, [1], [2])
        dst.verify()


@pytest.mark.parametrize("way", ["tcp", "local"])
def test_a_queued_push_whose_source_is_freed_sends_the_right_bytes(make_pair, fleet, way):
    pair = make_pair(way)
    relay, first, src = fleet.relay(pair.d.address), pair.source(), pair.source()
    dst, link = pair.poisoned(), pair.to_d(relay)
    with withheld(relay, Write) as reached:
        ahead = [pair.p.push(link, first.region([n]), dst.remote([n])) for n in range(8)]
        reached()
        push = pair.p.push(link, src.region([1]), dst.remote([9]))
        freed = src.cache.free()
        until(lambda: any(cache["freed"] for cache in pair.p.status()["caches"]))
        assert not freed.done()
    for handle in (*ahead, push, freed):
        handle.result(WAIT_S)
    dst.receives(first, range(8), range(8))
    dst.receives(src, [1], [9])
    dst.verify()
