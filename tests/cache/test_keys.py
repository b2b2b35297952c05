import itertools
import math

import pytest

from kvlink.cache import plan as plans
from kvlink.cache.keys import Expect, Lease
from kvlink.errors import (
    CancelledError,
    DeadlineError,
    InvalidRequestError,
    NotFoundError,
)
from kvlink.types import Shard
from kvlink.wire import control
from kvlink.wire.peer import Consume
from tests.support.kv import PAGED, Spec
from tests.support.offline import Offline, named


class World(Offline):
    def __init__(self):
        super().__init__()
        self.kv, self.ended = self.add(), []

    def key(self, kind, *region, name="k", kv=None, keep=False, meta=b"", **fields):
        regions = [self.region(kv or self.kv, *region or ([4, 2, 7],))]
        publish = control.Publish(name, (), 10.0, keep, meta, gated=False)
        call = publish if kind is Lease else control.Expect(name, (), 10.0, gated=False)
        key = kind(regions, call, self.time)
        vars(key).update(fields)
        self.keys.add(key)
        key.ended.then(lambda: self.ended.append(key.outcome))
        return key

    def consume(self, key, group=(1, 1), rank=(0, 0)):
        self.keys.consume(Consume(key.name, key.serial, group, rank))

    def plan(self, key, tokens=None, *, spec=PAGED, layers=None, to=None):
        """What a sender plans from the expect as it is now."""
        into = self.keys.region(key, 0, named(key.name, tokens=to)).extent
        plan = plans.share(self.extent(spec, [0, 1, 2, 3], tokens, layers), into, True)
        return plan.moves[0].dst, plan.dst_tokens if to is None else None

    def push(self, key, planned):
        key.claim(0, *planned)
        key.coverage.land(planned[0])
        self.keys.changed(key)

    def assert_clean(self):
        assert not self.keys.live and not self.keys.unended and not self.kv.cache.holds
        assert self.timers.next_due() == math.inf


@pytest.fixture
def world():
    return World()


def test_a_lease_expires_on_time_with_no_traffic(world):
    world.key(Lease)
    world.jump(9.9)
    assert not world.ended
    world.jump(0.2)
    assert world.ended == ["expired"]
    world.assert_clean()


def test_a_walk_over_keys_skips_those_that_end_or_come_meanwhile(world):
    first, second, third = (world.key(Lease, name=name) for name in "abc")
    walks = [iter(world.keys.unended), iter(world.keys.of(world.kv.cache))]
    world.key(Lease, name="later")
    assert [next(walk) for walk in walks] == [first, first]
    world.keys.release(first)
    world.keys.release(second)
    assert [list(walk) for walk in walks] == [[third], [third]]


def test_a_renewal_gives_a_whole_life_from_now(world):
    world.key(Lease)
    world.jump(8)
    world.keys.renew("k")
    world.jump(9)
    assert world.keys.info("k").expires_s == 1
    world.jump(1)
    assert world.ended == ["expired"]


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["pulled", "released", "expired"])), ids=str
)
@pytest.mark.parametrize("held", [False, True])
def test_a_lease_ends_once_with_its_first_outcome(world, order, held):
    key = world.key(Lease)
    holds = [key.hold(lambda _: None)] if held else []
    steps = {
        "pulled": lambda: world.consume(key),
        "released": lambda: world.keys.release(key),
        "expired": lambda: world.jump(11),
    }
    for step in order:
        steps[step]()
    for hold in holds:
        assert not world.ended
        hold.drop()
    assert world.ended == [order[0]]
    world.assert_clean()


def test_a_consumed_lease_lets_another_reader_finish_and_leaves_no_timer(world):
    key = world.key(Lease)
    hold = key.hold(pytest.fail)
    world.consume(key)
    with pytest.raises(NotFoundError):
        world.keys.get("k")
    assert not world.ended
    hold.drop()
    assert world.ended == ["pulled"]
    world.assert_clean()


