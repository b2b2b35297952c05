"""A message that cannot be read costs its own connection at most."""

import socket

import msgspec
import pytest
import zmq

import kvlink
from kvlink import address
from kvlink.runtime.channel import Channel
from kvlink.wire import peer as protocol
from tests.support.nodes import WAIT_S, keys, links, until

HEAD = 8  # a frame's mark and length; the body follows, as an array that starts with its tag


def errors(node):
    return sum(node.status()["errors"].values())


def dial(node):
    return socket.create_connection(address.split(node.address), timeout=WAIT_S)


@pytest.fixture
def published(pair):
    """Checks afterwards that the link and a key are as they were."""
    src, dst, link = pair.source(), pair.poisoned(), pair.to_p()
    pair.p.publish("k", src.region([3, 1]))
    yield
    assert keys(pair.p) == ["k"]
    assert {link["state"] for link in links(pair.d)} == {"up"}
    dst.verify()
    pair.d.pull(link, "k", dst.region([0, 1])).result(WAIT_S)
    dst.receives(src, [3, 1], [0, 1])
    dst.verify()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "malformed"),
        (msgspec.msgpack.encode([99]), "malformed"),
        (protocol.encode(protocol.Release("k")), "Release in place of Hello"),
        (bytes(10_000), "10000 bytes"),
    ],
    ids=["empty", "unknown", "before the handshake", "too long"],
)
def test_a_bad_first_message_is_refused_with_its_cause(pair, published, body, cause):
    before = errors(pair.p)
    with dial(pair.p) as sock:
        channel = Channel(sock, "the daemon")
        channel.send(body)
        assert cause in protocol.decode(channel.receive(1 << 16)).text
    until(lambda: errors(pair.p) == before + 1, "the error to be counted")


def test_another_protocol_is_told_so_and_hung_up_on(pair, published):
    with dial(pair.p) as sock:
        sock.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert b"does not speak kvlink" in sock.makefile("rb").read()


def test_a_server_of_another_protocol_is_named(pair):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(WAIT_S)
        dst = pair.poisoned()
        transfer = pair.d.pull(address.join(*server.getsockname()), "k", dst.region([0]))
        with server.accept()[0] as sock:
            sock.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            with pytest.raises(kvlink.LinkError, match="does not speak kvlink"):
                transfer.result(WAIT_S)


@pytest.mark.parametrize(
    ("kind", "inbound"),
    [
        (protocol.Fetch, True),
        (protocol.Described, False),
        (protocol.Read, True),
        (protocol.Data, False),
    ],
)
def test_a_spoiled_message_fails_only_its_own_pull(pair, published, fleet, kind, inbound):
    def spoil(chunk, direction):
        tag = chunk[HEAD + 1 : HEAD + 2]
        if direction == inbound and chunk[:4] == b"KVLK" and tag[0] == kind.__struct_config__.tag:
            return chunk[: HEAD + 1] + b"\x7f" + chunk[HEAD + 2 :]
        return chunk

    relay = fleet.relay(pair.p.address)
    link, scrap = pair.to_p(relay), pair.poisoned()
    relay.corrupt(spoil)
    with pytest.raises(kvlink.InvalidRequestError, match="malformed message"):
        pair.d.pull(link, "k", scrap.region([0, 1])).result(WAIT_S)
    for _ in range(8):  # on every connection that the pool has kept
        pair.d.pull(link, "k", scrap.region([0, 1]), consume=False).result(WAIT_S)


@pytest.mark.parametrize("mode", ["standalone"])
def test_the_control_socket_counts_what_it_cannot_read_and_goes_on(pair, published):
    before, bad = errors(pair.p), [[b""], [b"\xc1"], [b"two", b"frames"]]
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        dealer.connect(pair.served[0].control)
        for frames in bad:
            dealer.send_multipart(frames)
        until(lambda: errors(pair.p) == before + len(bad), "the errors to be counted")
