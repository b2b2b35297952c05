"""Connections and tables do not grow with use."""

import pytest

from tests.support import kv
from tests.support.nodes import WAIT_S, links, until


@pytest.mark.full  # beside other tests, the round trip looks long and the pools rightly grow
def test_5000_small_transfers_use_only_the_pools_connections(any_pair, fleet):
    pair, spec, relay = any_pair, kv.PAGED.but(layers=1, dim=4), fleet.relay(any_pair.p.address)
    src, dst, link = pair.source(spec), pair.poisoned(spec), pair.to_p(relay)
    for _ in range(5):
        regions = [(src.remote([n % 12], 1), dst.region([n % 12], 1)) for n in range(1000)]
        for pull in [pair.d.pull(link, *both) for both in regions]:
            pull.result(60)
    assert relay.connections <= 1 + 2 * 8  # the pulse, and two lanes
    for block in range(12):
        dst.receives(src, [block], [block], 1)
    dst.verify()


@pytest.mark.slow
def test_200_peers_that_vanish_without_a_word_leave_the_table(fleet, mode):
    hub, crowd = fleet.node(mode, peer_timeout_s=2), fleet.node(peer_timeout_s=2)
    relays = [fleet.relay(hub.address) for _ in range(200)]  # an address each, so a link each
    for relay in relays:
        crowd.link(relay.address, timeout_s=WAIT_S)
    until(lambda: len(links(hub, "in")) == 200, "every link")
    for relay in relays:
        relay.pause()
    crowd.close()
    until(lambda: not hub.status()["links"], "the table to empty")
