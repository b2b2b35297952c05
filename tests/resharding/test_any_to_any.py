"""Any parallelism and layout to any other. `Cluster.move` checks every byte and every lease."""

import itertools
import random

import pytest
import torch

from tests.resharding.groups import AXES, HND, MLA, NHD, Deployment, Model
from tests.support.tiers import tiered

DTYPES = [torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32]
APART = "block token head dim"
LATENT = Deployment(order="block token dim")


def any_deployment(rng, model):
    tp = rng.choice([n for n in (1, 2, 3, 4, 6) if not model.heads % n or not n % model.heads])
    pp = rng.randint(1, min(3, model.layers, 6 // tp))
    layers = list(range(model.layers))
    if rng.random() < 0.25:
        rng.shuffle(layers)  # interleaved stages
    edges = [0, *sorted(rng.sample(range(1, model.layers), pp - 1)), model.layers]
    names = AXES if len(set(model.dims)) == 1 and rng.random() < 0.6 else AXES[1:]
    names = rng.sample(names, len(names))
    if rng.random() < 0.7:
        names.sort(key="dim".__eq__)
    return Deployment(
        tp,
        tuple(layers[a:b] for a, b in itertools.pairwise(edges)),
        " ".join(names),
        block_size=rng.choice([1, 3, 4, 8, 16, 32]),
        allocated=rng.random() < 0.5,
        start=rng.choice([0, rng.randrange(40)]),
        spare=rng.randrange(2),
    )


@pytest.mark.parametrize("seed", tiered(range(150), quick=20, slow=30))
def test_a_random_deployment_reaches_any_other(cluster, verb, seed):
    rng = random.Random(seed)
    dim = rng.choice([1, 5, 16, 256])
    dims = rng.choice([(dim, dim), (dim, dim), (dim, 4), (dim,)])
    heads, dtype = rng.choice([1, 2, 3, 4, 12]), rng.choice(DTYPES)
    model, tokens = Model(rng.randint(1, 6), heads, dims, dtype, seed=seed), rng.randint(1, 70)
    sources = cluster.sources((model, any_deployment(rng, model), tokens))
    cluster.move(verb, sources, cluster.destinations((model, any_deployment(rng, model), tokens)))


CASES = {
    "tp3 to tp4": (Model(heads=12), Deployment(3), Deployment(4)),
    "tp4 to tp3": (Model(heads=12), Deployment(4), Deployment(3)),
    "one head, tp3 to tp4": (Model(heads=1), Deployment(3), Deployment(4)),
    "three uneven stages to four": (
        Model(layers=7),
        Deployment(stages=([0], [1, 2, 3, 4], [5, 6])),
        Deployment(stages=([0, 1], [2], [3, 4, 5], [6])),
    ),
    "tp3pp2 to tp2pp3": (
        Model(layers=5, heads=6),
        Deployment(3, ([0, 1, 2], [3, 4])),
        Deployment(2, ([0], [1, 2, 3], [4]), HND),
    ),
    "repeated heads on both sides": (Model(heads=2), Deployment(6), Deployment(4)),
    "no shard to tp2": (Model(), Deployment(sharded=False), Deployment(2)),
    "tp2 to no shard": (Model(), Deployment(2), Deployment(sharded=False)),
    "mla tp1 to tp2": (MLA, LATENT, LATENT.but(tp=2, block_size=16)),
    "mla tp2pp2 to tp3": (MLA, LATENT.but(tp=2, stages=([0], [1, 2, 3])), LATENT.but(tp=3)),
    "fused to apart": (
        Model(),
        Deployment(2, order="block kv head token dim"),
        Deployment(order=APART),
    ),
    "apart to fused": (
        Model(),
        Deployment(order=APART),
        Deployment(2, order="block token head kv dim"),
    ),
    "blocks of 32 to 16": (Model(), Deployment(block_size=32), Deployment(block_size=16)),
    "blocks of 16 to 32": (Model(), Deployment(block_size=16), Deployment(block_size=32)),
    "opaque pages, tp2 to tp2pp2": (
        Model(),
        Deployment(2, axes="kv block *"),
        Deployment(2, ([0], [1, 2, 3]), axes="kv block *"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_rank_gets_exactly_its_share(cluster, verb, case):
    model, p, d = CASES[case]
    cluster.move(verb, cluster.sources((model, p, 40)), cluster.destinations((model, d, 40)))


@pytest.mark.parametrize("allocated", [True, False], ids=["allocated", "registered"])
def test_the_usual_axis_orders_reach_each_other(cluster, verb, allocated):
    orders = [NHD, HND, "block kv token head dim", "block kv head token dim", APART]
    model, paths = Model(layers=2, dims=(256, 256)), set()
    for ours, theirs in itertools.product(orders, repeat=2):
        sources = cluster.sources((model, Deployment(order=ours, allocated=allocated), 19))
        into = cluster.destinations((model, Deployment(2, order=theirs, allocated=allocated), 19))
        paths.update(*(result.paths for result in cluster.move(verb, sources, into)))
    local = "mapped" if allocated else "readv"
    assert {"tcp": "socket", "local": local}.get(cluster.transport, cluster.transport) in paths


def test_two_heads_on_four_ranks_are_0_0_1_1_and_each_moves_back_once(cluster, verb):
    one, four = ((Model(heads=2), Deployment(tp), 20) for tp in (1, 4))
    ranks = cluster.destinations(four)
    cluster.move(verb, cluster.sources(one), ranks)
    assert [rank.held[0].heads.tolist() for rank in ranks] == [[0], [0], [1], [1]]

    back = cluster.move(verb, cluster.sources(four), cluster.destinations(one))
    assert sum(result.nbytes for result in back) == 4 * 2 * 20 * 2 * 16 * 2


def test_mla_moves_one_copy_from_four_ranks(cluster, verb):
    sources = cluster.sources((MLA, LATENT.but(tp=4), 20))
    asked = cluster.move(verb, sources, cluster.destinations((MLA, LATENT, 20)))
    assert [result.nbytes for result in asked if result.nbytes] == [4 * 20 * (64 + 8) * 2]


def test_a_stage_with_none_of_the_layers_asked_for_completes(cluster, verb):
    stages = Deployment(stages=([0, 1], [2, 3]))
    sources, into = (
        cluster.sources((Model(), stages, 20)),
        cluster.destinations((Model(), stages, 20)),
    )
    asked = cluster.move(verb, sources, into, layers=[0, 1], pushed=[0, 1])
    assert [bool(result.nbytes) for result in asked] == [True, False]


def test_a_request_of_no_tokens_completes(cluster, verb):
    sources = cluster.sources((Model(), Deployment(2), 0))
    asked = cluster.move(verb, sources, cluster.destinations((Model(), Deployment(4), 0)))
    assert not any(result.nbytes for result in asked)
