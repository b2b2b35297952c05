"""Bad input gets a typed error that names the cause, and leaves everything as it was."""

import contextlib
import socket

import pytest
import torch

import kvlink
from kvlink import CapacityError, IncompatibleError, NotFoundError, Region
from kvlink import InvalidRequestError as Invalid
from tests.support import kv
from tests.support.kv import LARGE, PAGED
from tests.support.nodes import WAIT_S, keys, links

embedded = pytest.mark.parametrize("mode", ["embedded"])

BAD_REGIONS = [
    (([1, 12],), ([0, 1],), Invalid, r"block 12 is outside cache \d+, which has 12 blocks"),
    (([1, 2],), ([0, 12],), Invalid, r"block 12 is outside cache \d+, which has 12 blocks"),
    (([-1],), ([0],), Invalid, "block -1"),
    (([0],), ([-1],), Invalid, "block -1"),
    (([1, 2, 3],), ([4, 5, 4],), Invalid, "block 4 is in a destination twice"),
    (([1, 2],), ([0],), Invalid, "sizes differ"),
    (([1],), ([0, 2],), Invalid, "sizes differ"),
    (([1, 2], 9), ([0, 2], 10), Invalid, "9 tokens at the source, 10 at the destination"),
    (([1], 9), ([0, 2], 9), Invalid, r"0\.\.9"),
    (([1, 2], 9), ([0], 9), Invalid, r"0\.\.9"),
    (([1], 8, [4]), ([0], 8, [0]), Invalid, "layer 4"),
    (([1], 8, [0]), ([0], 8, [4]), Invalid, "layer 4"),
    (([1], 8, [0, 1]), ([0], 8, [0]), Invalid, "layers differ"),
]

OTHER_CACHES = [
    ({"dtype": torch.float32}, "int32 at the source, float32 at the destination"),
    ({"heads": 4, "dim": 64}, "head size"),
    ({"heads": 4}, "2 and 4 KV heads"),
    ({"layers": 5}, "layer 4"),
    ({"tag": "v2"}, "tag.*'v2'"),
]


@contextlib.contextmanager
def link_survives(node):
    """None of the link's connections is lost."""

    def entities():
        return {entity["id"] for link in links(node) for entity in link["entities"]}

    before = entities()
    yield
    assert before and before <= entities()
    assert [link["state"] for link in links(node)] == ["up"]


def test_a_bad_region_is_refused_before_a_byte_moves(any_pair, verb):
    pair = any_pair
    src, dst = pair.source(), pair.poisoned()
    pair.move(verb, src, ([7],), dst, ([8],))
    with link_survives(pair.asker(verb)):
        for region, into, kind, cause in BAD_REGIONS:
            transfer = pair.start(verb, src, region, dst, into)
            with pytest.raises(kind, match=cause):
                transfer.result(WAIT_S)
    pair.move(verb, src, ([9],), dst, ([10],))
    dst.receives(src, [7, 9], [8, 10])
    dst.verify()


@pytest.mark.parametrize("way", ["tcp", "local"])
def test_a_bad_block_in_the_last_stripe_stops_the_first_too(make_pair, way, verb):
    pair, spec = make_pair(way), LARGE.but(layers=1, blocks=128)
    src, dst = pair.source(spec), pair.poisoned(spec)
    good, bad, twice = range(128), [*range(127), 128], [*range(127), 0]
    for blocks, to_blocks in ((bad, good), (good, bad), (good, twice)):
        with pytest.raises(Invalid, match=r"block (128 is outside|0 is in a destination twice)"):
            pair.move(verb, src, (blocks,), dst, (to_blocks,))
    dst.verify()


def test_a_cache_that_means_something_else_is_refused(pair, verb):
    src = pair.source()
    for change, cause in OTHER_CACHES:
        dst = pair.poisoned(PAGED.but(**change))
        with pytest.raises(IncompatibleError, match=cause):
            pair.move(verb, src, ([1],), dst, ([0],))
        dst.verify()


