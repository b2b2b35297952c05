import os
import re
import time
from pathlib import Path

import pytest
import torch

import kvlink
from kvlink.cache.memory import host as memory
from kvlink.transport import Paths
from tests.support import kv
from tests.support.nodes import WAIT_S, links


def resident(pair, cache):
    """The bytes that the kernel keeps for a cache, and those that each process has mapped in."""
    name, pids = f"memfd:kvlink-{cache.id} ", {os.getpid(), *(s.pid for s in pair.served)}
    files = [fd for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()]
    kept = {fd.stat().st_blocks * 512 for fd in files if name in os.path.realpath(fd)}
    maps = "".join(Path(f"/proc/{pid}/smaps").read_text() for pid in pids)
    return max(kept), [int(kb) << 10 for kb in re.findall(rf"(?s){name}.*?Rss: +(\d+)", maps)]


def asleep(node):
    return [cache["id"] for cache in node.status()["caches"] if cache["asleep"]]


def test_sleep_gives_the_memory_back_in_every_process_and_wake_restores_it(make_pair):
    pair = make_pair("local")
    src, dst = pair.source(kv.LARGE, allocated=True), pair.poisoned(kv.LARGE)
    assert pair.move("pull", src, ([1],), dst, ([1],)).paths == ("mapped",)
    dst.receives(src, [1], [1])
    pulse, (kept, mapped) = links(pair.d)[0]["entities"][0], resident(pair, src.cache)
    assert kept == src.nbytes and len(mapped) >= 2 and all(mapped)

    src.cache.sleep()
    src.cache.sleep()
    assert resident(pair, src.cache) == (0, [0] * len(mapped))
    assert asleep(pair.p) == [src.cache.id]
    src.tensors[0][0].fill_(7)  # an engine that did not leave it alone

    src.cache.wake()
    assert (resident(pair, src.cache)[0], asleep(pair.p)) == (src.nbytes, [])
    assert not any(tensor.any() for tensor in src.tensors)
    src.fill().cache.wake()
    assert pair.move("pull", src, ([2],), dst, ([3],)).paths == ("mapped",)
    dst.receives(src, [2], [3])
    dst.verify()
    assert pulse in links(pair.d)[0]["entities"]


def test_sleep_ends_the_keys_and_the_cache_is_refused_by_name_until_it_wakes(pair):
    p, src, dst = pair.p, pair.source(), pair.poisoned()
    pair.move("pull", src, ([0],), dst, ([0],))
    dst.receives(src, [0], [0])
    lease, expect = p.publish("k", src.region([1]), keep=True), p.expect("e", src.region([2]))
    src.cache.sleep()
    assert lease.result(WAIT_S) == "released"
    with pytest.raises(kvlink.CancelledError):
        expect.result(WAIT_S)
    for refused in (
        lambda: p.publish("k", src.region([1])),
        lambda: p.copy(src.region([1]), src.region([2])).result(WAIT_S),
        lambda: pair.move("pull", src, ([1],), dst, ([1],)),
        lambda: pair.reversed().move("push", dst, ([1],), src, ([1],)),
    ):
        with pytest.raises(kvlink.BusyError, match=f"cache {src.cache.id} is asleep"):
            refused()
    src.cache.tag = dst.cache.tag = "v2"
    src.cache.wake()
    pair.move("pull", src.fill(), ([1],), dst, ([1],))
    dst.receives(src, [1], [1])
    dst.verify()


def test_sleep_and_a_new_tag_are_refused_at_both_ends_between_a_transfers_stripes(pair):
    src, dst = pair.source(), pair.poisoned()
    push = pair.start("push", src, ([1],), dst, ([2],), layered=True)
    push.layer_ready(0)
    push.layer(0).result(WAIT_S)
    for cache in (src.cache, dst.cache):
        with pytest.raises(kvlink.BusyError, match=f"cache {cache.id} has transfers running"):
            cache.sleep()
        with pytest.raises(kvlink.BusyError, match=f"cache {cache.id} has transfers running"):
            cache.tag = "v2"
    for layer in (1, 2, 3):
        push.layer_ready(layer)
    assert push.result(WAIT_S).nbytes == dst.receives(src, [1], [2])
    dst.verify()
    dst.cache.sleep()
    dst.cache.free().result(WAIT_S)
    with pytest.raises(kvlink.NotFoundError):
        dst.cache.wake()


def test_views_sleep_with_their_allocation_and_alone_they_keep_their_memory(pair):
    whole = pair.p.allocate(1, (2, 4, 8), torch.int32)
    first, second = (pair.p.register([half]) for half in whole.tensors[0].fill_(5))
    first.sleep()
    assert asleep(pair.p) == [first.id] and whole.tensors[0].eq(5).all()
    lease = pair.p.publish("k", second.region([1]))
    whole.sleep()
    assert asleep(pair.p) == [whole.id, first.id, second.id]
    assert lease.result(WAIT_S) == "released"
    second.wake()
    assert asleep(pair.p) == [] and resident(pair, whole)[0] > 0


def test_registered_tensors_are_left_to_the_engine_and_must_come_back_in_place(fleet):
    src = kv.source(fleet.node())
    src.cache.sleep()
    src.cache.wake()
    src.verify()
    src.cache.sleep()
    src.tensors[0].untyped_storage().resize_(0)
    with pytest.raises(kvlink.InvalidRequestError, match="register it again"):
        src.cache.wake()


@pytest.mark.parametrize("mode", ["embedded"])
def test_a_wake_without_room_takes_nothing_and_can_be_repeated(pair, monkeypatch):
    cache = pair.p.allocate(1, (8, 1 << 20), torch.uint8)
    cache.sleep()
    with monkeypatch.context() as patch:  # the room runs out half way
        rooms = iter([1 << 30, 1 << 20])
        patch.setattr(memory, "_STEP", 4 << 20)
        patch.setattr(memory, "_rooms", lambda: [next(rooms)])
        with pytest.raises(kvlink.CapacityError, match="cannot allocate 8388608 bytes"):
            cache.wake()
    assert (resident(pair, cache)[0], asleep(pair.p)) == (0, [cache.id])
    cache.wake()
    assert resident(pair, cache)[0] == 8 << 20


def test_sleep_waits_until_the_paths_have_forgotten_freed_views(fleet, monkeypatch):
    forget, forgotten = Paths.forget, []

    def slowly(paths, view):
        time.sleep(0.02)
        forgotten.append(forget(paths, view))

    monkeypatch.setattr(Paths, "forget", slowly)
    node = fleet.node()
    cache = node.allocate(1, (2, 8), torch.uint8)
    for view in [node.register(cache.tensors) for _ in range(80)]:
        view.free()
    cache.sleep()
    assert len(forgotten) == 81
