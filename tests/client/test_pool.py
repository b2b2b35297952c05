import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvlink
from kvlink import BlockPool, CapacityError, InvalidRequestError
from tests.support.nodes import WAIT_S, until

BLOCKS, SIZE = 12, 2


def paged(node):
    return node.allocate(2, (BLOCKS, SIZE), torch.int64, axes="block token")


@pytest.fixture
def node(fleet):
    return fleet.node()


@pytest.fixture
def events(monkeypatch):
    seen, emit = [], kvlink.Client._emit

    def record(node, kind, **fields):
        seen.append({"kind": kind, **fields})
        emit(node, kind, **fields)

    monkeypatch.setattr(kvlink.Client, "_emit", record)
    return seen


@pytest.fixture
def pool(node, events):
    return BlockPool(node, paged(node))


def put(pool, ids, salt=""):
    with pool.reserve(ids, salt=salt) as held:
        held.commit()


def cached(pool, ids, salt=""):
    with pool.reserve(ids, salt=salt) as held:
        return held.cached


class Naive:
    """The pool's rules with no hashes, counts or queue. A prefix is its salt and its tokens."""

    def __init__(self):
        self.index, self.live, self.used, self.clock = {}, {}, {}, 0

    def idle(self):
        return set(range(BLOCKS)) - {block for held in self.live for block in held.blocks}

    def prefixes(self, salt, ids):
        return [(salt, *ids[:stop]) for stop in range(SIZE, len(ids) + 1, SIZE)]

    def hits(self, salt, ids):
        found = [self.index.get(prefix) for prefix in self.prefixes(salt, ids)]
        return found[: [*found, None].index(None)]

    def took(self, idle, blocks):
        """Empty blocks go first, in any order, and then the least recently used."""
        for block in blocks:
            indexed = set(self.index.values())
            assert block in (idle - indexed or {min(idle, key=self.used.get)})
            idle.remove(block)
            self.index = {prefix: at for prefix, at in self.index.items() if at != block}

    def reserve(self, pool, salt, ids):
        hits = self.hits(salt, ids)
        idle = self.idle() - set(hits)
        if -(-len(ids) // SIZE) - len(hits) > len(idle):
            with pytest.raises(CapacityError):
                pool.reserve(ids, salt=salt)
            return
        held = pool.reserve(ids, salt=salt)
        assert (held.cached, len(held.blocks)) == (len(hits) * SIZE, -(-len(ids) // SIZE))
        assert list(held.blocks[: len(hits)]) == hits
        self.took(idle, held.blocks[len(hits) :])
        self.live[held] = {"salt": salt, "ids": ids, "done": len(hits), "void": False}

    def extend(self, held, more):
        idle, before, ids = self.idle(), held.blocks, self.live[held]["ids"] + more
        if -(-len(ids) // SIZE) - len(before) > len(idle):
            with pytest.raises(CapacityError):
                held.extend(more)
            assert held.blocks == before
            return
        held.extend(more)
        assert (held.blocks[: len(before)], len(held.blocks)) == (before, -(-len(ids) // SIZE))
        self.took(idle, held.blocks[len(before) :])
        self.live[held]["ids"] = ids

    def commit(self, held):
        facts = self.live[held]
        prefixes = self.prefixes(facts["salt"], facts["ids"])
        for at in range(facts["done"], 0 if facts["void"] else len(prefixes)):
            self.index.setdefault(prefixes[at], held.blocks[at])
        facts["done"] = len(prefixes)

    def release(self, held):
        del self.live[held]
        for block in reversed(held.blocks):
            self.used[block] = self.clock = self.clock + 1


def announced(events):
    """The blocks that a subscriber believes to be indexed."""
    blocks = {}
    for event in events[1:]:
        if event["kind"] == "pool.stored":
            assert event["block"] not in blocks
            blocks[event["block"]] = event["hash"]
        else:
            assert blocks.pop(event["block"]) == event["hash"]
    return set(blocks)


@pytest.mark.parametrize("seed", range(12))
def test_any_history_agrees_with_a_naive_model(node, pool, events, seed):
    rng, naive = random.Random(seed), Naive()
    failed = node.copy(pool.cache.region([BLOCKS]), pool.cache.region([0]))
    until(failed.done)
    weights = {"reserve": 30, "extend": 8, "commit": 30, "release": 30, "fail": 3, "tag": 1}
    for step in range(400):
        move = rng.choices(list(weights), weights.values())[0]
        ids = rng.choices([0, 1], [6, 1], k=rng.randrange(10))
        held = rng.choice(list(naive.live) or [None])
        if move == "tag":
            pool.cache.tag = f"weights {step % 2}" if not pool.cache.tag else ""
            naive.index.clear()
            for facts in naive.live.values():
                facts["void"] = True
        elif move == "reserve" or held is None:
            naive.reserve(pool, rng.choice(["", "tenant"]), ids)
        elif move == "extend":
            naive.extend(held, ids[:4])
        elif move == "commit":
            held.commit()
            naive.commit(held)
        elif move == "fail":
            held.commit(failed)
            naive.live[held]["void"] = True
        else:
            held.release()
            held.release()
            naive.release(held)
        assert pool.available == len(naive.idle())
    pool.reserve([])
    assert announced(events) == set(naive.index.values())
    assert {event["kind"] for event in events} == {"pool.created", "pool.stored", "pool.removed"}


def test_events_name_each_block_and_its_parent(pool, events):
    put(pool, [1, 2, 1, 2, 3])
    put(pool, [1, 2, 7, 8])
    created, first, second, sibling = events
    assert created == {
        "kind": "pool.created",
        "cache": pool.cache.id,
        "blocks": BLOCKS,
        "block_size": SIZE,
    }
    assert (first["parent"], second["parent"], sibling["parent"]) == (None, *[first["hash"]] * 2)
    assert len({first["hash"], second["hash"], sibling["hash"]}) == 3


def test_only_the_same_tokens_after_the_same_prefix_and_salt_are_shared(pool):
    put(pool, [1, 2, 3, 4], "a")
    assert cached(pool, torch.tensor([1, 2, 3, 4, 5], dtype=torch.int32), "a") == 4
    assert cached(pool, [1, 2, 3], "a") == 2
    for ids, salt in ([3, 4], "a"), ([1, 2], ""), ([1, 2], "a\0"), ([1 + (1 << 32), 2], "a"):
        assert cached(pool, ids, salt) == 0


def test_the_same_tag_again_keeps_the_prefixes(pool):
    put(pool, [1, 2])
    pool.cache.tag = ""
    assert cached(pool, [1, 2]) == 2


@pytest.mark.parametrize("through", ["the cache", "a view"])
def test_nothing_from_before_a_sleep_is_reused(pair, through):
    whole = paged(pair.d)
    view = pair.d.register(whole.tensors, axes="block token")
    pool = BlockPool(pair.d, whole if through == "the cache" else view)
    put(pool, [1, 2])
    with pool.reserve([3, 4]) as early, pool.reserve([5, 6]) as late:
        whole.sleep()
        with pytest.raises(kvlink.BusyError, match="asleep"):
            pool.reserve([1, 2])
        whole.wake()
        early.commit()
        put(pool, [7, 8])
        late.commit()
    assert [cached(pool, [n, n + 1]) for n in (1, 3, 5, 7)] == [0, 0, 0, 2]


def test_a_pull_moves_only_the_missing_tokens(pair):
    source, pool = paged(pair.p), BlockPool(pair.d, paged(pair.d))
    for tensor in source.tensors:
        tensor.copy_(torch.arange(1, 1 + BLOCKS * SIZE).view(BLOCKS, SIZE))
    for tokens, moved in (5, 5), (10, 6), (10, 0):
        lease = pair.p.publish("key", source.region(range(BLOCKS), tokens))
        with pool.reserve(range(tokens)) as held:
            held.commit(transfer := pair.d.pull(pair.to_p(), "key", held.missing))
            assert transfer.result(WAIT_S).tokens == moved
            for tensor in pool.cache.tensors:
                found = tensor[list(held.blocks)].flatten()[:tokens]
                assert found.tolist() == list(range(1, tokens + 1))
        assert (lease.result(WAIT_S), pool.available) == ("pulled", BLOCKS)


@pytest.mark.parametrize("end", ["cancelled", "failed", "landed"])
def test_released_blocks_stay_out_until_their_transfer_has_ended(pair, events, end):
    source, pool = paged(pair.p), BlockPool(pair.d, paged(pair.d))
    ids = range(BLOCKS * SIZE)
    lease = pair.p.publish("key", source.region(range(BLOCKS)), layered=True)
    lease.layer_ready(0)
    with pool.reserve(ids) as held:
        held.commit(transfer := pair.d.pull(pair.to_p(), "key", held.missing))
        transfer.layer(0).result(WAIT_S)
        held.commit()
    with pytest.raises(CapacityError, match="0 of the 12"):
        pool.reserve(ids[:SIZE])

    ends = {"cancelled": transfer.cancel, "failed": lease.cancel}
    ends.get(end, lambda: lease.layer_ready(1))()
    until(transfer.done)
    if end == "landed":
        until(lambda: len(announced(events)) == BLOCKS, "the events, with no call to the pool")
    assert pool.available == BLOCKS
    assert cached(pool, ids) == (len(ids) if end == "landed" else 0)
    lease.cancel()


def test_threads_never_see_each_others_blocks_change(pool):
    contents, hits = [None] * BLOCKS, []

    def work(seed):
        rng = random.Random(seed)
        for _ in range(300):
            ids = rng.choices([0, 1], k=3 * SIZE)
            wanted = [ids[:stop] for stop in range(SIZE, len(ids) + 1, SIZE)]
            with pool.reserve(ids) as held:
                for at in range(held.cached // SIZE, 3):
                    contents[held.blocks[at]] = wanted[at]
                held.commit()
                assert [contents[block] for block in held.blocks] == wanted
                hits.append(held.cached)

    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval_s)
    assert any(hits)
    assert pool.available == BLOCKS


@pytest.mark.parametrize(
    "ids", ["text", b"12345678", {1, 2}, [1.5], [1 << 70], None, torch.ones(1, 2).long()], ids=repr
)
def test_what_is_not_a_list_of_token_ids_is_refused(pool, ids):
    with pytest.raises(InvalidRequestError, match="flat sequence of integers"):
        pool.reserve(ids)
    assert pool.available == BLOCKS


def test_misuse_is_refused_by_name(fleet, node, pool):
    (released := pool.reserve([1, 2])).release()
    for call, cause in (
        (lambda: BlockPool(node, pool.cache), "already has a pool"),
        (lambda: BlockPool(fleet.node(), paged(node)), "its live cache"),
        (lambda: BlockPool(node, node.allocate(1, (4, 4), torch.int8)), "nor a block_size"),
        (lambda: pool.reserve([1], salt=7), "salt must be a str"),
        (lambda: pool.reserve([]).commit("key"), "takes transfers"),
        (released.commit, "was released"),
        (lambda: released.missing, "was released"),
        (lambda: released.extend([1]), "was released"),
    ):
        with pytest.raises(InvalidRequestError, match=cause):
            call()
