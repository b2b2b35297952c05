"""Keys as their users see them: publish, pull, expect, push, stat, renew, release, expiry."""

import time

import pytest

import kvlink
from tests.support.kv import CONTIGUOUS, LARGE, PAGED
from tests.support.nodes import WAIT_S, assert_settles, keys, links, until


@pytest.fixture
def src(pair):
    return pair.source()


@pytest.fixture
def dst(pair):
    return pair.poisoned()


def pull(pair, source, into, **options):
    return pair.d.pull(pair.to_p(), source, into, **options).result(WAIT_S)


def test_a_pull_consumes_its_key_and_the_name_can_be_used_again(pair, src, dst):
    for blocks, to in (([3, 1], [0, 1]), ([8], [5])):
        lease = pair.p.publish("k", src.region(blocks))
        assert not lease.done()
        pull(pair, "k", dst.region(to))
        assert lease.result(WAIT_S) == "pulled"
        dst.receives(src, blocks, to)
        with pytest.raises(kvlink.NotFoundError, match="'k'"):
            pull(pair, "k", dst.region([9, 10][: len(to)]))
    dst.verify()


def test_a_key_is_pulled_in_parts_and_consumed_by_the_last(pair, src, dst):
    lease = pair.p.publish("k", src.region([3, 1, 7], 20))
    pull(pair, "k", dst.region([0, 1, 2], 11), consume=False)
    pull(pair, "k", dst.region([0, 1, 2], range(11, 20), [0, 1]), consume=False)
    assert keys(pair.p) == ["k"]
    pull(
        pair, kvlink.Region("k", tokens=range(11, 20), layers=[2, 3]), dst.region([5, 6], 9, [3, 0])
    )
    assert lease.result(WAIT_S) == "pulled"
    dst.receives(src, [3, 1, 7], [0, 1, 2], 11)
    dst.receives(src, [3, 1, 7], [0, 1, 2], range(11, 20), layers=[0, 1])
    dst.receives(src, [3, 1, 7], [5, 6], range(11, 20), range(9), [2, 3], [3, 0])
    dst.verify()


def test_a_reader_picks_blocks_of_a_key(pair, src, dst):
    pair.p.publish("k", src.region([3, 1, 7]))
    pull(pair, kvlink.Region("k", [7, 3]), dst.region([0, 1]))
    dst.receives(src, [7, 3], [0, 1])
    dst.verify()


def test_an_empty_pull_consumes_but_a_pull_by_id_does_not(pair, src, dst):
    lease = pair.p.publish("k", src.region([3]))
    pull(pair, src.remote([3]), dst.region([0]))
    assert keys(pair.p) == ["k"]
    assert pull(pair, "k", dst.region([], 0)).nbytes == 0
    assert lease.result(WAIT_S) == "pulled"


def test_a_prefix_is_pulled_again_and_again_until_released(pair, src, dst):
    lease = pair.p.publish("system prompt", src.region([3, 1]), keep=True)
    for to in ([0, 1], [2, 3], [4, 5]):
        pull(pair, "system prompt", dst.region(to))
        dst.receives(src, [3, 1], to)
    dst.verify()
    assert [key["kind"] for key in pair.p.status()["keys"]] == ["prefix"]
    pair.p.release("system prompt").result(WAIT_S)
    assert lease.result(WAIT_S) == "released"


def test_stat_tells_tokens_layout_and_meta_and_consumes_nothing(pair):
    src = pair.source(PAGED.but(tag="v1"))
    lease = pair.p.publish("clé\n", src.region([3, 1], 13), ttl_s=50, meta=b"\0\xff")
    info = pair.d.stat("clé\n", pair.p.address)
    assert (info.key, info.tokens, info.meta) == ("clé\n", 13, b"\0\xff")
    wanted = {"dtype": "int32", "block_size": 8, "layers": [0, 1, 2, 3], "tag": "v1"}
    assert wanted.items() <= info.layout.items()
    assert 50 - WAIT_S < info.expires_s <= 50
    lease.cancel()
    assert lease.result(WAIT_S) == "released"


