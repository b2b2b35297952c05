import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvlink
from tests.support import kv
from tests.support.kv import LARGE
from tests.support.nodes import MODES, WAIT_S, links, until

EVERY = (range(64),)


@pytest.fixture
def stalled(pair, verb, fleet):
    """A transfer that has stopped half way, with its relay and its caches."""
    transfer, relay, src, dst = pair.start_paused(verb, fleet, after=1 << 20)
    relay.wait_stalled()
    return transfer, relay, src, dst


def test_peers_see_each_others_name_and_role(pair):
    assert pair.to_p() == kvlink.Link(pair.p.address, "p", "prefill", "tcp")
    checked = pair.d.check(pair.p.address)
    assert (checked.name, checked.role, checked.transport) == ("p", "prefill", "tcp")
    assert 0 < checked.seconds < WAIT_S
    [seen] = links(pair.p, "in")
    assert (seen["name"], seen["role"], seen["state"]) == ("d", "decode", "up")


def test_the_default_role_is_mixed(fleet):
    peer = fleet.node()
    link = fleet.node().link(peer.address)
    assert (link.name, link.role) == (socket.gethostname(), "mixed")


@pytest.mark.parametrize("transport", ["tcp", "local"])
def test_the_two_modes_run_the_same_daemon_and_talk_to_each_other(fleet, transport):
    nodes = [fleet.node(mode, small_bytes=0) for mode in MODES]
    assert nodes[0].status().keys() == nodes[1].status().keys()
    for p, d in (nodes, nodes[::-1]):
        src, dst = kv.source(p), kv.poisoned(d)
        link = d.link(p.address, transport=transport)
        d.pull(link, src.remote([4, 2]), dst.region([0, 9])).result(WAIT_S)
        dst.receives(src, [4, 2], [0, 9])
        dst.verify()


def test_linking_is_idempotent_from_any_thread_and_in_any_spelling(pair):
    spellings = [pair.p.address, f"tcp://{pair.p.address}", f" {pair.p.address}\n"] * 4
    with ThreadPoolExecutor(12) as pool:
        assert len(set(pool.map(pair.d.link, spellings))) == 1
    assert len(links(pair.d)) == len(links(pair.p, "in")) == 1


def test_an_address_is_linked_on_demand(pair):
    src, dst = pair.source(), pair.poisoned()
    pair.d.pull(pair.p.address, src.remote([1]), dst.region([2])).result(WAIT_S)
    assert [link["address"] for link in links(pair.d)] == [pair.p.address]


def test_unlink_empties_both_tables_and_a_new_link_works(pair):
    pair.d.unlink(pair.to_p())
    assert not links(pair.d)
    until(lambda: not links(pair.p, "in"), "the peer to notice")
    assert pair.d.check(pair.to_p()).name == "p"


def test_unlink_waits_for_running_transfers(pair, verb, stalled):
    transfer, relay, src, dst = stalled
    with ThreadPoolExecutor(1) as pool:
        unlinked = pool.submit(pair.asker(verb).unlink, relay.address)
        time.sleep(0.1)
        waited = not unlinked.done()
        relay.resume()
        unlinked.result(WAIT_S)
    assert waited and transfer.done() and not links(pair.asker(verb))
    assert transfer.result().nbytes == dst.receives(src, *EVERY, *EVERY)
    dst.verify()


def test_an_unlink_that_times_out_cancels_nothing(pair, verb, stalled):
    transfer, relay, src, _ = stalled
    with pytest.raises(kvlink.DeadlineError):
        pair.asker(verb).unlink(relay.address, timeout_s=0.05)
    relay.resume()
    assert transfer.result(WAIT_S).nbytes == src.nbytes


def test_a_forced_unlink_cancels_running_transfers(pair, verb, stalled):
    transfer, relay, _, _ = stalled
    pair.asker(verb).unlink(relay.address, force=True)
    assert transfer.done() and not links(pair.asker(verb))
    with pytest.raises(kvlink.CancelledError, match="unlink"):
        transfer.result()
    relay.resume()


def test_one_daemon_serves_many_links_in_both_directions_at_once(pair, fleet):
    hub, peers = pair.d, [fleet.node() for _ in range(12)]
    given, taken = kv.source(hub), kv.poisoned(hub)
    caches = [(kv.source(peer), kv.poisoned(peer)) for peer in peers]
    transfers = []
    for block, (peer, (src, dst)) in enumerate(zip(peers, caches, strict=True)):
        transfers += [
            hub.pull(peer.address, src.remote([3]), taken.region([block])),
            hub.push(peer.address, given.region([block]), dst.remote([0])),
            peer.pull(hub.address, given.remote([5]), dst.region([1])),
        ]
        taken.receives(src, [3], [block])
        dst.receives(given, [block, 5], [0, 1])
    for transfer in transfers:
        transfer.result(WAIT_S)
    for cache in (taken, *(dst for _, dst in caches)):
        cache.verify()
    assert len(links(hub)) == len(links(hub, "in")) == 12


def test_every_connection_dials_the_address_that_was_given(pair, verb, fleet):
    relay, src, dst = (
        fleet.relay(pair.server(verb).address),
        pair.source(LARGE),
        pair.poisoned(LARGE),
    )
    result = pair.move(verb, src, EVERY, dst, EVERY, via=relay)
    [link] = links(pair.asker(verb))
    assert link["address"] == relay.address and relay.carried > result.nbytes
    until(lambda: relay.connections == len(links(pair.asker(verb))[0]["entities"]) > 1)
    dst.receives(src, *EVERY, *EVERY)
    dst.verify()


def test_a_link_counts_its_transfers_bytes_and_times(pair, verb):
    src, dst = pair.source(), pair.poisoned()
    results = [pair.move(verb, src, (range(n),), dst, (range(n),)) for n in (1, 5, 12)]
    with pytest.raises(kvlink.InvalidRequestError):
        pair.move(verb, src, ([12],), dst, ([12],))
    found, seconds = links(pair.asker(verb))[0]["transfers"], [r.seconds for r in results]
    assert (found["count"], found["failed"]) == (3, 1)
    assert found["bytes"] == sum(result.nbytes for result in results)
    wanted = min(seconds), sum(seconds) / 3, max(seconds)
    assert (found["min_s"], found["mean_s"], found["max_s"]) == pytest.approx(wanted)


def test_a_restarted_peer_is_linked_again_and_its_old_ids_are_refused(fleet):
    p, d = fleet.node(), fleet.node()
    old, dst = kv.source(p), kv.poisoned(d)
    d.pull(p.address, old.remote([1]), dst.region([0])).result(WAIT_S)
    dst.receives(old, [1], [0])
    p.close()
    until(lambda: all(link["state"] != "up" for link in links(d)), "the link to go down")
    new = kv.source(fleet.node(listen=p.address))
    with pytest.raises(kvlink.NotFoundError, match=f"no cache {old.cache.id}"):
        d.pull(p.address, old.remote([2]), dst.region([1])).result(WAIT_S)
    d.pull(p.address, new.remote([3]), dst.region([2])).result(WAIT_S)
    dst.receives(new, [3], [2])
    dst.verify()


@pytest.mark.parametrize(("ours", "theirs"), [("a", "b"), (None, "b"), ("a", None)])
def test_a_link_needs_the_same_secret_at_both_ends(fleet, ours, theirs):
    peer = fleet.node(secret=theirs)
    with pytest.raises(kvlink.AuthError, match="secret"):
        fleet.node(secret=ours).link(peer.address)
    assert fleet.node(secret=theirs).link(peer.address).address == peer.address
