"""Nothing is served before the secret is proved, and nothing beyond what was published."""

import contextlib
import itertools
import json
import logging
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

import kvlink
from kvlink import address
from kvlink.runtime.channel import Channel
from kvlink.settings import Settings
from kvlink.transfer.leg import Leg
from kvlink.wire import peer as protocol
from tests.support import kv
from tests.support.nodes import WAIT_S, keys, links, until

SECRET = "correct-horse-battery"


@contextlib.contextmanager
def dial(node):
    with socket.create_connection(address.split(node.address), timeout=WAIT_S) as sock:
        yield Channel(sock, "the daemon")


def hear(channel):
    return protocol.decode(channel.receive(1 << 16))


def first_messages(stream):
    """Each message of a handshake fits one frame."""
    frames = [bytes(stream[at : at + 256]) for at in (0, 256)]
    return [frame[8 : 8 + int.from_bytes(frame[4:8], "little")] for frame in frames]


@pytest.mark.parametrize(
    ("served", "asked", "cause"),
    [
        (SECRET, "another", "the secret is wrong"),
        (SECRET, None, "has one, and we have none"),
        (None, SECRET, "has none, and we have one"),
    ],
    ids=["wrong", "missing", "only ours"],
)
def test_both_ends_need_the_same_secret(fleet, served, asked, cause):
    p, d = fleet.node(secret=served), fleet.node(secret=asked)
    with pytest.raises(kvlink.AuthError, match=cause):
        d.link(p.address)
    assert not links(p, "in") and not links(d)


def test_a_fleet_changes_its_secret_while_neighbours_in_the_change_still_link(fleet):
    stages = [("old", None), ("old", "new"), ("new", "old"), ("new", None)]
    nodes = [fleet.node(secret=first, second_secret=second) for first, second in stages]
    for a, b in itertools.pairwise(nodes):
        assert (a.link(b.address).address, b.link(a.address).address) == (b.address, a.address)
    for asker, server in ((nodes[0], nodes[3]), (fleet.node(secret="third"), nodes[1])):
        with pytest.raises(kvlink.AuthError, match="the secret is wrong"):
            asker.link(server.address)


@pytest.mark.parametrize(("first", "second"), [(None, SECRET), (SECRET, " ")])
def test_a_second_secret_cannot_be_the_only_one_or_empty(first, second):
    with pytest.raises(kvlink.InvalidRequestError, match="second_secret"):
        kvlink.start(secret=first, second_secret=second)


def test_settings_show_neither_secret():
    assert SECRET not in repr(Settings(secret=SECRET, second_secret=SECRET))


@pytest.mark.parametrize("mac", [b"", bytes(32)], ids=["no proof", "a wrong proof"])
def test_a_later_connection_of_a_link_proves_the_secret_too(fleet, tap, mac):
    p, d = fleet.node(secret=SECRET), fleet.node(secret=SECRET, name="d")
    relay = tap(p.address)
    d.link(relay.address)
    hello = protocol.decode(first_messages(relay.heard[True])[0])
    with dial(p) as channel:
        channel.send(protocol.encode(msgspec.structs.replace(hello, first=False)))
        assert isinstance(hear(channel), protocol.Challenge)
        channel.send(protocol.encode(protocol.Proof(mac)))
        assert hear(channel) == protocol.Refusal("AuthError", "the secret is wrong")
    assert len(links(p, "in")[0]["entities"]) == relay.connections


@pytest.fixture
def recorded(fleet, tap):
    p, d = (fleet.node(secret=SECRET, name=name) for name in "pd")
    relay = tap(p.address)
    d.link(relay.address)
    d.unlink(relay.address)
    until(lambda: not links(p, "in"))
    assert SECRET.encode() not in relay.heard[True] + relay.heard[False]
    return p, d, first_messages(relay.heard[True]), first_messages(relay.heard[False])


def test_an_askers_recorded_handshake_is_refused(recorded):
    p, _, (hello, proof), _ = recorded
    with dial(p) as channel:
        channel.send(hello)
        assert isinstance(hear(channel), protocol.Challenge)
        channel.send(proof)
        assert hear(channel) == protocol.Refusal("AuthError", "the secret is wrong")
    assert not links(p, "in")