@pytest.mark.parametrize("remote", [False, True])
def test_release_frees_the_blocks_and_is_idempotent(pair, src, remote):
    lease = pair.p.publish("k", src.region([3]))
    for _ in range(2):
        (pair.d.release("k", pair.p.address) if remote else pair.p.release("k")).result(WAIT_S)
        assert lease.result(WAIT_S) == "released"


def test_a_lease_expires_with_no_traffic(pair, src, dst):
    started = time.monotonic()
    assert pair.p.publish("k", src.region([3]), ttl_s=0.1).result(WAIT_S) == "expired"
    assert time.monotonic() - started >= 0.1
    with pytest.raises(kvlink.NotFoundError, match="expired"):
        pull(pair, "k", dst.region([0]))


@pytest.mark.parametrize("remote", [False, True])
def test_renew_gives_a_lease_its_whole_life_again(pair, src, remote):
    def renew():
        (pair.d.renew("k", pair.p.address) if remote else pair.p.renew("k")).result(WAIT_S)

    pair.p.publish("k", src.region([3]), ttl_s=50)
    time.sleep(0.1)
    renewed = time.monotonic()
    renew()
    assert pair.d.stat("k", pair.p.address).expires_s >= 50 - (time.monotonic() - renewed)
    pair.p.release("k").result(WAIT_S)
    with pytest.raises(kvlink.NotFoundError, match="'k'"):
        renew()


def test_a_release_under_a_pull_fails_the_pull(pair, fleet):
    relay, src, dst = fleet.relay(pair.p.address), pair.source(LARGE), pair.poisoned(LARGE)
    lease = pair.p.publish("k", src.region(range(64)))
    relay.pause(after=1 << 16)
    transfer = pair.d.pull(pair.to_p(relay), "k", dst.region(range(64)))
    relay.wait_stalled()
    pair.p.release("k")
    assert lease.result(WAIT_S) == "released"
    relay.resume()
    with pytest.raises((kvlink.NotFoundError, kvlink.LinkError)):
        transfer.result(WAIT_S)


def test_a_list_of_regions_is_one_lease_and_one_outcome(pair, src, dst):
    state, to_state = pair.source(CONTIGUOUS), pair.poisoned(CONTIGUOUS)
    lease = pair.p.publish("k", [src.region([3, 1], 13), state.cache.batch(2)])
    result = pull(pair, "k", [dst.region([0, 1]), to_state.cache.batch(0)])
    assert result.nbytes == dst.receives(src, [3, 1], [0, 1], 13) + to_state.receives(
        state, [2], [0]
    )
    assert lease.result(WAIT_S) == "pulled"
    dst.verify()
    to_state.verify()


def test_a_list_of_regions_is_one_expect(pair, src, dst):
    expected = pair.d.expect("k", [dst.region([0, 1], layers=[0, 1]), dst.region([1], layers=[2])])
    regions = [src.region([5, 3], 13), src.region([7], layers=[3])]
    pair.p.push(pair.to_d(), regions, "k").result(WAIT_S)
    nbytes = dst.receives(src, [5, 3], [0, 1], 13, layers=[0, 1])
    nbytes += dst.receives(src, [7], [1], layers=[3], to_layers=[2])
    assert expected.result(WAIT_S).nbytes == nbytes
    dst.verify()


def test_an_expect_ends_when_pushes_cover_it(pair, src, dst):
    expected = pair.d.expect("k", dst.region([5, 0, 2], range(3, 23)))
    first = kvlink.Region("k", tokens=range(3, 10))
    pair.p.push(pair.to_d(), src.region([1], 7), first).result(WAIT_S)
    assert keys(pair.d) == ["k"]
    rest = kvlink.Region("k", tokens=range(10, 23))
    pair.p.push(pair.to_d(), src.region([9, 4], range(2, 15)), rest).result(WAIT_S)
    nbytes = dst.receives(src, [1], [5, 0, 2], 7, range(3, 10))
    nbytes += dst.receives(src, [9, 4], [5, 0, 2], range(2, 15), range(10, 23))
    assert (expected.result(WAIT_S).nbytes, expected.result().tokens) == (nbytes, 20)
    dst.verify()


