"""An engine sleeps, or loads new weights, while its peers go on asking."""

import pytest

import kvlink
from kvlink.wire.peer import Data
from tests.support import kv
from tests.support.nodes import WAIT_S, links
from tests.support.phases import withheld


def test_a_cache_freed_under_a_pull_is_refused_and_its_successor_works(any_pair, fleet):
    pair, relay = any_pair, fleet.relay(any_pair.p.address)
    old, dst, link = pair.source(), pair.poisoned(), pair.to_p(relay)
    pulse = links(pair.d)[0]["entities"][0]
    with withheld(relay, Data) as reached:
        pull = pair.d.pull(link, old.remote([1], 1), dst.region([0], 1))
        reached()
        freed, new = old.cache.free(), pair.source()
    try:
        pull.result(WAIT_S)
        dst.receives(old, [1], [0], 1)
    except kvlink.NotFoundError:  # a later stripe came after the free
        dst.poison()
    freed.result(WAIT_S)
    with pytest.raises(kvlink.NotFoundError, match=f"no cache {old.cache.id}"):
        pair.d.pull(link, old.remote([2]), dst.region([2])).result(WAIT_S)
    pair.d.pull(link, new.remote([3]), dst.region([3])).result(WAIT_S)
    assert pulse in links(pair.d)[0]["entities"]
    dst.receives(new, [3], [3])
    dst.verify()


def test_a_key_of_old_weights_is_refused_naming_both_tags(any_pair):
    src, dst = any_pair.source(kv.PAGED.but(tag="v1")), any_pair.poisoned(kv.PAGED.but(tag="v2"))
    lease = any_pair.p.publish("k", src.region([1]))
    with pytest.raises(kvlink.IncompatibleError, match=r"'v1'.*'v2'"):
        any_pair.d.pull(any_pair.to_p(), "k", dst.region([2])).result(WAIT_S)
    dst.verify()
    lease.cancel()