def test_a_reader_that_outstays_a_consumed_lease_is_cut_at_its_deadline(world):
    key, reasons = world.key(Lease), []
    hold = key.hold(reasons.append)
    world.consume(key)
    world.jump(10)
    assert [type(reason) for reason in reasons] == [NotFoundError] and not world.ended
    hold.drop()
    assert world.ended == ["pulled"]


def test_a_lease_waits_for_every_rank_of_one_destination(world):
    key = world.key(Lease)
    for rank in ((0, 0), (0, 0), (1, 0), (0, 1)):
        world.consume(key, (2, 2), rank)
    world.consume(key, (4, 1), (3, 0))
    with pytest.raises(InvalidRequestError, match="outside the group"):
        world.consume(key, (2, 2), (2, 0))
    assert not world.ended
    world.consume(key, (2, 2), (1, 1))
    assert world.ended == ["pulled"]


def test_a_prefix_is_never_consumed(world):
    world.consume(world.key(Lease, keep=True))
    assert [(row["key"], row["kind"]) for row in world.keys.status()] == [("k", "prefix")]


def test_a_keys_earlier_life_cannot_touch_the_next(world):
    old = world.key(Lease)
    hold = old.hold(lambda _: None)
    world.consume(old)
    world.jump(5)
    new = world.key(Lease)
    world.consume(old)
    world.jump(6)
    hold.drop()
    assert world.keys.get("k") is new and world.ended == ["pulled"]
    with pytest.raises(NotFoundError, match="has ended since"):
        world.keys.get("k", old.serial)


@pytest.mark.parametrize(
    ("kind", "region", "fields", "cause"),
    [
        (Lease, ([0],), {"name": "taken"}, "already live"),
        (Expect, ([0],), {"name": "taken"}, "already live"),
        (Lease, ([0],), {"name": ""}, "empty"),
        (Lease, ([0],), {"name": "é" * 513}, "1026 bytes is over max_key_bytes"),
        (Lease, ([0],), {"name": "\ud800"}, "Unicode"),
        (Lease, ([0],), {"meta": bytes(65537)}, "max_meta_bytes"),
        (Lease, ([12],), {}, "block 12"),
        (Lease, ([0], 9), {}, "run past"),
        (Expect, ([1, 1],), {}, "twice"),
    ],
)
def test_a_refused_key_leaves_nothing_behind(world, kind, region, fields, cause):
    taken = world.key(Lease, name="taken")
    with pytest.raises(InvalidRequestError, match=cause):
        world.key(kind, *region, **fields)
    assert world.keys.live == {"taken": taken}
    world.keys.release(taken)
    world.assert_clean()


def test_a_reader_may_name_only_what_was_published(world):
    key = world.key(Lease, [4, 2, 7], 20)

    def held(blocks):
        return world.keys.region(key, 0, named("k", blocks)).extent.held_tokens

    assert (held(None), held([2, 4]), held([2, 7])) == ((0, 20), (0, 16), (0, 12))
    with pytest.raises(InvalidRequestError, match="block 3 is outside key 'k'"):
        held([4, 3])
    with pytest.raises(InvalidRequestError, match="only part"):
        held([7, 2])


def test_a_key_from_before_a_new_tag_or_a_sleep_ends_as_it_is_asked_for(world):
    world.key(Lease)
    world.key(Lease, name="other", kv=world.add())
    world.kv.cache.epoch += 1
    with pytest.raises(NotFoundError):
        world.keys.get("k")
    assert (world.ended, list(world.keys.live)) == (["released"], ["other"])


def test_a_watcher_is_told_once_at_the_change_or_else_at_its_deadline(world):
    told = []
    world.keys.watch("k", "patient", lambda: told.append("patient"), 5)
    world.keys.watch("k", "hasty", lambda: told.append("hasty"), 1)
    world.jump(2)
    assert told == ["hasty"]
    world.keys.release(world.key(Expect))
    assert told == ["hasty", "patient"]
    world.assert_clean()


