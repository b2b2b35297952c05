"""A small pull by key takes one round trip, and its lease ends as if it had waited."""

import re

import pytest

import kvlink
from kvlink.wire import peer as wire
from tests.support import kv
from tests.support.nodes import WAIT_S, keys

KINDS = {kind.__struct_config__.tag: kind.__name__ for kind in wire.Message.__subclasses__()}


@pytest.fixture
def pair(make_pair):
    return make_pair("small")


@pytest.mark.parametrize("regions", [1, 3])
def test_one_request_brings_the_kv_of_every_region(pair, fleet, regions):
    relay, src, dst, said = fleet.relay(pair.p.address), pair.source(), pair.poisoned(), []

    def note(chunk, inbound):
        tags = re.findall(b"KVLK....[\x90-\x9f](.)", chunk, re.DOTALL)
        said.extend((inbound, KINDS[tag[0]]) for tag in tags)
        return chunk

    link, blocks = pair.to_p(relay), [[2 * at + 1, 2 * at] for at in range(regions)]
    lease = pair.p.publish("k", [src.region(some, 13) for some in blocks], meta=b"token")
    relay.corrupt(note)
    result = pair.d.pull(link, "k", [dst.region(some[::-1]) for some in blocks]).result(WAIT_S)
    assert (result.meta, result.tokens, lease.result(WAIT_S)) == (b"token", 13, "pulled")
    assert said == [(True, "Fetch"), (False, "Fetched"), (False, "Confirm")]
    assert result.nbytes == sum(dst.receives(src, some, some[::-1], 13) for some in blocks)
    dst.verify()


def test_a_key_can_be_published_again_the_moment_that_its_pull_ends(pair):
    src, dst, link = pair.source(), pair.poisoned(), pair.to_p()
    leases = []
    for _ in range(200):
        leases.append(pair.p.publish("k", src.region([1])))
        pair.d.pull(link, "k", dst.region([2])).result(WAIT_S)
    assert keys(pair.p) == []
    assert {lease.result(WAIT_S) for lease in leases} == {"pulled"}


@pytest.mark.parametrize("leave", ["close", "unlink"])
def test_a_puller_that_leaves_at_once_has_still_consumed_the_key(fleet, leave):
    p = fleet.node()
    src = kv.source(p)
    for _ in range(10):
        lease, d = p.publish("k", src.region([1]), ttl_s=2 * WAIT_S), fleet.node()
        d.pull(p.address, "k", kv.poisoned(d).region([2])).result(WAIT_S)
        d.close() if leave == "close" else d.unlink(p.address)
        assert lease.result(WAIT_S) == "pulled"


def test_a_pull_can_wait_for_its_key(any_pair):
    pair = any_pair
    src, dst = pair.source(), pair.poisoned()
    pull = pair.d.pull(pair.to_p(), "k", dst.region([2]), wait=True)
    with pytest.raises(TimeoutError):
        pull.result(0.05)
    lease = pair.p.publish("k", src.region([1]))
    assert pull.result(WAIT_S).nbytes == dst.receives(src, [1], [2])
    assert lease.result(WAIT_S) == "pulled"
    dst.verify()
    with pytest.raises(kvlink.DeadlineError, match="has not published key 'k'"):
        pair.d.pull(pair.to_p(), "k", dst.region([2]), wait=True, timeout_s=0.2).result(WAIT_S)
