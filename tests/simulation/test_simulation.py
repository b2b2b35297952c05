"""The real entities, leases and cache manager, on seeded schedules and a fake clock."""

import collections
import logging

import pytest

from kvlink.cache.holds import Held
from kvlink.cache.keys import Key, Keys
from kvlink.entity import flow, serving
from kvlink.entity.operation import Operation
from tests.simulation.engine import Broken
from tests.simulation.world import World

ACTIONS = 200


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "kvlink")


def test_the_invariants_hold_and_every_outcome_is_reached(caplog):
    seen = sum((World(seed).run(ACTIONS).seen for seed in range(12)), collections.Counter())
    wanted = {f"Publish {how}" for how in ("pulled", "released", "expired")} | {"restart"}
    for kind in ("Pull", "Push", "Expect"):
        wanted |= {
            f"{kind} {how}" for how in ("ok", "CancelledError", "DeadlineError", "LinkError")
        }
    assert not wanted - set(seen)
    assert not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12, 200))
def test_the_invariants_hold_on_many_more_seeds(seed, caplog):
    assert World(seed).run(ACTIONS).seen["Pull ok"]
    assert not caplog.records


def test_a_seed_replays_exactly():
    assert World(3).run(60).trace == World(3).run(60).trace != World(4).run(60).trace


def lease_ignores_its_readers(patch):
    patch.setattr(Held, "revoke_all", lambda held, reason: None)
    patch.setattr(Key, "when_unheld", lambda key, end: end())


def reader_skips_the_confirmation(patch):
    take = flow.take

    def trusting(entity, peer, runs, data, check):
        if data.offer is None:
            return take(entity, peer, runs, data, check)
        path, _ = peer.route.receive(data.offer, runs, entity.channel, check)
        entity.channel.interrupt(flow.LinkError("not needed any more"))
        return path

    patch.setattr(flow, "take", trusting)


def transfer_ends_before_its_workers(patch):
    patch.setattr(Operation, "busy", lambda operation: False)


def failed_stripe_keeps_its_hold(patch):
    patch.setattr(serving._Access, "_failed", lambda access, error: None)


def lease_never_expires(patch):
    patch.setattr(Keys, "_expire", lambda keys, key: None)


@pytest.mark.parametrize(
    ("invariant", "fault"),
    [
        (2, lease_ignores_its_readers),
        (2, reader_skips_the_confirmation),
        (3, transfer_ends_before_its_workers),
        (4, failed_stripe_keeps_its_hold),
        (4, lease_never_expires),
    ],
)
def test_an_invariant_broken_on_purpose_is_caught(monkeypatch, invariant, fault):
    """Run with -s to see how soon."""
    fault(monkeypatch)
    steps = 0
    for seed in range(100):
        world = World(seed)
        try:
            world.run(ACTIONS)
        except Broken as broken:
            if broken.invariant == invariant:
                print(f"{fault.__name__}: seed {seed}, after {steps + world.steps} steps")
                return
        steps += world.steps
    pytest.fail(f"invariant {invariant} was broken, and no schedule noticed")
