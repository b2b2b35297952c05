"""Running out of descriptors or threads gives refusals, and the daemon then serves again."""

import contextlib
import os
import threading
import time

import pytest
import torch

import kvlink
from kvlink.entity.entity import Entity
from tests.support import kv
from tests.support.nodes import WAIT_S, Pair, assert_settles, until

SHAPE = 1, (2, 8), torch.uint8


def allocate_until_refused(node):
    caches = []
    with pytest.raises(kvlink.CapacityError):
        while True:
            caches.append(node.allocate(*SHAPE))
    return caches


@pytest.mark.parametrize("control", ["ipc", "tcp"])
def test_a_daemon_with_no_descriptor_left_refuses_and_recovers(fleet, control):
    secret = "s" if control == "tcp" else None
    where = "tcp://127.0.0.1:0" if secret else f"ipc://{fleet.folder()}/control"
    command = "-m", "kvlink", "serve", "--json", "--listen", "127.0.0.1:0", "--control", where
    settings = {"secret": secret} if secret else {}
    served = fleet.python(*command, under=("prlimit", "--nofile=128"), **settings)
    said, peer = served.said(), fleet.node(**settings)
    with kvlink.connect(said["control"], secret=secret) as node:
        caches, clients = allocate_until_refused(node), contextlib.ExitStack()
        with pytest.raises((kvlink.CapacityError, kvlink.LinkError)):
            for _ in range(10):
                clients.enter_context(kvlink.connect(said["control"], secret=secret, timeout_s=1))
        for _ in range(3):
            with pytest.raises(kvlink.KVLinkError):
                peer.link(said["address"], timeout_s=0.3)
        assert served.poll() is None and node.status()["healthy"]
        clients.close()
        for cache in caches:
            cache.free().result(WAIT_S)
        assert peer.check(said["address"]).address == said["address"]
        kvlink.connect(said["control"], secret=secret).close()


STARVED = """
import json, os, resource, sys, kvlink, zmq
import kvlink.client.embedded, kvlink.client.standalone, kvlink.runtime.zeromq
import kvlink.daemon.monitoring.metrics, kvlink.daemon.monitoring.web
resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96))
make, outcomes, taken = eval("lambda: " + sys.argv[1]), [], []
make().close()
try:
    while True:
        taken.append(os.dup(0))
except OSError:
    pass
while taken and "ok" not in outcomes:
    try:
        make().close()
        outcomes.append("ok")
    except kvlink.KVLinkError as error:
        outcomes.append(type(error).__name__)
    os.close(taken.pop())
print(json.dumps(outcomes))
"""


@pytest.mark.parametrize(
    "call",
    [
        "kvlink.start(control='ipc://{folder}/c', metrics='127.0.0.1:0')",
        "kvlink.start(control='tcp://127.0.0.1:0', secret='s')",
        "kvlink.connect('{ipc}', timeout_s=0.5)",
        "kvlink.connect('{tcp}', secret='s', timeout_s=0.5)",
    ],
)
def test_with_any_count_of_descriptors_left_a_host_gets_an_error_or_a_client(fleet, call):
    ipc = fleet.node(control=f"ipc://{fleet.folder()}/c").status()["control"]
    tcp = fleet.node(control="tcp://127.0.0.1:0", secret="s").status()["control"]
    outcomes = fleet.python("-c", STARVED, call.format(folder=fleet.folder(), ipc=ipc, tcp=tcp))
    *refusals, last = outcomes.said()
    assert last == "ok" and refusals and set(refusals) <= {"CapacityError", "LinkError"}