def test_an_expect_ends_when_pushes_cover_it(world):
    key = world.key(Expect, [4, 2, 7], 20)
    world.push(key, world.plan(key, 8, to=8))
    world.push(key, world.plan(key, range(8, 20), to=range(8, 20), layers=[0, 1, 2]))
    assert not world.ended
    world.push(key, world.plan(key, 12, to=range(8, 20), layers=[3]))
    assert world.ended == ["landed"]
    world.assert_clean()


def test_a_push_at_another_offset_maps_onto_the_expected_tokens(world):
    key = world.key(Expect, [4, 2, 7], range(10, 20))
    world.push(key, world.plan(key, range(3, 13)))
    assert world.ended == ["landed"]


def test_no_byte_of_an_expect_counts_twice(world):
    key = world.key(Expect, [4, 2], 16)
    world.push(key, world.plan(key, 8, to=8))
    with pytest.raises(InvalidRequestError, match="overlap"):
        world.push(key, world.plan(key, 8, to=range(7, 15)))
    assert not world.ended


def half(rank):
    return Spec(heads=1, shard=Shard(4, 2, rank, 2))


def test_an_expect_with_no_tokens_takes_on_those_of_its_pushes(world):
    key = world.key(Expect)
    with pytest.raises(InvalidRequestError, match="for an offset, give the expect's tokens"):
        world.push(key, world.plan(key, range(2, 20), spec=half(0)))
    for rank in range(2):
        world.push(key, world.plan(key, 20, spec=half(rank)))
    assert (world.ended, key.tokens()) == (["landed"], 20)


@pytest.mark.parametrize("early", [True, False], ids=["planned together", "planned after"])
@pytest.mark.parametrize("other", [range(21), range(19), range(2, 22), range(2, 20)], ids=str)
def test_ranks_that_push_different_tokens_to_an_open_expect_are_refused(world, other, early):
    key = world.key(Expect)
    planned = early and world.plan(key, other, spec=half(1))
    world.push(key, world.plan(key, 20, spec=half(0)))
    with pytest.raises(InvalidRequestError, match="sizes differ"):
        world.push(key, planned or world.plan(key, other, spec=half(1)))
    assert not world.ended


def test_a_part_planned_before_the_tokens_were_known_cannot_pass_them(world):
    key = world.key(Expect)
    planned = world.plan(key, 4, spec=half(1), to=range(20, 24))
    world.push(key, world.plan(key, 20, spec=half(0)))
    with pytest.raises(InvalidRequestError, match="outside"):
        world.push(key, planned)


@pytest.mark.parametrize("region", [([],), ([1], 0), ([1], None, [])], ids=str)
def test_an_expect_of_nothing_ends_at_once(world, region):
    world.key(Expect, *region)
    assert world.ended == ["landed"]
    world.assert_clean()


def test_an_expect_ends_in_an_error_when_it_is_late_or_released(world):
    world.keys.release(world.key(Expect))
    world.key(Expect)
    world.jump(10)
    assert [type(outcome) for outcome in world.ended] == [CancelledError, DeadlineError]
    world.assert_clean()


def test_a_layers_waiter_is_told_when_that_layer_has_landed(world):
    key, told = world.key(Expect, [4, 2], 16), {}
    for layer in (1, 2, 9):
        key.coverage.wait(layer, lambda error, layer=layer: told.update({layer: error}))
    assert isinstance(told.pop(9), InvalidRequestError)
    world.push(key, world.plan(key, 16, layers=[1]))
    assert told == {1: None}
    key.coverage.end(error := CancelledError())
    assert told == {1: None, 2: error}


@pytest.mark.parametrize("fate", ["expired", "been pulled", "been released"])
def test_a_late_reader_is_told_what_became_of_a_lease(fate):
    world = World()
    world.keys.close(world.key(Lease), fate.removeprefix("been "))
    with pytest.raises(NotFoundError, match=f"no key 'k': it has {fate}$"):
        world.keys.get("k")
