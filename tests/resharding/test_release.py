"""A source rank is released by the last reader, and no sooner."""

import pytest

import kvlink
from tests.resharding.groups import MLA, Deployment, Model, results
from tests.support.nodes import WAIT_S, keys

LATENT = Deployment(order="block token dim")
STAGES = ([0], [1, 2, 3])
CASES = {
    "mla tp4 to tp1": (MLA, LATENT.but(tp=4), LATENT),
    "mla tp1 to tp2": (MLA, LATENT, LATENT.but(tp=2)),
    "tp2pp2 to tp2pp2": (Model(), Deployment(2, STAGES), Deployment(2, STAGES)),
    "tp3 to tp4": (Model(heads=12), Deployment(3), Deployment(4)),
}


def assert_the_last_reader_releases(cluster, sources, readers):
    key, leases = cluster.publish(sources)
    for reader in readers:
        assert all(keys(rank.node) == [key] for rank in sources)
        cluster.pull(reader, sources, key).result(WAIT_S)
        reader.should_hold()
        reader.verify()
    assert results(leases) == ["pulled"] * len(sources)


@pytest.mark.parametrize("case", CASES)
def test_every_source_rank_is_held_until_the_last_reader_is_done(cluster, case):
    model, p, d = CASES[case]
    sources, readers = cluster.sources((model, p, 20)), cluster.destinations((model, d, 20))
    assert_the_last_reader_releases(cluster, sources, readers)


def test_a_reader_that_pulls_twice_counts_once(cluster):
    sources = cluster.sources((Model(), Deployment(2), 20))
    first, second = cluster.destinations((Model(), Deployment(2), 20))
    assert_the_last_reader_releases(cluster, sources, [first, first, second])


def test_a_first_cache_with_no_shard_does_not_make_a_reader_the_whole_group(cluster):
    draft = Model(layers=1, heads=1), Deployment(2, sharded=False), 20
    kinds = draft, (Model(), Deployment(2), 20)
    assert_the_last_reader_releases(cluster, cluster.sources(*kinds), cluster.destinations(*kinds))


def test_two_keys_are_each_consumed_by_their_own_second_stage(cluster):
    (source,) = cluster.sources((Model(), Deployment(), 20))
    readers = cluster.destinations((Model(), Deployment(stages=STAGES), 20))
    (a, a_leases), (b, b_leases) = cluster.publish([source]), cluster.publish([source])
    for reader, key, left in [(0, a, [a, b]), (1, b, [a, b]), (0, b, [a]), (1, a, [])]:
        cluster.pull(readers[reader], [source], key).result(WAIT_S)
        assert keys(source.node) == left
    assert results(a_leases + b_leases) == ["pulled", "pulled"]


def test_a_refused_reader_does_not_count(cluster):
    sources = cluster.sources((Model(), Deployment(2), 20))
    first, second = cluster.destinations((Model(), Deployment(2), 20))
    key, leases = cluster.publish(sources)
    cluster.pull(first, sources, key).result(WAIT_S)
    with pytest.raises(kvlink.IncompatibleError):
        cluster.pull(second, sources[:1], key).result(WAIT_S)
    assert all(keys(rank.node) == [key] for rank in sources)
    cluster.pull(second, sources, key).result(WAIT_S)
    assert results(leases) == ["pulled", "pulled"]


def test_a_reader_that_never_pulls_releases_every_rank(cluster):
    sources = cluster.sources((MLA, LATENT.but(tp=4), 20))
    (reader,) = cluster.destinations((MLA, LATENT, 20))
    key, leases = cluster.publish(sources)
    reader.node.release(key, cluster.links(reader, sources)).result(WAIT_S)
    assert results(leases) == ["released"] * 4


@pytest.mark.parametrize("case", CASES)
def test_a_rank_that_pushes_after_the_expects_it_does_not_feed_have_ended_completes(cluster, case):
    model, p, d = CASES[case]
    for order in (list, reversed):
        sources, into = cluster.sources((model, p, 20)), cluster.destinations((model, d, 20))
        key, expects = cluster.expect(into)
        for rank in order(sources):
            cluster.push(rank, into, key).result(WAIT_S)
        assert [landed.nbytes for landed in results(expects)] == [r.should_hold() for r in into]
        for rank in sources + into:
            rank.verify()