def test_a_refused_pull_leaves_its_key_to_be_pulled(any_pair):
    pair = any_pair
    src, dst, link = pair.source(), pair.poisoned(), pair.to_p()
    other = pair.poisoned(PAGED.but(dtype=torch.float32))
    lease = pair.p.publish("k", src.region([3, 1], 13))
    with link_survives(pair.d):
        for source, into, kind, cause in [
            ("typo", dst.region([0, 1]), NotFoundError, "no key 'typo'"),
            (Region(src.cache.id + 1, [0]), dst.region([0]), NotFoundError, "no cache"),
            ("k", dst.region([0]), Invalid, "sizes differ"),
            ("k", dst.region([0, 1], 14), Invalid, r"0\.\.13"),
            ("k", dst.region([0, 12]), Invalid, "block 12"),
            ("k", other.region([0, 1]), IncompatibleError, "dtype"),
            ("k", [dst.region([0, 1]), dst.region([2])], Invalid, "regions"),
            (Region("k", [2]), dst.region([0]), Invalid, "block 2 is outside key 'k'"),
            ("k", Region("k"), Invalid, "is a key"),
        ]:
            with pytest.raises(kind, match=cause):
                pair.d.pull(link, source, into).result(WAIT_S)
        with pytest.raises(NotFoundError, match="no key 'typo'"):
            pair.d.stat("typo", link)
    dst.verify()
    assert keys(pair.p) == ["k"] and not lease.done()
    pair.d.pull(link, "k", dst.region([0, 1])).result(WAIT_S)
    dst.receives(src, [3, 1], [0, 1], 13)
    dst.verify()


def test_a_refused_push_leaves_its_expect_to_be_pushed(any_pair):
    pair = any_pair
    src, dst, link = pair.source(), pair.poisoned(), pair.to_d()
    other = pair.source(PAGED.but(dtype=torch.float32))
    expected = pair.d.expect("k", dst.region([3, 1], 13))
    with link_survives(pair.p):
        for region, to, kind, cause in [
            (src.region([0, 1], 12), "k", Invalid, "sizes differ"),
            (src.region([0, 12], 13), "k", Invalid, "block 12"),
            (other.region([0, 1], 13), "k", IncompatibleError, "dtype"),
            (src.region([0, 1], 13), Region("k", [5, 6]), Invalid, "blocks of its expect"),
        ]:
            with pytest.raises(kind, match=cause):
                pair.p.push(link, region, to).result(WAIT_S)
    dst.verify()
    pair.p.push(link, src.region([0, 1], 13), "k").result(WAIT_S)
    assert expected.result(WAIT_S).nbytes == dst.receives(src, [0, 1], [3, 1], 13)
    dst.verify()


def test_destination_regions_that_overlap_are_refused(pair):
    src, dst = pair.source(), pair.poisoned()
    into = [dst.region([0, 1]), dst.region([2, 1], range(12, 16), [3])]
    theirs = [src.remote([4, 5]), src.remote([6, 7])]
    for transfer in (pair.d.pull(pair.to_p(), theirs, into), pair.d.expect("k", into)):
        with pytest.raises(Invalid, match="regions 0 and 1 overlap"):
            transfer.result(WAIT_S)
    dst.verify()


def test_a_key_is_used_only_in_its_own_direction(pair):
    src, dst = pair.source(), pair.poisoned()
    handles = pair.p.publish("out", src.region([0])), pair.p.expect("in", src.region([1]))
    with pytest.raises(Invalid, match="is published"):
        pair.d.push(pair.to_p(), dst.region([0]), "out").result(WAIT_S)
    with pytest.raises(NotFoundError, match="expects a push"):
        pair.d.pull(pair.to_p(), "in", dst.region([0])).result(WAIT_S)
    assert keys(pair.p) == ["out", "in"]
    src.verify()
    dst.verify()
    for handle in handles:
        handle.cancel()


def test_a_bad_publish_is_refused_and_the_live_key_stays(pair):
    src = pair.source()
    lease, region = pair.p.publish("live", src.region([3])), src.region([0])
    for key, where, options, cause in [
        ("live", region, {}, "already live"),
        ("", region, {}, "empty"),
        (7, region, {}, "key"),
        ("\ud800", region, {}, "key"),
        ("k" * 1025, region, {}, "max_key_bytes"),
        ("k", region, {"meta": bytes(65537)}, "max_meta_bytes"),
        ("k", region, {"meta": "text"}, "meta"),
        *(("k", region, {"ttl_s": t}, "ttl_s") for t in (-1, float("nan"), float("inf"), "9")),
        ("k", src.region([12]), {}, "block 12"),
        ("k", [], {}, "region"),
        ("k", [1, 2], {}, "egion"),
    ]:
        with pytest.raises(Invalid, match=cause):
            pair.p.publish(key, where, **options)
    assert keys(pair.p) == ["live"]
    lease.cancel()


def test_a_bad_argument_of_a_transfer_is_named(pair):
    src, dst = pair.source(), pair.poisoned()
    good = {"peers": pair.p.address, "source": src.remote([1]), "into": dst.region([0])}
    for change, cause in [
        ({"peers": []}, "peer"),
        ({"peers": None}, "peer"),
        ({"peers": "nowhere"}, "not an address"),
        ({"source": 1.5}, "egion"),
        ({"source": Region(src.cache.id)}, "needs its blocks"),
        ({"into": None}, "egion"),
        *(({"timeout_s": t}, "timeout_s") for t in (-1, float("nan"), None)),
    ]:
        with pytest.raises(Invalid, match=cause):
            pair.d.pull(**good | change).result(WAIT_S)
    dst.verify()