def test_a_push_from_another_offset_lands_on_the_expected_tokens(pair, src, dst):
    for blocks, to in (([5, 0], range(6, 16)), ([7, 8], range(1, 11))):  # the same key twice
        expected = pair.d.expect("k", dst.region(blocks, to))
        pair.p.push(pair.to_d(), src.region([9, 4], range(2, 12)), "k").result(WAIT_S)
        assert expected.result(WAIT_S).nbytes == dst.receives(src, [9, 4], blocks, range(2, 12), to)
    dst.verify()


def test_a_push_that_comes_early_waits_and_holds_no_connection(pair, src, dst):
    pushed = pair.p.push(pair.to_d(), src.region([9, 4]), "k")
    time.sleep(0.1)
    until(lambda: all(e["state"] == "Idle" or e["pulse"] for e in links(pair.p)[0]["entities"]))
    assert not pushed.done()
    pair.d.expect("k", dst.region([0, 1])).result(WAIT_S)
    assert pushed.result(WAIT_S).nbytes == dst.receives(src, [9, 4], [0, 1])
    dst.verify()


def test_a_push_or_an_expect_with_no_partner_meets_its_deadline(pair, src, dst):
    pushed = pair.p.push(pair.to_d(), src.region([9]), "never expected", timeout_s=0.2)
    expected = pair.d.expect("never pushed", dst.region([0]), timeout_s=0.2)
    for transfer, key in ((pushed, "never expected"), (expected, "never pushed")):
        with pytest.raises(kvlink.DeadlineError, match=key):
            transfer.result(WAIT_S)
    dst.verify()


def test_a_cancelled_expect_is_written_no_more(pair, fleet):
    relay, src, dst = fleet.relay(pair.d.address), pair.source(LARGE), pair.poisoned(LARGE)
    expected = pair.d.expect("k", dst.region(range(64)))
    relay.pause(after=1 << 20)
    pushed = pair.p.push(pair.to_d(relay), src.region(range(64)), "k")
    relay.wait_stalled()
    expected.cancel()
    with pytest.raises(kvlink.CancelledError):
        expected.result(WAIT_S)
    dst.poison()
    relay.resume()
    with pytest.raises(kvlink.KVLinkError):
        pushed.result(WAIT_S)
    assert_settles(pair.d)
    dst.verify()


def test_a_push_that_fails_in_mid_stream_fails_its_expect(pair, fleet):
    relay, src, dst = fleet.relay(pair.d.address), pair.source(LARGE), pair.poisoned(LARGE)
    expected = pair.d.expect("k", dst.region(range(64)), timeout_s=600)
    relay.pause(after=1 << 20)
    pushed = pair.p.push(pair.to_d(relay), src.region(range(64)), "k")
    relay.wait_stalled()
    relay.cut(only_stalled=True)
    relay.resume()
    for transfer in (pushed, expected):
        with pytest.raises(kvlink.LinkError):
            transfer.result(WAIT_S)


@pytest.mark.parametrize("way", ["tcp", "local", "small"])
def test_layers_move_as_they_become_ready(make_pair, way, verb):
    pair = make_pair(way)
    src, dst = pair.source(), pair.poisoned()
    if verb == "pull":
        sender = pair.p.publish("k", src.region([3, 1]), layered=True)
        receiver = pair.d.pull(pair.to_p(), "k", dst.region([0, 1]))
    else:
        receiver = pair.d.expect("k", dst.region([0, 1]))
        sender = pair.p.push(pair.to_d(), src.region([3, 1]), "k", layered=True)
    for layer in (0, 2, 1, 3):
        assert not receiver.done()
        sender.layer_ready(layer)
        receiver.layer(layer).result(WAIT_S)
        dst.receives(src, [3, 1], [0, 1], layers=[layer])
        dst.verify()
    assert receiver.result(WAIT_S).tokens == 16
    sender.result(WAIT_S)
