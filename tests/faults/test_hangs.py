"""Nothing waits for ever: not on a silent peer, a dead one, a full buffer or a crowd."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvlink
from kvlink.wire import peer as protocol
from tests.support import kv
from tests.support.nodes import WAIT_S, links, until
from tests.support.phases import at

GREETING = ["Hello", "Challenge", "Proof", "Welcome", "Choose", "Chosen"]
PHASES = {
    "pull": [*GREETING, "Fetch", "Described", "Read", "Data", "Confirm"],
    "push": [*GREETING, "Describe", "Described", "Write", "Confirm", "Landed"],
}


def test_silence_in_any_phase_is_a_deadline_error_and_drops_the_holds(any_pair, fleet, verb):
    pair, asker, server = any_pair, any_pair.asker(verb), any_pair.server(verb)
    src, dst, transfers, relays, keys = pair.source(), pair.poisoned(), [], [], []
    at_once = verb == "pull" and (pair.transport, pair.path) == ("local", "socket")  # it is small
    for block, phase in enumerate(PHASES[verb]):
        if at_once and phase in ("Described", "Read"):
            continue
        relays.append(relay := fleet.relay(server.address))
        peer = relay.address
        if phase not in GREETING:
            peer = asker.link(peer, transport=pair.transport)
        at(relay, getattr(protocol, phase), relay.pause)
        # Keys outlast their transfers, because a paused relay still passes on a hang-up.
        if verb == "pull":
            keys.append(server.publish(phase, src.region([block]), ttl_s=2.5))
            transfers.append(asker.pull(peer, phase, dst.region([block]), timeout_s=1.5))
        else:
            keys.append(server.expect(phase, dst.region([block]), timeout_s=2.5))
            transfers.append(asker.push(peer, src.region([block]), phase, timeout_s=1.5))
        relay.wait_stalled()
    for transfer in transfers:
        with pytest.raises(kvlink.DeadlineError):
            transfer.result(WAIT_S)
    until(lambda: all(key.done() for key in keys), "the keys to end")
    for node in (asker, server):
        until(lambda node=node: not node.status()["caches"][0]["holds"], "the holds to drop")
    for relay in relays:
        relay.corrupt(None)
        relay.resume()


@pytest.mark.slow
def test_5000_transfers_to_a_killed_peer_all_end_and_close_returns(fleet, mode):
    served, d = fleet.serve(), fleet.node(mode)
    dst, link = kv.poisoned(d), d.link(served.address)
    served.kill()
    served.wait()
    pulls = [d.pull(link, f"k{n}", dst.region([n % 12])) for n in range(5000)]
    for pull in pulls:
        with pytest.raises((kvlink.LinkError, kvlink.BusyError)):
            pull.result(WAIT_S)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(d.close).result(WAIT_S)
    dst.verify()


@pytest.mark.parametrize("transport", ["tcp", "local"])
def test_pushes_of_6_6_and_9_blocks_share_a_staging_of_8(fleet, mode, transport):
    spec = kv.PAGED.but(layers=1, blocks=21, dim=32)  # 4 KiB a block
    settings = {"max_staging_bytes": 8 << 12, "small_bytes": 0}
    p, d = fleet.node(**settings), fleet.node(mode, **settings)
    src, dst = kv.source(p, spec), kv.poisoned(d, spec.but(order="kv block head dim token"))
    link, parts = p.link(d.address, transport=transport), (range(6), range(6, 12), range(12, 21))
    for push in [p.push(link, src.region(part), dst.remote(part)) for part in parts]:
        push.result(WAIT_S)
    assert 0 < d.status()["staging_bytes"] <= 8 << 12
    dst.receives(src, range(21), range(21))
    dst.verify()


def test_a_reader_that_renews_for_five_lease_periods_can_still_pull(pair):
    src, dst, link = pair.source(), pair.poisoned(), pair.to_p()
    lease, due = pair.p.publish("k", src.region([1]), ttl_s=0.5), time.monotonic() + 2.5
    while time.monotonic() < due:
        pair.d.renew("k", link).result(WAIT_S)
        time.sleep(0.03)
    pair.d.pull(link, "k", dst.region([2])).result(WAIT_S)
    assert lease.result(WAIT_S) == "pulled"
    dst.receives(src, [1], [2])
    dst.verify()


@pytest.mark.slow
def test_64_peers_that_link_at_once_from_10_threads_each_get_one_link_each(fleet, mode):
    hub, peers = fleet.node(mode), [fleet.node(name=f"peer{n}") for n in range(64)]
    with ThreadPoolExecutor(640) as pool:
        made = set(pool.map(lambda peer: peer.link(hub.address, timeout_s=60), peers * 10))
    assert len(made) == 1
    assert sorted(link["name"] for link in links(hub, "in")) == sorted(
        f"peer{n}" for n in range(64)
    )
    assert all(len(links(peer)) == 1 for peer in peers)