def test_a_cache_that_cannot_be_made_is_refused(pair):
    for args, options, kind, cause in [
        ((0, (4, 4), torch.half), {}, Invalid, "layers"),
        ((1, (4, -1), torch.half), {}, Invalid, "shape"),
        ((1, 4, torch.half), {}, Invalid, "shape"),
        ((1, (4, 4), "nonsense"), {}, Invalid, "dtype"),
        ((1, (4, 4), torch.half), {"axes": "block tokn"}, Invalid, "tokn"),
        ((1, (4, 4), torch.half), {"tag": 5}, Invalid, "tag"),
        ((1, (4, 4), torch.half), {"device": "nonsense"}, Invalid, "nonsense"),
        ((1, (1 << 25, 1 << 25), torch.half), {}, CapacityError, "cannot allocate"),
    ]:
        with pytest.raises(kind, match=cause):
            pair.p.allocate(*args, **options)
    assert not pair.p.status()["caches"]


def test_tensors_that_cannot_be_a_cache_are_refused(pair):
    one, two = pair.p.allocate(2, (4, 4), torch.half).tensors
    for tensors, cause in [
        ([], "layer"),
        ([[1, 2]], "tensor"),
        ([one, two[:2]], "entry 1 differs"),
        ([one, two.view(torch.bfloat16)], "entry 1 differs"),
        ([one, (one, two)], "entry 1 differs"),
        ([one[:1].expand(4, 4)], "overlaps itself"),
        ([torch.empty(4, 4, device="meta")], "that have memory"),
    ]:
        with pytest.raises(Invalid, match=cause):
            pair.p.register(tensors)
    assert len(pair.p.status()["caches"]) == 1


def test_a_peer_that_is_not_there_is_named(pair):
    dst = pair.poisoned()
    with socket.socket() as unused:  # bound, so nobody else can listen here
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        for call in (
            lambda: pair.d.link(address),
            lambda: pair.d.check(address),
            lambda: pair.d.stat("k", address),
            lambda: pair.d.pull(address, "k", dst.region([0])).result(WAIT_S),
            lambda: pair.d.push(address, dst.region([0]), "k").result(WAIT_S),
        ):
            with pytest.raises(kvlink.LinkError, match=address):
                call()
    dst.verify()


def test_a_peer_that_never_answers_meets_the_deadline(pair):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        with pytest.raises(kvlink.DeadlineError, match=address):
            pair.d.link(address, timeout_s=0.1)


@embedded
def test_a_peer_that_dies_in_mid_transfer_fails_it_and_no_other_link(pair, fleet):
    served = fleet.serve()
    doomed, dst = kv.source(fleet.connect(served), LARGE), pair.poisoned(LARGE)
    relay, link = fleet.relay(served.address), pair.to_p()
    relay.pause(after=1 << 16)
    peer = pair.d.link(relay.address, transport="tcp")
    transfer = pair.d.pull(peer, doomed.remote(range(60)), dst.region(range(60)))
    relay.wait_stalled()
    served.kill()
    relay.resume()
    with pytest.raises(kvlink.LinkError, match=relay.address):
        transfer.result(WAIT_S)
    assert pair.d.check(link).name == "p"
    for layer in dst.tensors:
        assert (layer[:, 60:] == kv.POISON).all()


@embedded
def test_a_full_queue_is_busy_and_what_was_queued_still_runs(make_pair, fleet):
    pair = make_pair(max_queued_transfers=5)
    relay, src, dst = fleet.relay(pair.p.address), pair.source(), pair.poisoned()
    link = pair.to_p(relay)
    relay.pause()
    transfers = [pair.d.pull(link, src.remote([1]), dst.region([2])) for _ in range(40)]
    with pytest.raises(kvlink.BusyError, match="max_queued_transfers"):
        transfers[-1].result(WAIT_S)
    relay.resume()
    assert [transfer.result(WAIT_S).tokens for transfer in transfers[:5]] == [8] * 5


def test_a_bad_link_is_named(pair):
    with pytest.raises(Invalid, match="carrier pigeon"):
        pair.d.link(pair.p.address, transport="carrier pigeon")
    with pytest.raises(NotFoundError, match=pair.p.address):
        pair.d.unlink(pair.p.address)
    assert not links(pair.d)


def test_a_daemon_that_cannot_start_says_why(fleet):
    with pytest.raises(Invalid, match="'strpes': did you mean 'stripes'"):
        kvlink.start(strpes=2)
    taken = fleet.node().address
    with pytest.raises(kvlink.KVLinkError, match=taken):
        kvlink.start(taken)
