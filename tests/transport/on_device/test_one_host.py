"""KV between two processes on one host, of which at least one has a device."""

from pathlib import Path

import pytest
import torch

import kvlink
from kvlink.link.access import Grants
from tests.support import kv
from tests.support.kv import LARGE, PAGED
from tests.support.nodes import WAIT_S


def test_an_engines_registered_tensors_are_pulled_and_pushed(engine, node, device, pulled):
    p, d = engine(device), node()
    src, dst = p.source(), kv.poisoned(d, device=device)
    assert pulled(d, p.address, src, dst) == ("device_ipc",)
    into = f"kvlink.Region({dst.cache.id}, [0, 11], range(3, 14))"
    push = f"node.push({d.address!r}, src.region([5, 6], 11), {into})"
    assert p(f"{push}.result().paths") == ["device_ipc"]
    dst.receives(src, [5, 6], [0, 11], 11, range(3, 14))
    dst.verify()
    assert d.check(p.address).why == ""


def test_two_devices_use_device_ipc_or_say_why_not(engine, node, kind, pulled):
    p, d = engine(f"{kind}:0"), node()
    src = p.source()
    for index in range(min(2, torch.accelerator.device_count()))[::-1]:
        paths = pulled(d, p.address, src, kv.poisoned(d, device=f"{kind}:{index}"))
        assert paths == (
            ("socket",) if "no device_ipc" in d.check(p.address).why else ("device_ipc",)
        )


@pytest.mark.parametrize("first", ["source", "destination"])
def test_caches_that_come_after_the_link_use_device_ipc_at_once(make_pair, verb, first):
    pair = make_pair("local")
    pair.to_p(), pair.to_d()
    if first == "source":
        src, dst = pair.source(), pair.poisoned()
    else:
        dst, src = pair.poisoned(), pair.source()
    assert pair.move(verb, src, ([3, 1],), dst, ([0, 5],)).paths == ("device_ipc",)
    dst.receives(src, [3, 1], [0, 5])
    dst.verify()


@pytest.mark.parametrize("way", ["tcp", "local"])
def test_two_ranks_reshard_into_one_of_another_order_and_block_size(node, mode, device, way):
    shards = [kvlink.Shard(layers=4, heads=4, tp_size=2, tp_rank=rank) for rank in range(2)]
    ranks, d = [node(mode) for _ in shards], node()
    sources = [
        kv.place(rank, PAGED.but(shard=shard), device=device).fill(1)
        for rank, shard in zip(ranks, shards, strict=True)
    ]
    whole = kvlink.Shard(layers=4, heads=4)
    spec = PAGED.but(heads=4, block_size=5, order="block kv head token dim", shard=whole)
    dst = kv.poisoned(d, spec, device=device)
    for rank, src in zip(ranks, sources, strict=True):
        rank.publish("request", src.region([9, 0, 4], 21))
        dst.receives(src, [9, 0, 4], [3, 7, 1, 0, 8], 21)
    links = [d.link(rank.address, transport=way) for rank in ranks]
    result = d.pull(links, "request", dst.region([3, 7, 1, 0, 8], 21)).result(WAIT_S)
    assert result.paths == ({"tcp": "socket", "local": "device_ipc"}[way],)
    dst.verify()


@pytest.mark.parametrize("way", ["tcp", "local"])
def test_each_layer_lands_when_it_is_ready(make_pair, way, verb):
    pair = make_pair(way)
    src, dst = pair.source(), pair.poisoned()
    if verb == "pull":
        giving = pair.p.publish("request", src.region([4, 1]), layered=True)
        landing = pair.d.pull(pair.to_p(), "request", dst.region([0, 7]))
    else:
        landing = pair.d.expect("request", dst.region([0, 7]))
        giving = pair.p.push(pair.to_d(), src.region([4, 1]), "request", layered=True)
    for layer in (2, 0, 3, 1):
        giving.layer_ready(layer)
        landing.layer(layer).result(WAIT_S)
        dst.receives(src, [4, 1], [0, 7], layers=[layer])
        dst.verify()
    assert landing.result(WAIT_S).paths == (pair.path,)


def test_a_daemon_with_no_device_gives_and_takes_without_torch_or_the_socket(
    fleet, node, device, verb
):
    served = fleet.serve(small_bytes=0)
    store, engine = fleet.connect(served), node()
    ours, theirs = kv.source(engine, LARGE, device=device), kv.poisoned(store, LARGE)
    out, back = (range(63, 3, -1), range(60)), (range(20), range(1, 41, 2))
    if verb == "pull":
        saved = store.pull(engine.address, ours.remote(out[0]), theirs.region(out[1]))
    else:
        saved = engine.push(store.address, ours.region(out[0]), theirs.remote(out[1]))
    assert saved.result(60).paths == ("mapped",)
    theirs.receives(ours, *out)
    theirs.verify()
    if verb == "pull":
        loaded = engine.pull(store.address, theirs.remote(back[0]), ours.region(back[1]))
    else:
        loaded = store.push(engine.address, theirs.region(back[0]), ours.remote(back[1]))
    assert loaded.result(60).paths == ("mapped",)
    ours.receives(theirs, *back)
    ours.verify()
    assert "libtorch" not in Path(f"/proc/{served.pid}/maps").read_text()


def test_a_daemon_that_names_a_device_reads_a_peers_into_its_host_cache(node, device, pulled):
    store, engine = node("standalone", devices=device), node()
    assert store.status()["staging_bytes"] > 0
    src = kv.source(engine, device=device)
    assert pulled(store, engine.address, src, kv.poisoned(store)) == ("device_ipc",)


@pytest.mark.parametrize("where", ["device", "host"])
def test_a_peer_reads_the_new_memory_of_a_cache_that_has_slept(engine, node, device, where, pulled):
    p, d = engine(device), node()
    src = p.source(allocated=True, device=device if where == "device" else "cpu")
    dst = kv.poisoned(d, device=device)
    before = pulled(d, p.address, src, dst)
    p("src.cache.sleep(), src.cache.wake(), src.fill(6).nbytes")
    assert pulled(d, p.address, src.fill(6), dst) == before


def test_small_kv_of_several_regions_leaves_a_device_in_one_round_trip(fleet, device, monkeypatch):
    fetched, real = [], Grants.fetch
    monkeypatch.setattr(Grants, "fetch", lambda *args: fetched.append(real(*args)) or fetched[-1])
    p, d = (fleet.node(max_staging_bytes=32 << 20) for _ in range(2))
    sources = [kv.source(p, device=on) for on in (device, "cpu", device)]
    lease = p.publish("k", [src.region([4, 1]) for src in sources])
    for consume in (False, True):  # the first waits until the key is ready
        targets = [kv.poisoned(d) for _ in sources]
        regions = [dst.region([0, 7]) for dst in targets]
        assert d.pull(p.address, "k", regions, consume=consume).result(WAIT_S).paths == ("socket",)
    assert fetched[-1] is not None and lease.result(WAIT_S) == "pulled"
    for src, dst in zip(sources, targets, strict=True):
        dst.receives(src, [4, 1], [0, 7])
        dst.verify()
