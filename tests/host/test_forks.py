"""A forked child keeps nothing of its parent's kvlink."""

import os
import signal
import socket
import sys
import threading
import time

import pytest
import torch

import kvlink
from kvlink import address
from tests.support.nodes import WAIT_S, links, until

HOST = """
import json, os, sys, time, torch, kvlink
control, peer = sys.argv[1:]
node = kvlink.start(control=control) if peer else kvlink.connect(control)
cache = node.allocate(1, (4, 64), torch.uint8)
if peer:
    node.link(peer)
print("{}")
sys.stdin.readline()
if child := os.fork():
    print(json.dumps({"address": node.address, "child": child}))
time.sleep(600)
"""


def killed_with_a_child(fleet, host):
    host.stdin.write(b"\n")
    said = host.said()
    fleet.callback(os.kill, said["child"], signal.SIGKILL)
    host.kill()
    host.wait()
    return said["address"]


def test_a_killed_clients_caches_go_though_its_child_lives(fleet):
    served = fleet.serve()
    host, watcher = fleet.python("-c", HOST, served.control, ""), fleet.connect(served)
    host.said()
    assert len(watcher.status()["caches"]) == 1
    killed_with_a_child(fleet, host)
    until(lambda: not watcher.status()["caches"], "the dead client's cache to go")


def test_a_killed_daemons_ports_links_and_clients_end_though_its_child_lives(fleet):
    control, peer = f"ipc://{fleet.folder()}/control", fleet.node(peer_timeout_s=600)
    host = fleet.python("-c", HOST, control, peer.address)
    host.said()
    with kvlink.connect(control) as client:
        expect = client.expect("k", client.allocate(1, (4, 64), torch.uint8).region([0]))
        where = killed_with_a_child(fleet, host)
        assert isinstance(expect.exception(WAIT_S), kvlink.ClosedError)
    until(lambda: not links(peer, "in"), "the peer to lose its link")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address.split(where))
    assert fleet.node(listen=where, control=control).address == where


def in_a_child(work):
    if not (pid := os.fork()):
        signal.alarm(WAIT_S)
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_forks_in_the_middle_of_transfers_disturb_neither_parent_nor_child(pair):
    src, dst, stop, moved = pair.source(), pair.poisoned(), threading.Event(), []
    usual_s = 0.005

    def traffic():
        while not stop.is_set():
            moved.append(pair.start("pull", src, ([1],), dst, ([2],)).exception(WAIT_S))

    def child():
        assert sys.getswitchinterval() == usual_s
        with pytest.raises(kvlink.ClosedError):
            pair.d.status()
        pair.d.close()
        with kvlink.start() as own:
            own.check(own.address)

    (thread := threading.Thread(target=traffic)).start()
    try:
        until(lambda: moved)
        assert [in_a_child(child) for _ in range(10)] == [0] * 10
    finally:
        stop.set()
        thread.join()
    assert set(moved) == {None}
    dst.receives(src, [1], [2])
    dst.verify()


def test_a_child_does_not_keep_the_tcp_ports_of_control_and_events(fleet):
    node = fleet.node(control="tcp://127.0.0.1:0", events="tcp://127.0.0.1:0", secret="s")
    ports = {name: node.status()[name] for name in ("control", "events")}
    hearing, telling = os.pipe()
    if not (child := os.fork()):
        os.write(telling, b"+")
        time.sleep(600)
        os._exit(0)
    fleet.callback(os.waitpid, child, 0)
    fleet.callback(os.kill, child, signal.SIGKILL)
    os.read(hearing, 1)
    for fd in (hearing, telling):
        os.close(fd)
    node.close()
    fleet.node(**ports, secret="s")
    kvlink.connect(ports["control"], secret="s").close()
