"""`Cluster.refusal` also checks that no byte moved, and that the keys are still there."""

from dataclasses import replace

import pytest
import torch

import kvlink
from tests.resharding.groups import Deployment, Model

ONE, TWO = Deployment(), Deployment(2)
APART = Deployment(order="block token head dim")
PAGES = Deployment(2, axes="kv block *")
STAGES = Deployment(stages=([0, 1], [2, 3]))

CASES = {
    "fp16 and bf16": ({}, TWO, {"dtype": torch.bfloat16}, ONE, "dtype", " float16", "bfloat16"),
    "two fp8s": (
        *({"dtype": torch.float8_e4m3fn}, ONE, {"dtype": torch.float8_e5m2}, TWO),
        *("dtype", "e4m3", "e5m2"),
    ),
    "heads": ({"heads": 8}, TWO, {"heads": 4}, ONE, "heads", "8", "4"),
    "head size": ({}, TWO, {"dims": (8, 8)}, ONE, "head size", "16", "8"),
    "rope size": ({"dims": (64, 8)}, APART, {"dims": (64, 4)}, APART, "head size", "8", "4"),
    "planes": ({}, ONE, {"dims": (16,)}, APART, "kv", "2", "1"),
    "a draft layer": ({}, TWO, {"layers": 5}, ONE, "layer 4", "[0, 1, 2, 3]"),
    "a draft layer, from stages": ({}, STAGES, {"layers": 5}, ONE, "layer 4", "[0, 1"),
    "named and opaque axes": ({}, TWO, {}, PAGES, "axes", "token head", "* * *"),
    "opaque pages, tp2 to tp1": ({}, PAGES, {}, PAGES.but(tp=1), "opaque", "(8, 2,", "(8, 4,"),
    "opaque pages of two sizes": ({}, PAGES, {}, PAGES.but(block_size=4), "opaque", "(8,", "(4,"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_difference_is_refused_with_its_field_and_both_values(cluster, verb, case):
    ours, p, theirs, d, *words = CASES[case]
    sources = cluster.sources((Model(**ours), p, 16))
    error = cluster.refusal(verb, sources, cluster.destinations((Model(**theirs), d, 16)))
    assert isinstance(error, kvlink.IncompatibleError)
    assert all(word in str(error) for word in words), error


def test_different_counts_of_tokens_are_refused(cluster, verb):
    sources = cluster.sources((Model(), TWO, 21))
    error = cluster.refusal(verb, sources, cluster.destinations((Model(), ONE, 22)))
    assert isinstance(error, kvlink.InvalidRequestError)
    assert "21 tokens at the source, 22 at the destination" in str(error)


def test_one_rank_with_another_tag_is_refused(cluster, verb):
    sources = cluster.sources((Model(), TWO, 16))
    destinations = cluster.destinations((Model(), TWO, 16))
    for rank in sources + destinations:
        rank.held[0].cache.tag = "v1"
    (sources if verb == "pull" else destinations)[1].held[0].cache.tag = "v2"
    error = cluster.refusal(verb, sources, destinations)
    assert isinstance(error, kvlink.IncompatibleError)
    assert all(word in str(error) for word in ("tag", "v1", "v2")), error


def test_opaque_pages_of_crossed_ranks_are_refused(cluster, verb):
    kind = Model(), PAGES, 16
    error = cluster.refusal(verb, cluster.sources(kind)[:1], cluster.destinations(kind)[1:])
    assert isinstance(error, kvlink.IncompatibleError)
    assert all(word in str(error) for word in ("heads", "[0, 1]", "[2, 3]")), error


def test_a_head_that_no_given_peer_holds_is_named(cluster):
    sources = cluster.sources((Model(), Deployment(8), 16))
    into = cluster.destinations((Model(), ONE, 16))
    error = cluster.refusal("pull", sources[:4] + sources[6:], into)
    assert isinstance(error, kvlink.IncompatibleError)
    assert "heads [2] of layer 0 are missing" in str(error)
    cluster.move("pull", sources[:4] + sources[5:], into)  # rank 5 repeats rank 4's head


def test_a_stage_that_is_left_out_is_named(cluster):
    sources = cluster.sources((Model(), STAGES, 16))
    error = cluster.refusal("pull", sources[:1], cluster.destinations((Model(), ONE, 16)))
    assert "needs layer 2, but the source holds layers [0, 1]" in str(error)


def test_a_draft_layer_that_the_source_lacks_can_be_left_out(cluster, verb):
    sources = cluster.sources((Model(), STAGES, 16))
    into = cluster.destinations((Model(layers=5), TWO, 16))
    cluster.move(verb, sources, into, layers=range(4))


def test_a_difference_in_the_second_cache_stops_the_first_too(cluster, verb):
    full, window = Model(only=(0, 2)), Model(only=(1, 3))
    sources = cluster.sources((full, TWO, 16), (window, TWO, 8))
    into = cluster.destinations((full, ONE, 16), (replace(window, dtype=torch.bfloat16), ONE, 8))
    assert "dtype differs" in str(cluster.refusal(verb, sources, into))


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ([0, -1], "block -1 is outside"),
        ([1, 1], "twice"),
        ([0], "outside|past"),
        ([0, 4], "block 4"),
    ],
)
def test_a_bad_destination_table_is_refused_before_any_rank_is_read(cluster, table, cause):
    sources, into = cluster.sources((Model(), TWO, 16)), cluster.destinations((Model(), ONE, 16))
    into[0].held[0].table = table
    with pytest.raises(kvlink.InvalidRequestError, match=cause):
        raise cluster.refusal("pull", sources, into)
