"""The real entities, leases and cache manager, on seeded schedules and a fake clock."""

import collections
import contextlib
import logging

import pytest

from kvlink.cache.holds import Held
from kvlink.cache.key_table import Keys
from kvlink.cache.keys import Key
from kvlink.entity import send
from kvlink.entity.entity import Asker
from kvlink.entity.table import WORK
from kvlink.errors import LinkError
from kvlink.fsm.entity import Event, State
from kvlink.link import access
from kvlink.transfer.operation import Operation
from kvlink.wire.peer import Confirm
from tests.simulation.engine import Broken
from tests.simulation.world import World
from tests.support.tiers import tiered

ACTIONS = 200


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "kvlink")


@pytest.mark.slow
def test_the_invariants_hold_and_every_outcome_is_reached(caplog):
    seen = sum((World(seed).run(ACTIONS).seen for seed in range(12)), collections.Counter())
    wanted = {f"Publish {how}" for how in ("pulled", "released", "expired")} | {"restart"}
    for kind in ("Pull", "Push", "Expect"):
        wanted |= {
            f"{kind} {how}" for how in ("ok", "CancelledError", "DeadlineError", "LinkError")
        }
    wanted |= {"Pull BusyError", "Abort ok", "Save ok", "Save LinkError", "hit"}
    assert not wanted - set(seen)
    assert not caplog.records


@pytest.mark.parametrize("seed", tiered(range(12, 200), quick=2, slow=16))
def test_the_invariants_hold_on_many_more_seeds(seed, caplog):
    assert World(seed).run(ACTIONS).seen["Pull ok"]
    assert not caplog.records


def test_a_seed_replays_exactly():
    assert World(3).run(60).trace == World(3).run(60).trace != World(4).run(60).trace


def lease_ignores_its_readers(patch):
    patch.setattr(Held, "revoke_all", lambda held, reason: None)
    patch.setattr(Key, "when_unheld", lambda key, end: end())


def reader_skips_the_confirmation(patch):
    def trusting(entity):
        if not entity.job.pushes and isinstance(entity, Asker):
            entity.message = Confirm(entity.digest)
            entity.channel.interrupt(LinkError("not needed any more"))
            return Event.Confirm
        return entity.receive()

    def landed(entity):
        with contextlib.suppress(LinkError):
            send.landed(entity)
        return Event.Landed

    patch.setitem(WORK, State.SendLanded, landed)
    patch.setitem(WORK, State.ReceiveConfirm, trusting)


def transfer_ends_before_its_workers(patch):
    patch.setattr(Operation, "busy", lambda operation: False)


def failed_stripe_keeps_its_hold(patch):
    patch.setattr(access._Access, "failed", lambda job, error, broken: None)


def lease_never_expires(patch):
    patch.setattr(Keys, "_expire", lambda keys, key: None)


@pytest.mark.slow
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
