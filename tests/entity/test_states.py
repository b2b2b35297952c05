"""The table of entities, and the state machine that drives them."""

import collections
import re
import time

import pytest

from kvlink.entity.entity import Entity
from kvlink.fsm import machine
from tests.support.kv import LARGE
from tests.support.nodes import WAIT_S, assert_settles, links, until

EVERY = (range(64),)


@pytest.fixture
def moves(monkeypatch):
    """The states that triggers of `transitions` have put each entity in."""
    seen, trigger = collections.defaultdict(list), machine._Trigger.trigger

    def watched(event, entity):
        moved = trigger(event, entity)
        if isinstance(entity, Entity) and seen[entity][-1:] != [entity.state.group]:
            seen[entity].append(entity.state.group)
        return moved

    monkeypatch.setattr(machine._Trigger, "trigger", watched)
    return seen


def states(node, direction):
    found = links(node, direction)
    return {e["state"] for link in found for e in link["entities"] if not e["pulse"]}


@pytest.mark.parametrize("mode", ["embedded"])
def test_transitions_drives_both_ends_from_idle_to_destroy(moves, pair, verb):
    pair.move(verb, pair.source(), ([1],), pair.poisoned(), ([2],))
    pair.asker(verb).unlink(pair.server(verb).address)
    until(lambda: not links(pair.server(verb), "in"), "the peer to notice")
    until(lambda: all(path[-1] == "Destroy" for path in list(moves.values())), "Destroy")
    paths = [" ".join(path) for path in list(moves.values())]
    asking = [path for path in paths if path.startswith("Idle Send Receive")]
    serving = [path for path in paths if re.match("Init Idle Probe (Send|Receive)", path)]
    assert asking and len(asking) == len(serving)
    assert not links(pair.asker(verb))


def test_status_shows_entities_at_work_and_then_idle(pair, verb, fleet):
    transfer, relay, *_ = pair.start_paused(verb, fleet, after=1 << 16)
    relay.wait_stalled()
    side = {pair.asker(verb): "out", pair.server(verb): "in"}
    until(lambda: "Receive" in states(pair.d, side[pair.d]), "the receiver to be in Receive")
    assert pair.asker(verb).status()["running"] == 1
    assert [cache["holds"] > 0 for cache in pair.d.status()["caches"]] == [True]
    relay.resume()
    transfer.result(WAIT_S)
    for node, direction in side.items():
        assert_settles(node)
        assert states(node, direction) == {"Idle"}


def test_more_requests_queue_and_the_pool_stays_small(make_pair, fleet):
    pair = make_pair("small", connections=2)
    pair.transport = "tcp"
    relay, src, dst = fleet.relay(pair.p.address), pair.source(), pair.poisoned()
    pair.move("pull", src, ([0],), dst, ([0],), via=relay)
    link = pair.to_p(relay)
    relay.pause()
    transfers = [pair.d.pull(link, src.remote([i % 12]), dst.region([i % 12])) for i in range(200)]
    until(lambda: links(pair.d)[0]["queued"], "a queue")
    relay.resume()
    for transfer in transfers:
        transfer.result(WAIT_S)
    assert relay.connections <= 1 + 3 * 2  # the pulse, and each of three kinds of work
    dst.receives(src, range(12), range(12))
    dst.verify()


def test_checks_renewals_and_releases_do_not_queue_behind_kv(make_pair, fleet):
    pair = make_pair(connections=1)
    relay, src, dst = fleet.relay(pair.p.address), pair.source(LARGE), pair.poisoned(LARGE)
    lease, link = pair.p.publish("other", src.region([0])), pair.to_p(relay)
    relay.pause(after=1 << 16)
    transfers = [pair.start("pull", src, EVERY, dst, EVERY, via=relay) for _ in range(3)]
    relay.wait_stalled()
    assert pair.d.check(link).name == "p"
    assert pair.d.stat("other", link).tokens == 16
    pair.d.renew("other", link).result(WAIT_S)
    pair.d.release("other", link).result(WAIT_S)
    assert lease.result(WAIT_S) == "released"
    assert not any(transfer.done() for transfer in transfers)
    relay.resume()
    for transfer in transfers:
        transfer.result(WAIT_S)


@pytest.mark.parametrize("mode", ["embedded"])
def test_an_idle_link_outlasts_the_peer_timeout(make_pair, fleet):
    pair = make_pair(peer_timeout_s=0.6)
    relay = fleet.relay(pair.p.address)
    pair.to_p(relay)
    opened = relay.connections
    time.sleep(1.5)
    assert ([link["state"] for link in links(pair.d)], relay.connections) == (["up"], opened)