@pytest.mark.parametrize("echo", [False, True], ids=["replayed", "our own proof sent back"])
def test_a_servers_recorded_handshake_is_refused(recorded, echo):
    _, d, _, (challenge, welcome) = recorded
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        server.settimeout(WAIT_S)
        linking = pool.submit(d.link, address.join(*server.getsockname()))
        with server.accept()[0] as sock:
            channel = Channel(sock, "the daemon")
            hear(channel)
            channel.send(challenge)
            mac = hear(channel).mac
            echoed = protocol.Welcome(protocol.decode(welcome).identity, mac)
            channel.send(protocol.encode(echoed) if echo else welcome)
            with pytest.raises(kvlink.AuthError, match="did not prove the secret"):
                linking.result(WAIT_S)


@pytest.mark.parametrize("greeted", [False, True], ids=["first", "after the handshake"])
def test_a_pickle_is_refused_and_never_loaded(fleet, tmp_path, greeted):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "loaded",)

    p, identity = fleet.node(), protocol.Identity("", "", "", "")
    with dial(p) as pulse, dial(p) as channel:
        for end in (pulse, channel) if greeted else ():
            hello = protocol.Hello(1, 1, identity, bytes(16), end is pulse, bytes(16))
            for message in (hello, protocol.Proof(b"")):
                end.send(protocol.encode(message))
                assert not isinstance(hear(end), protocol.Refusal)
        channel.send(pickle.dumps(Touch()))
        assert "malformed message" in hear(channel).text
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize("lie", ["blocks", "tokens"])
def test_the_server_itself_keeps_a_stripe_inside_its_key(fleet, monkeypatch, verb, lie):
    """The asker plans honestly, and then sends a stripe that names more."""
    honest = Leg.stripe

    def stripe(*args):
        made, replace = honest(*args), msgspec.structs.replace
        if lie == "tokens":
            return replace(made, slice=replace(made.slice, start=8))
        return replace(made, region=kvlink.Region("k", [5]))

    monkeypatch.setattr(Leg, "stripe", stripe)
    p, d = fleet.node(secret=SECRET), fleet.node(secret=SECRET, small_bytes=0)
    src, dst = kv.source(p), kv.poisoned(d)
    if verb == "pull":
        held = p.publish("k", src.region([3, 5], tokens=8))
        transfer = d.pull(p.address, "k", dst.region([0]))
    else:
        held = d.expect("k", dst.region([3, 5], tokens=8))
        transfer = p.push(d.address, src.region([0]), "k")
    with pytest.raises(kvlink.InvalidRequestError):
        transfer.result(WAIT_S)
    dst.verify()
    assert keys(p if verb == "pull" else d) == ["k"]
    held.cancel()


@pytest.mark.parametrize("listen", ["0.0.0.0:0", "[::]:0"])
def test_an_address_other_than_loopback_needs_a_secret(listen, tls):
    for settings in ({}, tls):
        with pytest.raises(kvlink.InvalidRequestError, match="needs a secret"):
            kvlink.start(listen, **settings)


def test_no_secret_is_in_a_status_a_log_an_error_or_a_command_line(fleet, caplog):
    caplog.set_level(logging.DEBUG, "kvlink")
    served = fleet.serve(secret=SECRET)
    p, d, other = fleet.connect(served), fleet.node(secret=SECRET), fleet.node(secret=SECRET + "!")
    d.link(p.address)
    p.link(d.address)
    shown = [Path(f"/proc/{served.pid}/cmdline").read_text()]
    for asker, server in ((other, p), (p, other)):
        with pytest.raises(kvlink.AuthError) as refused:
            asker.link(server.address)
        shown.append(str(refused.value))
    shown += [json.dumps(node.status()) + repr(node) for node in (p, d, other)]
    shown += [caplog.text, served.log.read_text(), repr(kvlink.settings.parse({"secret": SECRET}))]
    assert all(shown)
    assert not [text for text in shown if SECRET in text]
