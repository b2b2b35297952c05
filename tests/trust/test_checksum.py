"""With the checksum, a damaged byte is an error and never a success."""

import socket

import pytest

import kvlink
from kvlink.runtime.channel import Channel
from kvlink.wire import peer as protocol
from tests.support import kv
from tests.support.nodes import WAIT_S


def flip(chunk, at):
    return chunk[:at] + bytes([chunk[at] ^ 1]) + chunk[at + 1 :]


def spoil_kv(chunk, _):
    return flip(chunk, 5000) if len(chunk) > 6000 else chunk


@pytest.mark.parametrize("asks", ["p", "d", "neither"])
def test_either_end_turns_it_on_and_both_hear_of_damaged_kv(fleet, verb, asks):
    p, d = (fleet.node(checksum=asks == name) for name in "pd")
    src, dst = kv.source(p), kv.poisoned(d)
    relay = fleet.relay((p if verb == "pull" else d).address)
    link = (d if verb == "pull" else p).link(relay.address, transport="tcp")
    dst.receives(src, [3, 1], [0, 1])

    def start(key):
        if verb == "pull":
            return [d.pull(link, src.remote([3, 1]), dst.region([0, 1]))]
        return [d.expect(key, dst.region([0, 1])), p.push(link, src.region([3, 1]), key)]

    relay.corrupt(spoil_kv)
    for handle in start("damaged"):
        if asks == "neither":  # which shows that the damage is real, and that nothing else finds it
            handle.result(WAIT_S)
        else:
            with pytest.raises(kvlink.LinkError, match="fails its checksum"):
                handle.result(WAIT_S)
    with pytest.raises(AssertionError, match="1 wrong elements"):
        dst.verify()
    for handle in start("whole"):
        handle.result(WAIT_S)
    dst.verify()


@pytest.mark.parametrize("way", ["tcp", "local"])
def test_a_damaged_header_writes_nothing(make_pair, fleet, way):
    """Block 4 becomes block 5, which would be as valid."""
    pair, table = make_pair(way, checksum=True), b"\xc4\x08" + (4).to_bytes(8, "little")
    src, dst, relay = pair.source(), pair.poisoned(), fleet.relay(pair.d.address)
    relay.corrupt(lambda c, _: flip(c, c.index(table) + 2) if table in c else c)
    with pytest.raises((kvlink.InvalidRequestError, kvlink.LinkError)):
        pair.move("push", src, ([3],), dst, ([4],), via=relay)
    pair.move("push", src, ([3],), dst, ([4],), via=relay)
    dst.receives(src, [3], [4])
    dst.verify()


@pytest.mark.parametrize("length", [1, 600])
def test_no_byte_of_a_frame_can_change_unnoticed(length):
    def channel(sock):
        sock.settimeout(WAIT_S)
        made = Channel(sock, "the peer")
        made.checksum = True
        return made

    body, (near, far) = protocol.encode(protocol.Stat("k" * length)), socket.socketpair()
    with near, far:
        channel(near).send(body)
        frame = far.recv(4096)
        near.sendall(frame)
        assert channel(far).receive(4096) == body
    for at in range(len(frame)):
        near, far = socket.socketpair()
        with near, far, pytest.raises(kvlink.KVLinkError, match=r"checksum|does not speak"):
            near.sendall(flip(frame, at))
            channel(far).receive(4096)
