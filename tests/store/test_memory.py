"""Saving, matching and evicting."""

import random

import pytest
import torch

import kvlink
from tests.support import kv
from tests.support.nodes import WAIT_S, keys, until
from tests.support.store import (
    CHUNK,
    CHUNK_BYTES,
    SPEC,
    blocks,
    load,
    matched,
    prefix,
    ranks,
    save,
    settings,
    state,
)  # fmt: skip


@pytest.fixture
def node(fleet):
    return fleet.node()


@pytest.fixture
def src(node):
    return kv.source(node, SPEC)


@pytest.fixture
def dst(node):
    return kv.poisoned(node, SPEC)


@pytest.mark.parametrize(("transport", "path"), [("tcp", "socket"), ("local", "mapped")])
def test_a_saved_prefix_is_matched_and_pulled(fleet, daemons, mode, transport, path):
    store = fleet.node(**settings())
    node = fleet.node(mode, small_bytes=0, transport=transport)
    src, dst = kv.source(node, SPEC), kv.poisoned(node, SPEC)
    saved = save(node, store, src, prefix(1, 3.5))
    assert (saved.nbytes, saved.tokens) == (3 * CHUNK_BYTES, 3 * CHUNK)
    match = node.match(store.address, prefix(1, 5), timeout_s=WAIT_S).result()
    assert (match.tokens, match.peer) == (3 * CHUNK, store.address)
    rest = range(5, match.tokens)  # the engine has the first five
    pulled = node.pull(match.peer, match.key, dst.region(range(6, 12), rest)).result(WAIT_S)
    assert pulled.paths == (path,) and pulled.nbytes == dst.receives(
        src, range(6), range(6, 12), rest
    )
    dst.verify()


def test_a_save_moves_only_what_the_store_lacks(fleet, node, src, dst):
    store = fleet.node(**settings())
    assert save(node, store, src, prefix(1, 0.5)).nbytes == 0
    assert save(node, store, src, prefix(1, 5), range(2 * CHUNK - 1, 3 * CHUNK)).tokens == CHUNK
    assert matched(node, store, prefix(1, 5)) == 0
    assert save(node, store, src, prefix(1, 5)).nbytes == 4 * CHUNK_BYTES
    assert save(node, store, src, prefix(1, 5)).nbytes == 0
    assert load(node, store, src, dst, prefix(1, 9)) == 5


def test_the_name_covers_tokens_tag_salt_and_extras(fleet, node, src):
    store, tokens = fleet.node(**settings()), list(range(4 * CHUNK))
    name = {"tag": "model", "salt": "../a'", "extras": {2 * CHUNK + 1: "image"}}
    save(node, store, src, kvlink.Prefix(tokens, **name))
    for changes, chunks in (
        ({}, 4), ({"tag": "other"}, 0), ({"salt": ""}, 0), ({"extras": {}}, 2),
        ({"extras": {2 * CHUNK + 1: "another"}}, 2), ({"extras": {2 * CHUNK: "image"}}, 2),
    ):  # fmt: skip
        assert matched(node, store, kvlink.Prefix(tokens, **name | changes)) == chunks
    tokens[CHUNK] += 1
    assert matched(node, store, kvlink.Prefix(torch.tensor(tokens), **name)) == 1


