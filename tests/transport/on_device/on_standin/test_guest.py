"""What kvlink takes from an engine's device, and what it leaves alone."""

import gc
import threading

import pytest
import torch
from standin import memory, rules

import kvlink
from tests.support import kv
from tests.support.kv import LARGE, PAGED, Spec
from tests.support.nodes import WAIT_S

embedded = pytest.mark.parametrize("mode", ["embedded"])
SCATTERED = range(0, 64, 2)


def on_a_thread(work):
    (thread := threading.Thread(target=work, name="kvlink-test")).start()
    thread.join()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_the_standin_catches_a_bad_guest(kind):
    module, tensor = torch.get_device_module(kind), torch.empty(4, device=f"{kind}:1")
    events = [module.current_stream(1).record_event()]

    def on_the_engines_stream():
        module.set_device(1)
        with module.stream(module.Stream(1)):
            tensor.zero_()

    for work in (tensor.zero_, events[0].query, on_the_engines_stream, module.synchronize):
        on_a_thread(work)
    gc.collect()
    caught, rules.broken[:] = rules.broken[:], []
    expected = ["device None", "device None", "may be the engine's", "device-wide"]
    assert all(part in why for part, why in zip(expected, caught, strict=True))


def test_no_context_opens_on_another_device(engine, node, kind, pulled):
    p, d = engine(f"{kind}:1"), node()
    src = p.source()
    pulled(d, p.address, src, dst := kv.poisoned(d, device=f"{kind}:0"))
    stream = "__import__('torch').get_device_module(device).current_stream(1)"
    p(f"(ready := {stream}.record_event()) and 0")
    into = f"kvlink.Region({dst.cache.id}, [0])"
    for transport in ("local", "tcp"):
        link = f"node.link({d.address!r}, transport={transport!r})"
        p(f"node.push({link}, src.region([1]), {into}, ready=ready).result().nbytes")
    p("node.publish('k', src.region([1]), layered=True, ready=ready).cancel(), node.close()")
    assert p("sorted(__import__('standin').rules.contexts)") == [1]


def test_a_device_with_no_index_in_the_settings_is_the_callers(node, kind):
    before = set(memory.blocks)
    with torch.get_device_module(kind).device(2):
        node(devices=kind)
    assert {block.index for at, block in memory.blocks.items() if at not in before} == {2}


def test_starting_and_closing_leave_the_callers_thread_as_it_was(node, kind):
    before = vars(rules.thread).copy()
    with node(devices=f"{kind}:1") as started:
        assert vars(rules.thread) | before == vars(rules.thread)
        assert (rules.thread.device, rules.thread.relaxed) == (before.get("device"), False)
        started.allocate(1, (4, 4), torch.half, device=f"{kind}:1")
    assert (rules.thread.device, rules.thread.relaxed) == (before.get("device"), False)


@embedded
@pytest.mark.parametrize("way", ["tcp", "local"])
def test_the_engine_captures_a_graph_during_a_transfer(make_pair, way, verb):
    pair = make_pair(way)
    src, dst = pair.source(), pair.poisoned()
    with rules.capture():
        pair.move(verb, src, ([3, 1],), dst, ([0, 5],))
    dst.receives(src, [3, 1], [0, 5])
    dst.verify()


def test_by_default_a_device_gives_under_128_mib_and_all_of_it_at_registration(fleet, device):
    gc.collect()
    tensors, node = PAGED.tensors(device), fleet.node(small_bytes=0)
    before, pinned = set(memory.blocks), set(memory.pinned())
    dst = kv.KV(PAGED, tensors, node.register(tensors, axes=PAGED.order)).poison()
    taken = sum(block.size for at, block in memory.blocks.items() if at not in before)
    assert 100 << 20 < taken <= 128 << 20
    host = sum(nbytes for at, nbytes in memory.pinned().items() if at not in pinned)
    assert host == node.status()["staging_bytes"] <= 256 << 20
    src, link = kv.source(p := fleet.node(small_bytes=0)), node.link(p.address, transport="tcp")
    rules.counts.clear()
    node.pull(link, src.remote([3, 1]), dst.region([0, 5])).result(WAIT_S)
    assert not rules.counts.keys() & {"allocation", "pin", "mapping"}
    node.close()
    assert set(memory.pinned()) == pinned
    assert set(memory.blocks) == before


def test_scratch_shrinks_to_fit_and_otherwise_registration_fails(fleet, device, monkeypatch):
    node, tensors = fleet.node(), LARGE.tensors(device)
    monkeypatch.setattr(memory, "room_bytes", 1 << 20)
    with pytest.raises(kvlink.CapacityError, match=r"staging buffers on \w+:0"):
        node.register(tensors, axes=LARGE.order)
    with pytest.raises(kvlink.CapacityError, match="staging buffers"):
        kvlink.start(devices=device)
    monkeypatch.setattr(memory, "room_bytes", 12 << 20)
    dst = kv.KV(LARGE, tensors, node.register(tensors, axes=LARGE.order)).poison()
    src = kv.source(node, LARGE)
    node.copy(src.region(range(9)), dst.region(SCATTERED[:9])).result(WAIT_S)
    dst.receives(src, range(9), SCATTERED[:9])
    dst.verify()


@pytest.mark.parametrize("fault", ["wrong-kernel", "no-compiler", "no-pinning"])
def test_what_fails_its_trial_is_done_another_way(node, device, kind, monkeypatch, caplog, fault):
    monkeypatch.setattr(rules, "faults", {fault})
    ours = node()
    src, host = kv.source(ours, device=device), kv.poisoned(ours, allocated=True)
    rules.counts.clear()
    ours.copy(src.region([7, 2]), host.region([0, 9])).result(WAIT_S)
    host.receives(src, [7, 2], [0, 9])
    host.verify()
    kept = kind == "cuda" and fault == "no-pinning"
    assert ("kernel" in rules.counts) == kept
    assert ("uses torch's kernels" in caplog.text) == (kind == "cuda" and not kept)


def test_a_device_whose_own_kernels_move_wrong_bytes_is_refused(node, device, monkeypatch):
    monkeypatch.setattr(torch, "index_select", lambda *_, out: out)
    with pytest.raises(kvlink.InvalidRequestError, match="moved wrong bytes"):
        kv.source(node(), device=device)


def test_a_table_too_long_for_the_kernel_goes_by_rows(node, device):
    ours, spec = node(max_staging_bytes=4096), Spec(layers=1, blocks=90, block_size=1, dim=2)
    src, dst = kv.source(ours, spec, device=device), kv.poisoned(ours, spec, device=device)
    rules.counts.clear()
    ours.copy(src.region(range(0, 90, 2)), dst.region(range(89, 0, -2))).result(WAIT_S)
    assert "kernel" not in rules.counts and rules.counts["index_select"] > 1
    dst.receives(src, range(0, 90, 2), range(89, 0, -2))
    dst.verify()


def test_only_allocated_host_caches_are_pinned_and_only_while_awake(node, device):
    ours = node()
    early, theirs = kv.source(ours, allocated=True), kv.source(ours)
    kv.source(ours, device=device)
    late = kv.source(ours, allocated=True)

    def pinned():
        return [side.tensors[0].is_pinned() for side in (early, late, theirs)]

    assert pinned() == [True, True, False]
    early.cache.sleep()
    late.cache.free().result(WAIT_S)
    assert pinned() == [False, False, False]
    early.cache.wake()
    assert pinned() == [True, False, False]
