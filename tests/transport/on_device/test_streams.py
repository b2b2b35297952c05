"""Order and cost on the device, which only the stand-in lets a test hold still and count."""

import sys
import time

import pytest
import torch

import kvlink
from tests.support import kv
from tests.support.kv import LARGE, PAGED
from tests.support.nodes import WAIT_S, assert_settles, until

npu = sys.modules.get("torch_npu")
pytestmark = [
    pytest.mark.skipif(not hasattr(npu, "launched"), reason="needs the stand-in"),
    pytest.mark.parametrize("home", ["embedded"]),
]
SCATTERED = range(0, 64, 2)


@pytest.mark.parametrize("busy", ["source", "destination"])
def test_a_transfer_waits_for_what_the_engine_has_queued(pair, busy, device):
    src, dst = pair.source(), pair.poisoned()
    link = pair.to_p() if busy == "destination" else pair.to_d()
    with torch.Stream(device) as stream:
        for tensor in (src if busy == "source" else dst).tensors:
            tensor.fill_(5)
        if busy == "source":
            transfer = pair.p.push(link, src.region([1]), dst.remote([2]))
        else:
            transfer = pair.d.pull(link, src.remote([1]), dst.region([2]))
    time.sleep(0.05)
    assert not transfer.done()
    stream.synchronize()
    transfer.result(WAIT_S)
    for reference in (src if busy == "source" else dst).reference.values():
        reference.fill_(5)
    dst.receives(src, [1], [2])
    dst.verify()


def test_a_cancelled_transfer_leaves_nothing_queued(make_pair, fleet, verb, monkeypatch):
    pair = make_pair(stripes=1)
    relay, src, dst = (
        fleet.relay(pair.server(verb).address),
        pair.source(LARGE),
        pair.poisoned(LARGE),
    )
    pair.asker(verb).link(relay.address, transport="tcp")
    relay.pause(after=3 << 19)
    before = npu.launched["index_copy_"]
    transfer = pair.start(verb, src, (range(32),), dst, (SCATTERED,), via=relay)
    relay.wait_stalled()
    until(lambda: npu.launched["index_copy_"] > before, "a write to be queued")
    wait = npu.Event.synchronize
    monkeypatch.setattr(npu.Event, "synchronize", lambda event: (time.sleep(0.1), wait(event)))
    transfer.cancel()
    with pytest.raises(kvlink.CancelledError):
        transfer.result(WAIT_S)
    dst.poison()
    relay.resume()
    assert_settles(pair.p)
    assert_settles(pair.d)
    assert all(stream.record_event().query() for stream in npu.streams)
    dst.verify()


def test_layers_of_one_storage_share_a_kernel_and_stay_on_the_device(fleet, home, device):
    node = fleet.node()
    src, dst = (make(node, device=device, allocated=True) for make in (kv.source, kv.poisoned))
    npu.launched.clear()
    node.copy(src.region([7, 1, 4]), dst.region([0, 9, 2])).result(WAIT_S)
    assert npu.launched == {"index_select": 1, "index_copy_": 1, "copy_": 2}  # 2 index uploads
    dst.receives(src, [7, 1, 4], [0, 9, 2])
    dst.verify()


def test_scratch_and_pinned_memory_stay_under_the_cap(fleet, home, device, monkeypatch):
    node, pinned, empty = fleet.node(max_staging_bytes=1 << 19, stripes=4), [], torch.empty
    src, dst = kv.source(node, LARGE), kv.poisoned(node, LARGE, device=device)
    before = set(npu.allocations)

    def counting(*size, pin_memory=False, **options):
        pinned.extend([size[0]] * pin_memory)
        return empty(*size, **options)

    monkeypatch.setattr(torch, "empty", counting)
    node.copy(src.region(range(32)), dst.region(SCATTERED)).result(WAIT_S)
    scratch = [nbytes for mapping, nbytes in npu.allocations.items() if mapping not in before]
    assert pinned and scratch
    assert sum(pinned + scratch) <= node.status()["staging_bytes"] <= 1 << 19


@pytest.mark.parametrize("full", ["p", "d"])
def test_no_room_for_scratch_is_a_capacity_error_and_the_link_goes_on(
    pair, verb, full, device, monkeypatch
):
    src = kv.source(pair.p, device=device if full == "p" else "cpu")
    dst = kv.poisoned(pair.d, device=device if full == "d" else "cpu")
    with monkeypatch.context() as patch:
        patch.setattr(npu, "room_bytes", 0)
        with pytest.raises(kvlink.CapacityError, match="staging buffers on npu:0"):
            pair.move(verb, src, ([1, 3],), dst, ([4, 2],))
    pair.move(verb, src, ([1, 3],), dst, ([4, 2],))
    dst.receives(src, [1, 3], [4, 2])
    dst.verify()


def test_a_tiled_format_is_refused(fleet, home, device):
    tiled = npu.npu_format_cast(torch.empty(PAGED.shape, device=device), 29)
    with pytest.raises(kvlink.InvalidRequestError, match="NPU format 29"):
        fleet.node().register([tiled], axes=PAGED.order)
