"""What only a daemon in a process of its own can do."""

import threading
import time
import types

import pytest
import torch

import kvlink
from tests.support import kv
from tests.support.nodes import WAIT_S, keys, until

ENGINE = """
import json, sys, kvlink
from tests.support import kv
node = kvlink.connect(sys.argv[1])
src = kv.place(node, kv.PAGED).fill(seed=5)
node.publish("k", src.region([7, 2], 13), ttl_s=200, meta=b"first token")
node.expect("never pushed", kv.poisoned(node).region([0]), timeout_s=200)
print(json.dumps(src.cache.id))
sys.stdin.readline()
"""


@pytest.fixture
def mode():
    return "standalone"


def test_a_client_maps_the_daemons_own_memory(pair):
    tensor = pair.p.allocate(1, (4, 1024), torch.int32).tensors[0]

    def files(pid):
        with open(f"/proc/{pid}/maps") as maps:
            for span, access, _, device, inode, *_ in map(str.split, maps):
                if access == "rw-s":
                    yield range(*(int(end, 16) for end in span.split("-"))), (device, inode)

    [ours] = [file for span, file in files("self") if tensor.data_ptr() in span]
    assert ours in [file for _, file in files(pair.served[0].pid)]


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True], ids=["exits", "is killed"])
def test_published_kv_outlives_the_process_that_made_it(pair, fleet, killed):
    engine = fleet.python("-c", ENGINE, pair.served[0].control)
    cache_id = engine.said()
    engine.kill() if killed else engine.stdin.close()
    assert engine.wait(WAIT_S) == (-9 if killed else 0)
    until(lambda: [c["id"] for c in pair.p.status()["caches"]] == [cache_id], "the rest to go")
    assert keys(pair.p) == ["k"]
    src, dst = kv.KV(kv.PAGED, kv.PAGED.tensors()).fill(seed=5), pair.poisoned()
    result = pair.d.pull(pair.to_p(), "k", dst.region([0, 1])).result(WAIT_S)
    assert (result.meta, result.nbytes) == (b"first token", dst.receives(src, [7, 2], [0, 1], 13))
    dst.verify()
    until(lambda: not pair.p.status()["caches"], "the cache to go with its last key")


def test_one_clients_exit_leaves_anothers_caches_alone(pair, fleet):
    src, other = pair.source(), fleet.connect(pair.served[0])
    theirs = kv.source(other)
    other.close()
    until(lambda: [c["id"] for c in pair.p.status()["caches"]] == [src.cache.id])
    theirs.verify()  # mapped tensors stay valid while they are referenced


def test_memory_that_the_daemon_cannot_reach_is_refused(pair):
    for tensor in (torch.zeros(4, 8), pair.d.allocate(1, (4, 8), torch.float32).tensors[0]):
        with pytest.raises(kvlink.InvalidRequestError, match="allocate"):
            pair.p.register([tensor])
    assert not pair.p.status()["caches"]


def test_when_the_daemon_dies_every_handle_fails_and_tensors_stay_valid(fleet):
    served = fleet.serve()
    node = fleet.connect(served)
    src = kv.source(node)
    handles = [node.publish("a", src.region([0])), node.expect("b", src.region([1]))]
    served.kill()
    for handle in handles:
        with pytest.raises(kvlink.ClosedError):
            handle.result(WAIT_S)
    with pytest.raises(kvlink.ClosedError):
        node.status()
    src.verify()


def test_connecting_to_no_daemon_names_the_endpoint(fleet):
    control = f"ipc://{fleet.folder()}/control"
    with pytest.raises(kvlink.KVLinkError, match=control):
        kvlink.connect(control, timeout_s=0.2)


def test_an_embedded_daemon_can_be_given_a_control_socket(fleet):
    control = f"ipc://{fleet.folder()}/private/control"
    node = fleet.node(control=control, name="engine")
    with kvlink.connect(control) as admin:
        assert (admin.address, admin.status()["name"]) == (node.address, "engine")


def test_calls_keep_their_order_when_only_some_are_short_enough_for_the_lifeline(fleet):
    served = fleet.serve()
    node = fleet.connect(served)
    cache, long = node.allocate(1, (4096, 8), torch.uint8), range(4096)
    with served.stopped():  # so that both roads fill up
        expects = []
        for _ in range(300):
            expects.append(node.expect("k", cache.region(long)))
            node.release("k")
    for expect in expects:
        with pytest.raises(kvlink.CancelledError):
            expect.result(WAIT_S)


def test_a_key_whose_event_passed_just_before_the_close_outlives_its_client(pair):
    src, dst, passed = pair.source(), pair.poisoned(), threading.Event()
    address, region = pair.p.address, src.region([7, 2])
    dst.receives(src, [7, 2], [1, 4])
    pair.p.publish("k", region, ready=types.SimpleNamespace(query=passed.is_set))
    time.sleep(0.05)  # by now the event is looked at seldom
    passed.set()
    pair.p.close()
    pair.d.pull(address, "k", dst.region([1, 4])).result(WAIT_S)
    dst.verify()