@contextlib.contextmanager
def threads_left(monkeypatch, count):
    start, left = threading.Thread.start, iter(range(count))

    def limited(thread):
        if next(left, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", limited)
        yield


def ours():
    return {t for t in threading.enumerate() if t.name.startswith("kvlink")}


def test_a_start_that_runs_out_of_threads_is_refused_and_leaves_none(monkeypatch):
    before = ours()
    for count in range(7):
        with threads_left(monkeypatch, count), pytest.raises(kvlink.CapacityError, match="thread"):
            kvlink.start()
    until(lambda: ours() <= before, "its threads to end")


def test_transfers_finish_when_no_further_thread_can_be_made(fleet, monkeypatch, verb):
    pair = Pair(fleet.node(small_bytes=0), fleet.node(small_bytes=0), "tcp", "socket", "cpu", [])
    src, dst = pair.source(kv.LARGE), pair.poisoned(kv.LARGE)
    with threads_left(monkeypatch, 0):
        moves = [pair.start(verb, src, ([n],), dst, ([n],)) for n in range(32)]
        assert [move.exception(WAIT_S) for move in moves] == [None] * 32
    dst.receives(src, range(32), range(32))
    dst.verify()


def memfds(pid="self"):
    found = []
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            found.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return sum("memfd:" in target for target in found)


def test_what_a_link_held_is_gone_when_unlink_returns(fleet, mode):
    served = [
        fleet.serve(small_bytes=0, peer_timeout_s=600) for _ in range(1 + (mode != "embedded"))
    ]
    d = fleet.connect(served[1]) if served[1:] else fleet.node(small_bytes=0)
    pair = Pair(fleet.connect(served[0]), d, "local", "mapped", "cpu", served)
    src, dst = pair.source(), pair.poisoned()
    theirs, ours = served[0].pid, served[1].pid if served[1:] else "self"
    before = memfds(theirs), memfds(ours)
    for _ in range(20):
        assert pair.move("pull", src, ([1],), dst, ([2],)).paths == ("mapped",)
        pair.d.unlink(pair.p.address)
        assert memfds(ours) <= before[1]
    until(lambda: memfds(theirs) <= before[0], "the peer to let go too")


def connections(node):
    return sum(len(link["entities"]) for link in node.status()["links"])


def starve_once(monkeypatch, owner, name):
    real, left = getattr(owner, name), [MemoryError()]

    def starved(*arguments):
        if left:
            raise left.pop()
        return real(*arguments)

    monkeypatch.setattr(owner, name, starved)


@pytest.mark.parametrize("mode", ["standalone"])
def test_a_client_that_loses_an_answer_for_want_of_memory_waits_for_its_daemon(pair, monkeypatch):
    expect = pair.d.expect("k", pair.poisoned().region([0]))
    take, served = pair.d._daemon._take, pair.served[1]

    def freeze_and_starve(received):
        monkeypatch.setattr(pair.d._daemon, "_take", take)
        frozen.enter_context(served.stopped())
        raise MemoryError

    with contextlib.ExitStack() as frozen:
        monkeypatch.setattr(pair.d._daemon, "_take", freeze_and_starve)
        lost = pair.d.release("absent")
        until(lambda: pair.d._daemon.closed, "the client to close")
        assert not expect.done()  # the daemon could still write its blocks
    assert {type(each.exception(WAIT_S)) for each in (expect, lost)} == {kvlink.ClosedError}


@pytest.mark.parametrize("mode", ["embedded"])
@pytest.mark.parametrize(
    "place", [(Entity, "intact"), (Entity, "end_job"), (Entity, "rest"), (Entity, "receive")]
)
def test_a_transfer_that_meets_a_memory_error_ends_and_the_next_works(pair, monkeypatch, place):
    src, dst = pair.source(), pair.poisoned()
    pair.move("pull", src, ([1],), dst, ([2],))
    pull = [pair.to_p(), src.remote([1]), dst.region([2])]
    starve_once(monkeypatch, *place)
    assert isinstance(pair.d.pull(*pull).exception(WAIT_S), kvlink.KVLinkError | None)
    # The source may meet it after it has confirmed the pull, and close that connection only then.
    assert_settles(pair.p)
    until(lambda: connections(pair.p) == connections(pair.d), "both ends to agree")
    pair.d.pull(*pull).result(WAIT_S)
    dst.receives(src, [1], [2])
    dst.verify()


def test_a_start_fails_however_late_its_thread_is_refused(monkeypatch):
    def refuse(thread):
        time.sleep(1.2)
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(kvlink.CapacityError, match="cannot start"):
        kvlink.start()
