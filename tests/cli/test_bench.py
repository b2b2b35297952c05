import contextlib
import threading

import numpy as np
import pytest
import torch

import kvlink
from kvlink.cache import layout as layouts
from kvlink.errors import BusyError, CapacityError, NotFoundError
from kvlink.link import scratch
from kvlink.wire import control as calls
from tests.support.devices import standin_environment
from tests.support.nodes import until

pytestmark = pytest.mark.slow  # each starts several processes

SHAPE = ("--layers", 3, "--heads", 3, "--head-size", 5, "--tokens", 100, "--repeats", 2)
LAYOUT = layouts.describe([layouts.Form.dense("uint8", 1, (4, 64))], 2, "block *", None, None)


def borrow(node, source):
    return node._daemon.call(calls.Borrow(calls.PeerRef(source.address, True), LAYOUT, 5), 5)


def test_with_no_address_it_measures_a_daemon_of_its_own(shell):
    report = shell.json("bench", *SHAPE, KVLINK_SMALL_BYTES=0)
    assert (report["tokens"], report["pieces"]) == (112, 3 * 2 * 7)
    assert report["bytes"] == 3 * 2 * 112 * 3 * 5 * 2
    assert (report["transport"], report["paths"]) == ("local", ["mapped"])
    assert report["gb_per_s"] == pytest.approx(report["bytes"] / report["seconds"] / 1e9)
    assert not list(shell.folder.glob("kvlink-*"))


@pytest.mark.parametrize("device", ["cuda", pytest.param("npu", marks=pytest.mark.full)])
def test_on_a_device_it_measures_device_ipc(shell, device):
    env = standin_environment(device) | {"KVLINK_SMALL_BYTES": 0}
    report = shell.json("bench", *SHAPE, "--device", device, **env)
    assert (report["source_device"], report["device"]) == (device, device)
    assert (report["paths"], report["why"]) == (["device_ipc"], "")


@pytest.mark.full
def test_a_peers_blocks_come_from_its_host_to_our_device(shell):
    with kvlink.start() as source:
        asked = "bench", source.address, *SHAPE, "--device", "npu"
        assert "devices    cpu to npu" in shell.text(*asked, **standin_environment("npu"))


def test_a_peer_is_left_with_its_own_caches_and_keys(shell):
    with kvlink.start(secret="s", name="[red]p") as source:
        cache = source.allocate(1, (4, 8), torch.uint8)
        cache.tensors[0].fill_(7)
        lease = source.publish("mine", cache.region([1]), ttl_s=600)
        text = shell.text("bench", source.address, *SHAPE, "--transport", "tcp", KVLINK_SECRET="s")
        assert "[red]p" in text and "tcp (socket)" in text and "GB/s" in text
        until(lambda: [found["id"] for found in source.status()["caches"]] == [cache.id])
        assert not lease.done() and (cache.tensors[0] == 7).all()


def test_wrong_bytes_fail_the_command(shell, monkeypatch):
    right = scratch.content
    monkeypatch.setattr(scratch, "content", lambda start, nbytes: right(start + 8, nbytes))
    with kvlink.start() as source:
        assert "bytes of layer 0 are wrong" in shell.fails("bench", source.address, *SHAPE)


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"max_bench_bytes": 0}, "max_bench_bytes is 0"),
        ({"max_bench_bytes": 4096}, "over its max_bench_bytes (4096)"),
        ({"secret": "s"}, "secret"),
    ],
)
def test_a_peer_that_refuses_says_why_and_allocates_nothing(shell, settings, why):
    with kvlink.start(**settings) as source:
        assert why in shell.fails("bench", source.address, *SHAPE)
        assert not source.status()["caches"]


def test_an_unknown_model_is_wrong_usage(shell):
    assert "llama-3-8b" in shell.fails("bench", "--model", "nope", code=2)


def test_no_two_words_of_the_content_are_alike():
    words = scratch.content(0, 1 << 16).view("<u8")
    assert len(np.unique(words)) == 1 << 13 and words.all()


def test_one_scratch_cache_is_lent_at_a_time_until_its_link_ends():
    with kvlink.start() as source, kvlink.start() as first, kvlink.start() as second:
        borrow(first, source)
        with pytest.raises(BusyError, match="another bench"):
            borrow(second, source)
        first.close()
        until(lambda: not source.status()["caches"])
        lent = borrow(second, source)
        assert [cache["id"] for cache in source.status()["caches"]] == [lent]


def test_a_scratch_cache_expires_while_its_link_lives(monkeypatch):
    monkeypatch.setattr(scratch, "LIFE_S", 0.05)
    with kvlink.start() as source, kvlink.start() as node:
        peer, lent = node.link(source.address), borrow(node, source)
        until(lambda: not source.status()["caches"])
        cache = node.allocate(2, (4, 64), torch.uint8, tag=scratch.TAG)
        with pytest.raises(NotFoundError):
            node.pull(peer, kvlink.Region(lent, [0]), cache.region([0])).result()


def test_a_daemon_answers_while_it_allocates_and_lends_again_after_a_failure(monkeypatch):
    entered, go_on, answered = threading.Event(), threading.Event(), []

    def stalled(*_):
        entered.set()
        answered.append(go_on.wait(4))
        raise CapacityError("no room")

    def ask():
        with contextlib.suppress(CapacityError):
            borrow(node, source)

    with kvlink.start() as source, kvlink.start() as node:
        with monkeypatch.context() as patch:
            patch.setattr(scratch, "allocate", stalled)
            (asker := threading.Thread(target=ask)).start()
            assert entered.wait(5)
            node.check(source.address)
            go_on.set()
            asker.join()
        assert answered == [True]
        assert borrow(node, source) == source.status()["caches"][0]["id"]
