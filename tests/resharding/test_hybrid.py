"""Several caches under one key: sliding-window, state-space and draft layers."""

import pytest
import torch

import kvlink
from tests.resharding.groups import HND, Deployment, Model, results
from tests.support.nodes import WAIT_S, keys, until

FULL = Model(layers=7, only=(0, 3, 5))
WINDOW = Model(layers=7, heads=2, only=(1, 4), seed=1)
STATE = Model(layers=7, heads=8, dims=(24,), dtype=torch.float32, only=(2,), seed=2)
DRAFT = Model(layers=7, heads=1, dims=(8, 8), dtype=torch.bfloat16, only=(6,), seed=3)
LAYOUTS = {
    "tp1": Deployment(),
    "tp4": Deployment(4, order=HND, block_size=4),
    "tp2pp2": Deployment(2, ([0, 1, 2], [3, 4, 5, 6]), block_size=16),
    "pp3": Deployment(1, ([0, 1], [2], [3, 4, 5, 6]), allocated=True),
}


def kinds(deployment):
    state = deployment.but(order="block token head dim", axes="block * head dim", block_size=1)
    window = deployment.but(start=27)
    return (FULL, deployment, 37), (WINDOW, window, 10), (STATE, state, 1), (DRAFT, deployment, 37)


@pytest.mark.parametrize("prefill", LAYOUTS)
@pytest.mark.parametrize("decode", LAYOUTS)
def test_four_kinds_of_layer_move_as_one_request(cluster, verb, prefill, decode):
    sources = cluster.sources(*kinds(LAYOUTS[prefill]))
    cluster.move(verb, sources, cluster.destinations(*kinds(LAYOUTS[decode])))


@pytest.mark.parametrize("prefill", ["tp2pp2", "pp3"])
@pytest.mark.parametrize("decode", ["tp2pp2", "pp3"])
def test_stages_that_lack_a_kind_can_push_one_after_another(cluster, prefill, decode):
    sources = cluster.sources(*kinds(LAYOUTS[prefill]))
    into = cluster.destinations(*kinds(LAYOUTS[decode]))
    key, expects = cluster.expect(into)
    for rank in sources:
        cluster.push(rank, into, key).result(WAIT_S)
    assert [landed.nbytes for landed in results(expects)] == [rank.should_hold() for rank in into]
    for rank in into:
        rank.verify()


def test_a_kind_that_no_given_stage_holds_is_refused(cluster):
    stages = Deployment(stages=([0, 1, 2, 3, 4, 5], [6]))
    sources = cluster.sources((FULL, stages, 9), (DRAFT, stages, 9))
    into = cluster.destinations((FULL, Deployment(), 9), (DRAFT, Deployment(), 9))
    error = cluster.refusal("pull", sources[:1], into)
    assert "needs layer 6, but the source holds layers []" in str(error)


def test_a_window_of_129_tokens_moves_the_first_two_of_four_blocks(cluster, verb):
    pages = Deployment(axes="kv block *", block_size=128, spare=2)
    sources, into = (
        cluster.sources((WINDOW, pages, 256)),
        cluster.destinations((WINDOW, pages, 256)),
    )
    ours, theirs = sources[0].held[0], into[0].held[0]
    assert len(ours.table) == len(theirs.table) == 4
    theirs.should_hold()  # with no token axis, the end rounds up
    region, to = ours.cache.region(ours.table, 129), theirs.cache.region(theirs.table, 129)
    hand_over(cluster, verb, sources[0], [region], into, [[to]])
    theirs.verify()


def hand_over(cluster, verb, source, regions, ranks, intos):
    if verb == "pull":
        handles = [source.node.publish("key", regions)]
        for rank, into in zip(ranks, intos, strict=True):
            rank.node.pull(cluster.links(rank, [source]), "key", into).result(WAIT_S)
    else:
        handles = [rank.node.expect("key", into) for rank, into in zip(ranks, intos, strict=True)]
        source.node.push(cluster.links(source, ranks), regions, "key").result(WAIT_S)
    results(handles)


class TestSegments:
    """A state tensor whose segments of 4, 4 and 8 are each sharded by themselves."""

    @pytest.fixture(autouse=True)
    def ranks(self, cluster):
        (self.source,) = cluster.sources((STATE, Deployment(), 1))
        self.readers = cluster.destinations((STATE, Deployment(2), 1))
        self.state = torch.arange(3 * 16.0).view(3, 16)
        self.halves = [torch.full((3, 8), -1.0) for _ in self.readers]

    def move(self, cluster, verb, entry, axes):
        def region(rank, tensor, tp_rank, tp, block):
            shard = kvlink.Shard(1, 2, tp_rank, tp)
            cluster.caches.append(rank.node.register([entry(tensor, tp)], axes=axes, shard=shard))
            return [cluster.caches[-1].batch(block)]

        intos = [region(self.readers[i], self.halves[i], i, 2, 1) for i in range(2)]
        regions = region(self.source, self.state, 0, 1, 0)
        hand_over(cluster, verb, self.source, regions, self.readers, intos)

    def test_as_a_tuple_of_views_each_rank_gets_2_2_4(self, cluster, verb):
        def views(tensor, tp):
            segments = tensor.split([4 // tp, 4 // tp, 8 // tp], dim=1)
            return tuple(segment.unflatten(1, (2 // tp, -1)) for segment in segments)

        self.move(cluster, verb, views, "block head dim")
        wanted = [[0, 1, 4, 5, 8, 9, 10, 11], [2, 3, 6, 7, 12, 13, 14, 15]]
        assert [half.tolist() for half in self.halves] == [[[-1] * 8, w, [-1] * 8] for w in wanted]

    def test_as_opaque_pages_it_is_refused(self, cluster, verb):
        with pytest.raises(kvlink.IncompatibleError, match=r"\(16,\) at the source, \(8,\) at"):
            self.move(cluster, verb, lambda tensor, _: tensor, "block *")
        assert all(half.eq(-1).all() for half in self.halves)
        results([rank.node.release("key") for rank in (self.source, *self.readers)])


def test_a_stream_cut_in_the_second_cache_fails_the_whole_request(cluster, fleet, verb):
    small, large = (DRAFT, Deployment(), 8), (Model(layers=7, dims=(256, 256)), Deployment(), 64)
    (source,), (reader,) = cluster.sources(small, large), cluster.destinations(small, large)
    asker, server = (reader, source) if verb == "pull" else (source, reader)
    relay = fleet.relay(server.node.address)
    link = asker.node.link(relay.address, transport="tcp")
    relay.pause(after=64 << 10)  # all of the first cache passes
    if verb == "pull":
        key, _ = cluster.publish([source])
        failing = [reader.node.pull(link, key, reader.regions())]
    else:
        key, failing = cluster.expect([reader])
        failing.append(source.node.push(link, source.regions(), key))
    relay.wait_stalled()
    reader.held[0].should_hold()
    until(lambda: torch.equal(*reader.held[0].memory, *reader.held[0].expected))
    assert not any(transfer.done() for transfer in failing)
    relay.cut(only_stalled=True)
    for transfer in failing:
        with pytest.raises(kvlink.LinkError):
            transfer.result(WAIT_S)
    assert keys(source.node) == ([key] if verb == "pull" else [])
    source.node.release(key).result(WAIT_S)
    asker.node.unlink(link, force=True)
