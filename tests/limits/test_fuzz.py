"""Seeded wrong messages, sent to a daemon under a memory cap. Each is a real one, changed."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import torch
import zmq

import kvlink
from kvlink import address
from kvlink.cache import layout as layouts
from kvlink.runtime.channel import Channel
from kvlink.types import Region
from kvlink.wire import control as calls
from kvlink.wire import peer as protocol
from tests.conftest import LARGE
from tests.support import kv
from tests.support.nodes import WAIT_S, until

SPEC = kv.PAGED.but(layers=2, blocks=6, shard=kvlink.Shard(2, 2))
ROUNDS = 60
unpack, pack = msgspec.msgpack.decode, msgspec.msgpack.encode


def places(tree, path=()):
    if isinstance(tree, list | dict):
        for at in tree if isinstance(tree, dict) else range(len(tree)):
            yield (*path, at)
            yield from places(tree[at], (*path, at))


def wrong(value, rng):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return rng.choice([0, 1, -1, value + 1, 2 * value % 2**63, 10**9, 2**40, 2**62, 2**64 - 1])
    if isinstance(value, float):
        return rng.choice([0.0, -1.0, float("nan"), float("inf")])
    if isinstance(value, str):
        return rng.choice(["", "token", "head", "kv", "7", "\0\x1b", "x" * 2000])
    if isinstance(value, bytes):
        return rng.choice([b"", value[1:], value * 2, rng.randbytes(len(value))])
    if isinstance(value, list):
        return rng.choice([[], value[1:], value * 2, value[::-1]])
    return rng.choice([None, [], [0, 2**62], [9, 1], [-8, 8], b""])


def mutated(body, rng):
    """One field wrong, or now and then a few bytes."""
    if rng.random() < 0.1:
        at = rng.randrange(len(body))
        return body[:at] + rng.choice([b"", rng.randbytes(1) + body[at + 1 :]])
    node = tree = unpack(body)
    *path, last = rng.choice(list(places(tree))[1:] or [(0,)])
    for at in path:
        node = node[at]
    node[last] = wrong(node[last], rng)
    return pack(tree)


def assert_only_typed_errors(node):
    """The base class stands for an exception that nobody expected."""
    errors = node.status()["errors"]
    assert errors.keys().isdisjoint({"KVLinkError", "CapacityError"}), errors
    assert errors


class Liar:
    """An embedded daemon whose next message of one kind is changed on its way out."""

    def __init__(self, fleet, victim, monkeypatch, settings):
        self.node, self.victim = fleet.node(**settings), victim
        self.ours, self.theirs = kv.source(self.node, SPEC, allocated=True), kv.source(victim, SPEC)
        self.kind, self.change, self.told = None, None, []
        send = Channel.send

        def sending(channel, body):
            if self.kind is not None and isinstance(protocol.decode(body), self.kind):
                self.kind, body = None, self.change(body)
                self.told.append(body)
            send(channel, body)

        monkeypatch.setattr(Channel, "send", sending)

    def exchange(self, asker, verb, key, timeout_s):
        """Blocks 3 and 1 of one side go to blocks 2 and 4 of the other."""
        ends = [(self.node, self.ours), (self.victim, self.theirs)]
        (near, here), (far, there) = ends if asker is self.node else ends[::-1]
        try:
            if verb == "pull":
                far.publish(key, there.region([3, 1]))
                transfer = near.pull(far.address, key, here.region([2, 4]), timeout_s=timeout_s)
            else:
                far.expect(key, there.region([2, 4]))
                transfer = near.push(far.address, here.region([3, 1]), key, timeout_s=timeout_s)
            return transfer.result(WAIT_S)
        finally:
            far.release(key).result(WAIT_S)

    def assert_victim_is_well(self):
        self.kind = None
        for layer, reference in self.theirs.reference.items():
            reference[:, [2, 4]] = torch.stack(self.theirs.planes(layer))[:, [2, 4]]
        self.theirs.verify()
        self.ours.fill()
        self.exchange(self.victim, "pull", "good", WAIT_S)
        self.theirs.receives(self.ours, [3, 1], [2, 4])
        self.theirs.verify()
        assert_only_typed_errors(self.victim)


@pytest.fixture
def settings():
    return LARGE | {"stripes": 1}


@pytest.fixture
def liar(fleet, capped, monkeypatch, settings):
    liar = Liar(fleet, fleet.connect(capped(**settings)), monkeypatch, settings)
    for asker in (liar.node, liar.victim):
        liar.exchange(asker, "pull", "first", WAIT_S)
    liar.theirs.snapshot()
    return liar


@pytest.mark.parametrize(
    "cases",
    [
        [("pull", protocol.Fetch), ("pull", protocol.Read), ("pull", protocol.Consume)],
        [("push", protocol.Describe), ("push", protocol.Write), ("push", protocol.Write)],
        [("pull", protocol.Described), ("push", protocol.Described), ("pull", protocol.Data)],
    ],
    ids=["reads", "writes", "replies"],
)
def test_wrong_link_messages_get_typed_errors_and_write_only_their_region(liar, cases):
    tell_lies(liar, cases)


@pytest.mark.parametrize("settings", [{}], ids=["small"])
def test_so_do_those_of_a_pull_in_one_round_trip(liar):
    tell_lies(liar, [("pull", protocol.Fetch), *[("pull", protocol.Fetched)] * 2])


def tell_lies(liar, cases):
    rng = random.Random(4)
    liar.change = lambda body: mutated(body, rng)
    for round, (verb, kind) in enumerate(cases * ROUNDS):
        asker = liar.node if issubclass(kind, protocol.Request) else liar.victim
        liar.kind = kind
        try:
            liar.exchange(asker, verb, f"k{round}", 0.25)
        except kvlink.KVLinkError as error:
            assert type(error) is not kvlink.KVLinkError, (error, liar.told[-1])
    assert len(liar.told) > 2 * ROUNDS
    liar.assert_victim_is_well()


def _more_blocks(layout, slice, offer):
    layout[2], offer[2] = 2**40, (2**30).to_bytes(8, "little") * 2


def _larger_blocks(layout, slice, offer):
    layout[3], slice[3] = 2**30, 2**30 - 8


def _endless_axis(layout, slice, offer):
    layout[0][0][3][-1], layout[0][0][4][-1] = 10**9, 0


def _endless_tokens(layout, slice, offer):
    part = layout[0][0]
    layout[3] = part[3][2] = slice[4] = 10**9
    part[4][:2], slice[6] = [2**50, 2**42], 1


@pytest.mark.parametrize("lie", [_more_blocks, _larger_blocks, _endless_axis, _endless_tokens])
def test_an_offer_that_is_consistent_only_in_part_is_refused_unread(liar, lie):
    def change(body):
        data = unpack(body)
        lie(data[2][0], data[2][1], data[2])
        return pack(data)

    liar.kind, liar.change = protocol.Data, change
    with pytest.raises(kvlink.InvalidRequestError):
        liar.exchange(liar.victim, "pull", "k", WAIT_S)
    liar.theirs.verify()
    liar.assert_victim_is_well()


def test_a_pull_that_is_told_of_an_expect_names_that(liar):
    liar.kind = protocol.Described
    liar.change = lambda _: protocol.encode(protocol.Described((), live=False))
    with pytest.raises(kvlink.LinkError, match="described an expect"):
        liar.exchange(liar.victim, "pull", "k", WAIT_S)


def test_raw_bytes_at_the_port_are_counted_and_the_daemon_goes_on(liar):
    rng, identity = random.Random(4), protocol.Identity("", "", "", "")
    hello = protocol.encode(protocol.Hello(1, 1, identity, bytes(16), True, bytes(16)))
    for _ in range(ROUNDS):
        body = mutated(hello, rng)
        length = rng.choice([len(body), len(body), 0, 2**32 - 1]).to_bytes(4, "little")
        frame = (b"KVLK" + length + body).ljust(256, b"\0")
        with socket.create_connection(address.split(liar.victim.address), WAIT_S) as sock:
            sock.sendall(rng.choice([frame, frame, frame[:100], rng.randbytes(300)]))
    until(lambda: sum(liar.victim.status()["errors"].values()) >= ROUNDS, "the errors")
    liar.assert_victim_is_well()


def test_wrong_control_calls_get_typed_errors_and_the_daemon_goes_on(fleet, capped):
    served, rng = capped(), random.Random(4)
    node = fleet.connect(served)
    src, dst, scrap = (kv.source(node, SPEC) for _ in range(3))
    form = layouts.Form.dense("int32", 4, SPEC.shape)
    layout = layouts.describe([form], 2, SPEC.order, None, SPEC.shard)
    one, two = ((Region(scrap.cache.id, [n], 8, (0, 1)),) for n in (0, 1))
    good = [
        calls.Alias(layout, "", scrap.cache.id, bytes(8) + SPEC.dim.to_bytes(8, "little")),
        calls.Publish("k", one, 0.05, False, b"", False),
        calls.Expect("e", two, 0.05, False),
        calls.Copy(one, two, 0.05, False),
        calls.Stat("k", None, 0.05),
        calls.Ready(1, (0,)),
        calls.Layer(1, 0),
    ]
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, WAIT_S * 1000
        dealer.connect(served.control)
        dealer.send(pack([b"", 1, calls.Attach(calls.VERSION, b"")]))
        token = calls.decode_answer(dealer.recv()).value.token
        unreadable = [[b""], [b"a"] * 1000, [pack([token, 2, ["Nope"]])], [pack([token, 2])[:-1]]]
        for frames in unreadable:
            dealer.send_multipart(frames)
            assert "malformed" in calls.decode_answer(dealer.recv()).error.text
        assert node.status()["errors"] == {"InvalidRequestError": len(unreadable)}
        for id, call in enumerate(good * 4 * ROUNDS, 10):
            dealer.send(pack([token, id, 0])[:-1] + mutated(calls.encode(call), rng))
        dealer.send(pack([token, 3, calls.Detach()]))
        while (answer := calls.decode_answer(dealer.recv())).call_id != 3:
            assert answer.error is None or answer.error.kind != "KVLinkError", answer
    node.copy(src.region([3]), dst.region([0])).result(WAIT_S)
    dst.receives(src, [3], [0])
    dst.verify()
    src.verify()
    assert_only_typed_errors(node)


@pytest.mark.parametrize("answer", [b"", b"\xc1", pack([-2, "hello"])])
def test_a_control_socket_that_is_no_daemon_is_named(fleet, answer):
    control = f"ipc://{fleet.folder()}/mock"
    with (
        zmq.Context() as context,
        context.socket(zmq.ROUTER) as router,
        ThreadPoolExecutor() as pool,
    ):
        router.linger, router.rcvtimeo = 0, WAIT_S * 1000
        router.bind(control)
        connecting = pool.submit(kvlink.connect, control, timeout_s=WAIT_S)
        router.send_multipart([router.recv_multipart()[0], answer])
        with pytest.raises(kvlink.KVLinkError, match=r"malformed answer|does not answer as"):
            connecting.result()
