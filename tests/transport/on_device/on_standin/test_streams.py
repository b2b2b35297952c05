"""Order on the device, which only the stand-in lets a test hold still."""

import contextlib
import time

import pytest
import torch
from standin import rules

import kvlink
from tests.support import kv
from tests.support.kv import LARGE, PAGED
from tests.support.nodes import WAIT_S, assert_settles, until

pytestmark = pytest.mark.parametrize("mode", ["embedded"])
SCATTERED = range(0, 64, 2)


@pytest.mark.parametrize("busy", ["source", "destination"])
def test_a_transfer_waits_for_what_the_engine_has_queued(pair, busy, kind):
    module = torch.get_device_module(kind)
    src, dst = pair.source(), pair.poisoned()
    link = pair.to_p() if busy == "destination" else pair.to_d()
    with module.stream(stream := module.Stream()):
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


@pytest.mark.parametrize("busy", ["source", "destination"])
def test_a_small_pull_by_key_waits_for_it_too(make_pair, busy, kind):
    pair, module = make_pair("small"), torch.get_device_module(kind)
    src = pair.source() if busy == "source" else kv.source(pair.p)
    dst = kv.poisoned(pair.d) if busy == "source" else pair.poisoned()
    filled, link = src if busy == "source" else dst, pair.to_p()
    with module.stream(stream := module.Stream()):
        for tensor in filled.tensors:
            tensor.fill_(5)
        pair.p.publish("k", src.region([1]))
        pull = pair.d.pull(link, "k", dst.region([2]))
    time.sleep(0.05)
    assert not pull.done()
    stream.synchronize()
    pull.result(WAIT_S)
    for reference in filled.reference.values():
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
    transfer = pair.start(verb, src, (range(32),), dst, (SCATTERED,), via=relay)
    relay.wait_stalled()
    until(lambda: any(s.done < s.queued for s in rules.streams), "a write to be queued")
    wait = rules.Event.synchronize
    monkeypatch.setattr(rules.Event, "synchronize", lambda event: (time.sleep(0.1), wait(event)))
    transfer.cancel()
    with pytest.raises(kvlink.CancelledError):
        transfer.result(WAIT_S)
    dst.poison()
    relay.resume()
    assert_settles(pair.p)
    assert_settles(pair.d)
    assert all(stream.done == stream.queued for stream in rules.streams)
    dst.verify()


def test_an_npus_tiled_format_is_refused(fleet, mode, kind):
    (tensor := torch.empty(PAGED.shape, device=kind)).format = 29
    refusal = pytest.raises(kvlink.InvalidRequestError, match="NPU format 29")
    with refusal if kind == "npu" else contextlib.nullcontext():
        fleet.node().register([tensor], axes=PAGED.order)
