"""Connections that prove nothing cost a bounded amount, and do not keep a real peer out."""

import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvlink import address
from kvlink.link import server
from kvlink.wire import peer as protocol
from tests.support.nodes import WAIT_S, until

CROWD = 3 * server._MAX_STRANGERS
START_TLS = protocol.encode(protocol.StartTls())


def head(length):
    return struct.pack("<4sI", b"KVLK", length)


OPENINGS = {
    "silent": b"",
    "half a message": head(8000) + bytes(4000),
    "half a TLS handshake": (head(len(START_TLS)) + START_TLS).ljust(256, b"\0") + b"\x16\x03",
    "a huge length": head(0xFFFFFFFF) + bytes(4000),
    "garbage": bytes(range(256)),
}


def costs(pid):
    """Threads, descriptors and resident MiB."""
    words = Path(f"/proc/{pid}/status").read_text().split()
    threads, kib = (int(words[words.index(name) + 1]) for name in ("Threads:", "VmRSS:"))
    return threads, len(os.listdir(f"/proc/{pid}/fd")), kib / 1024


def connect(fleet, node, opening):
    sock = fleet.enter_context(socket.create_connection(address.split(node.address), WAIT_S))
    sock.sendall(opening)
    return sock


@pytest.mark.parametrize("opening", OPENINGS)
def test_a_crowd_of_strangers_is_bounded_and_a_peer_still_links(fleet, daemons, tls, opening):
    settings = tls | {"secret": "s", "peer_timeout_s": 60}  # so only the cap can make room
    served, d = daemons.get(**settings), fleet.node(**settings)
    idle = seen = costs(served.pid)
    crowd = [connect(fleet, served, OPENINGS[opening]) for _ in range(CROWD)]
    with ThreadPoolExecutor(1) as pool:
        linking = pool.submit(d.link, served.address, transport="tcp", timeout_s=WAIT_S)

        def linked():
            nonlocal seen
            seen = tuple(map(max, seen, costs(served.pid)))
            return linking.done()

        until(linked)
        linking.result()
    most = server._MAX_STRANGERS + 16
    assert seen[0] <= most and seen[1] <= idle[1] + most and seen[2] <= idle[2] + 48, (idle, seen)
    for sock in crowd:
        sock.close()
    d.close()
    until(lambda: costs(served.pid)[1] <= idle[1], "the descriptors to be closed")


@pytest.mark.parametrize("opening", list(OPENINGS)[:3])
def test_a_stranger_is_hung_up_on_at_the_deadline(fleet, tls, opening):
    sock = connect(fleet, fleet.node(peer_timeout_s=0.3, **tls), OPENINGS[opening])
    try:
        heard = sock.makefile("rb").read()
    except ConnectionResetError:
        heard = b""
    assert len(heard) < 512
