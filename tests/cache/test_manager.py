import pytest
from msgspec.structs import replace

from kvlink.cache import plan as plans
from kvlink.cache.region import by_id
from kvlink.errors import IncompatibleError, InvalidRequestError, NotFoundError
from tests.support.kv import PAGED
from tests.support.offline import Offline, named


def altered(region, **fields):
    for name, value in fields.items():
        setattr(region, f"_{name}", value)
    return region


@pytest.fixture
def world():
    return Offline(max_region_blocks=100)


def test_a_freed_cache_is_refused_at_once_and_goes_with_its_last_hold(world):
    cache, gone = world.add().cache, []
    holds = [cache.hold(pytest.fail) for _ in range(2)]
    for who in ("first", "second"):
        world.manager.free(cache)
        cache.gone.then(lambda who=who: gone.append(who))
    with pytest.raises(NotFoundError, match="no cache 7"):
        world.manager.get(cache.id)
    holds[0].drop()
    holds[0].drop()
    assert not gone and not world.forgotten
    assert (cache.status()["holds"], cache.status()["freed"]) == (1, True)
    holds[1].drop()
    assert gone == ["first", "second"]
    assert len(world.forgotten) == 1 and not hasattr(cache, "memory") and not world.manager.caches


def test_an_id_is_never_given_twice(world):
    first = world.add().cache
    world.manager.free(first)
    assert world.add().cache.id != first.id


def test_a_tag_that_differs_is_refused_naming_both(world):
    cache = world.add(PAGED.but(tag="v1")).cache
    cache.require_tag("v1")
    with pytest.raises(IncompatibleError, match=r"'v1'.*'v2'"):
        cache.require_tag("v2")


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        (named(7), "needs its blocks"),
        (named("k", [0]), "is a key"),
        (named(7, range(101)), "max_region_blocks"),
        (named(7, [0], layers=[4]), "layer 4 is not in 7"),
        (altered(named(7), table=b"abc"), "not int64"),
        (altered(named(7, [0]), tokens=(-1, 3)), "-1..3"),
        (altered(named(7, [0]), layers=(1, 1)), "twice"),
    ],
)
def test_a_region_that_does_not_fit_its_cache_is_refused(world, place, cause):
    world.add()
    with pytest.raises(InvalidRequestError, match=cause):
        by_id(world.manager, place)


@pytest.mark.parametrize("padding", [0, 40], ids=["short table", "long table"])
@pytest.mark.parametrize(
    ("blocks", "cause"),
    [
        ([1, 60], "block 60 is outside cache 7, which has 60 blocks"),
        ([1, -1], "block -1 is outside"),
        ([3, 1, 3], "block 3 is in a destination twice"),
    ],
)
def test_a_bad_entry_of_a_block_table_is_named(world, blocks, cause, padding):
    window = world.region(world.add(PAGED.but(blocks=60)), [*blocks, *range(10, 10 + padding)])
    with pytest.raises(InvalidRequestError, match=cause):
        window.check(window.extent.held_tokens, written=True)


def test_entries_outside_the_tokens_are_ignored(world):
    window = world.region(world.add(), [-1, 3, 999])
    window.check((8, 16), written=True)
    for tokens in ((7, 16), (8, 17)):
        with pytest.raises(InvalidRequestError, match="outside cache"):
            window.check(tokens, written=True)


def test_with_no_token_axis_a_range_starts_on_a_block(world):
    window = world.region(world.add(PAGED.but(axes="kv block *")), [0, 1])
    with pytest.raises(InvalidRequestError, match="3 is not a multiple of 8"):
        window.check((3, 16), written=False)


@pytest.mark.parametrize(
    "change",
    [
        {"start": 1},
        {"tokens": 17},
        {"layers": (0, 9)},
        {"layers": (0, 0)},
        {"layers": ()},
        {"head": 1},
        {"heads": 3},
        {"fused": True},
        {"orders": (("token", "token", "0"),) * 2},
    ],
    ids=str,
)
def test_a_peers_cut_cannot_reach_outside_the_region(world, change):
    side = world.region(world.add(), [0, 1])
    slice = plans.gather((side.extent,), side.extent).moves[0].dst
    assert side.admit(slice, written=True).nbytes == 4 * 2 * 16 * 2 * 128 * 4
    with pytest.raises(InvalidRequestError):
        side.admit(replace(slice, **change), written=True)