@pytest.mark.parametrize("seed", range(12))
def test_what_any_ranks_saved_any_others_read(fleet, node, seed):
    rng, store, what = random.Random(seed), fleet.node(**settings()), prefix(1, 3)
    orders = "kv block token head dim", "block kv head token dim", "block token head dim"
    savers, readers = (
        list(ranks(
            node, make, rng.choice((1, 2, 4, 8)), rng.choice((1, 2, 3)), dim=16,
            order=rng.choice(orders), block_size=rng.choice((3, 8, 32)),
        ))
        for make in (lambda *where: kv.place(*where).fill(7), kv.poisoned)
    )  # fmt: skip
    moved = 0
    for src in savers:
        moved += save(node, store, src, what).nbytes
        assert matched(node, store, what) == (3 if moved == 3 * CHUNK_BYTES // 4 else 0)
    assert moved == 3 * CHUNK_BYTES // 4  # so replicas were written once
    match = node.match(store.address, what, timeout_s=WAIT_S).result()
    for dst in readers:
        assert keys(store) == [match.key]
        node.pull(match.peer, match.key, dst.region(range(24), len(what))).result(WAIT_S)
        for src in savers:
            layers = sorted({*src.spec.layer_ids} & {*dst.spec.layer_ids})
            dst.receives(src, blocks(src, len(what)), range(24), len(what), layers=layers)
        dst.verify()


def test_pages_with_no_token_axis_are_stored_whole(fleet, node):
    store, spec = fleet.node(**settings()), SPEC.but(axes="kv block *")
    src, dst = kv.source(node, spec), kv.poisoned(node, spec)
    save(node, store, src, prefix(1, 3))
    assert load(node, store, src, dst, prefix(1, 4)) == 3


def test_half_of_one_group_and_half_of_another_are_no_match(fleet, node):
    store, what = fleet.node(**settings()), prefix(1, 2)
    (first, second), quarters = (list(ranks(node, kv.source, tp, 1)) for tp in (2, 4))
    for src in (first, *quarters[2:]):
        save(node, store, src, what)
    assert matched(node, store, what) == 0
    save(node, store, second, what)
    assert matched(node, store, what) == 2


def test_two_engines_that_save_one_prefix_at_once_write_each_chunk_once(fleet, node, dst):
    store, engines = fleet.node(**settings()), [fleet.node() for _ in range(2)]
    sources = [kv.place(engine, SPEC).fill(7) for engine in engines]
    for name in range(5):
        saves = [
            engine.save(store.address, prefix(name, 4), src.region(range(8)))
            for engine, src in zip(engines, sources, strict=True)
        ]
        assert sum(each.result(WAIT_S).nbytes for each in saves) == 4 * CHUNK_BYTES
        assert load(node, store, sources[0], dst, prefix(name, 4)) == 4


def test_a_save_that_is_cut_off_leaves_nothing_and_can_be_done_again(fleet, node, src, dst):
    store = fleet.node(**settings())
    relay = fleet.relay(store.address)
    link = node.link(relay.address, transport="tcp")
    relay.pause(after=1 << 16)
    saving = node.save(link, prefix(1, 4), src.region(range(8)))
    relay.wait_stalled()
    saving.cancel()
    assert isinstance(saving.exception(WAIT_S), kvlink.CancelledError)
    until(lambda: not state(store)["memory"]["chunks"], "the drafts to go")
    assert not state(store)["tags"]
    assert save(node, store, src, prefix(1, 4)).nbytes == 4 * CHUNK_BYTES
    assert load(node, store, src, dst, prefix(1, 4)) == 4


def test_the_least_recently_used_go_first_and_a_tail_before_its_head(fleet, node, src):
    store = fleet.node(**settings(8))
    for name in (1, 2):
        save(node, store, src, prefix(name, 4))
    assert matched(node, store, prefix(1, 4)) == 4
    save(node, store, src, prefix(3, 3))
    assert [matched(node, store, prefix(name, 4)) for name in (1, 2, 3)] == [4, 1, 3]
    assert save(node, store, src, prefix(4, 12)).tokens == 8 * CHUNK
    assert (state(store)["unsaved_chunks"], state(store)["memory"]["chunks"]) == (4, 8)


def test_a_chain_that_is_saved_chunk_by_chunk_also_loses_its_tail_first(fleet, node, src):
    store = fleet.node(**settings(4))
    for at in range(4):
        save(node, store, src, prefix(1, at + 1), range(at * CHUNK, (at + 1) * CHUNK))
    save(node, store, src, prefix(2, 1))
    assert matched(node, store, prefix(1, 4)) == 3


def test_a_match_is_not_evicted_until_it_is_pulled_or_expires(fleet, node, src, dst):
    store = fleet.node(**settings(4))
    save(node, store, src, prefix(1, 4))
    match = node.match(store.address, prefix(1, 4), timeout_s=WAIT_S).result()
    assert save(node, store, kv.source(node, SPEC), prefix(2, 4)).nbytes == 0
    assert store.clear_store("model") == 4 and matched(node, store, prefix(1, 4)) == 0
    node.pull(match.peer, match.key, dst.region(range(8))).result(WAIT_S)
    dst.receives(src, range(8), range(8))
    dst.verify()
    assert save(node, store, src, prefix(2, 4)).tokens == 4 * CHUNK
    assert node.match(store.address, prefix(2, 4), ttl_s=0.05, timeout_s=WAIT_S).result().tokens
    until(lambda: save(node, store, src, prefix(3, 4)).nbytes, "the lease to expire")


@pytest.mark.parametrize("seed", range(3))
def test_models_of_unlike_sizes_share_the_memory(fleet, node, seed):
    rng, store = random.Random(seed), fleet.node(**settings(3))
    specs = [SPEC.but(tag=f"dim {dim}", dim=dim) for dim in (8, 20, 56, 128)]
    models = [[(kv.source(node, s), kv.poisoned(node, s)) for _ in range(2)] for s in specs]
    for _ in range(60):
        src, dst = rng.choice(models)[name := rng.randrange(2)]
        what = prefix(name, chunks := rng.randint(1, 3), src.spec.tag)
        if saved := rng.random() < 0.5:
            save(node, store, src, what)
        assert load(node, store, src, dst, what) >= (saved and min(chunks, 1))
    store.clear_store(all=True)
    assert state(store)["memory"]["used_bytes"] == 0


def test_a_window_needs_only_its_tail(fleet, node, src, dst):
    store, what = fleet.node(**settings()), prefix(1, 8)
    save(node, store, src, what, range(3 * CHUNK, 6 * CHUNK))
    assert [matched(node, store, what, window=n * CHUNK + 1) for n in (2, 3)] == [6, 0]
    match = node.match(store.address, what, window=20, timeout_s=WAIT_S).result()
    tail = range(match.tokens - 20, match.tokens)
    node.pull(match.peer, match.key, dst.region(range(12), tail)).result(WAIT_S)
    dst.receives(src, range(12), range(12), tail)
    dst.verify()


def test_the_longest_of_several_stores_wins_and_one_that_fails_is_a_miss(fleet, node, src):
    short, long, closed = (fleet.node(**settings()) for _ in range(3))
    frozen, plain = fleet.serve(**settings()), fleet.node()
    save(node, short, src, prefix(1, 2)), save(node, long, src, prefix(1, 3))
    closed.close()
    every = [each.address for each in (closed, short, frozen, plain, long)]
    with frozen.stopped():
        match = node.match(every, prefix(1, 4), timeout_s=2).result(WAIT_S)
    assert (match.tokens, match.peer) == (3 * CHUNK, long.address)
    assert node.status()["errors"] == {"LinkError": 1, "DeadlineError": 1, "IncompatibleError": 1}
    node.release(match.key, match.peer).result(WAIT_S)
    assert match.chunk_tokens == 0 and match.errors == {
        closed.address: "LinkError",
        frozen.address: "DeadlineError",
        plain.address: "IncompatibleError",
    }
    miss = node.match([short.address, closed.address], prefix(2, 4)).result(WAIT_S)
    assert miss == kvlink.Match(0, None, None, CHUNK, {closed.address: "LinkError"})


def test_a_daemon_can_be_its_own_store(fleet):
    node = fleet.node(**settings())
    src, dst = kv.source(node, SPEC), kv.poisoned(node, SPEC)
    save(node, node, src, prefix(1, 2))
    assert load(node, node, src, dst, prefix(1, 2)) == 2


@pytest.mark.parametrize(
    ("tokens", "more", "named"),
    [
        ([1], {"tag": ""}, "tag"), ([1.0], {}, "token_ids"), (["1"], {}, "token_ids"),
        ("text", {}, "token_ids"), ([-1], {}, "token_ids"), ([1 << 32], {}, "token_ids"),
        (torch.ones(1, 4, dtype=torch.long), {}, "token_ids"), (None, {}, "token_ids"),
        (range(1 << 40), {}, "token_ids"), ([1], {"salt": 7}, "salt"),
        ([1], {"extras": {-1: "x"}}, "extras"), ([1], {"extras": ["x"]}, "extras"),
    ],
)  # fmt: skip
def test_a_bad_prefix_is_refused_by_name(tokens, more, named):
    with pytest.raises(kvlink.InvalidRequestError, match=named):
        kvlink.Prefix(tokens, **{"tag": "model"} | more)


def test_a_bad_save_is_refused_by_name_and_nothing_is_lost(fleet, node, src, dst):
    store = fleet.node(**settings(4))
    save(node, store, src, prefix(1, 4))
    for spec, region, named in (
        (SPEC, (range(9),), "prefix has only 64"),
        (SPEC, ([99] * 8,), "block 99"),
        (SPEC, (range(8), None, [0]), "every layer"),
        (SPEC.but(tag="other"), (range(8),), "tag differs"),
        (SPEC.but(dtype=torch.int16), (range(8),), "another shape: dtype"),
        (SPEC.but(layers=3), (range(8),), "another shape: layers"),
        (SPEC.but(heads=4), (range(8),), "another shape: heads"),
        (SPEC.but(axes="kv block *", block_size=5), (range(8),), "not a multiple"),
    ):
        with pytest.raises(kvlink.KVLinkError, match=named):
            node.save(store.address, prefix(2, 4), kv.source(node, spec).region(*region)).result()
    assert load(node, store, src, dst, prefix(1, 4)) == 4


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"store_bytes": "3 lots"}, "store_bytes cannot be"),
        ({"store_bytes": "1MiB", "store_path": "x"}, "go together"),
        ({"store_path": "x", "store_disk_bytes": "1GB"}, "needs store_bytes"),
        ({"store_bytes": "1MiB", "store_path": __file__, "store_disk_bytes": 1}, "store_path"),
    ],
)
def test_a_bad_setting_is_refused_by_name(given, named):
    with pytest.raises(kvlink.InvalidRequestError, match=named):
        kvlink.start(**given)


def test_the_claims_of_a_writer_that_dies_before_it_sends_go_with_its_link(fleet, node, src):
    class Never:
        def query(self):
            return False

    store, writer = fleet.node(**settings()), fleet.node()
    relay, region = fleet.relay(store.address), kv.source(writer, SPEC).region(range(8))
    saving = writer.save(relay.address, prefix(1, 4), region, timeout_s=600, ready=Never())
    until(lambda: keys(store), "its claim")
    relay.cut()
    assert isinstance(saving.exception(WAIT_S), kvlink.LinkError)
    until(lambda: save(node, store, src, prefix(1, 4)).nbytes, "the claim to go")
