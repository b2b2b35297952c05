"""The table fixes the order of messages."""

import pytest

import kvlink
from kvlink.runtime.channel import Channel
from kvlink.wire import peer as wire
from tests.support import kv
from tests.support.nodes import WAIT_S, until


@pytest.fixture
def swap(monkeypatch):
    """Makes the next message of one kind go out as another."""
    swaps, send = {}, Channel.send

    def sending(channel, body):
        other = swaps.pop(type(wire.decode(body)), None)
        send(channel, body if other is None else wire.encode(other))

    monkeypatch.setattr(Channel, "send", sending)
    return swaps.__setitem__


@pytest.mark.parametrize(
    ("due", "sent", "state", "written"),
    [
        (wire.Data, wire.Confirm(), "Receive header", False),
        (wire.Data, wire.Done(), "Receive header", False),
        (wire.Confirm, wire.Done(), "Receive Confirm", True),
        (wire.Confirm, wire.Landed("socket"), "Receive Confirm", True),
        (wire.Described, wire.Data(8), "Receive reply", False),
        (wire.Described, wire.Done(), "Receive reply", False),
    ],
)
def test_a_pull_whose_source_speaks_out_of_turn_fails(fleet, swap, due, sent, state, written):
    p, d = fleet.node(), fleet.node()
    src, dst, link = kv.source(p), kv.poisoned(d), d.link(p.address)
    swap(due, sent)
    cause = rf"sent {type(sent).__name__} out of turn \[last moves: .* -> {state}\]"
    with pytest.raises(kvlink.LinkError, match=cause):
        d.pull(link, src.remote([1]), dst.region([2])).result(WAIT_S)
    if not written:
        dst.verify()
    d.pull(link, src.remote([1]), dst.region([2])).result(WAIT_S)
    dst.receives(src, [1], [2])
    dst.verify()


def test_a_push_that_skips_its_confirm_never_ends_its_expect_well(fleet, swap):
    p, d = fleet.node(), fleet.node()
    src, dst = kv.source(p), kv.poisoned(d)
    expect = d.expect("k", dst.region([2]))
    swap(wire.Confirm, wire.Ping())
    push = p.push(d.address, src.region([1]), "k")
    with pytest.raises(kvlink.LinkError, match="sent Ping out of turn"):
        expect.result(WAIT_S)
    assert isinstance(push.exception(WAIT_S), kvlink.LinkError)


def test_a_reply_in_place_of_a_request_ends_its_connection(fleet, swap):
    p, d = fleet.node(), fleet.node()
    link = d.link(p.address)
    swap(wire.Ping, wire.Confirm())
    with pytest.raises(kvlink.LinkError):
        d.check(link)
    until(lambda: p.status()["errors"] == {"LinkError": 1})
    assert d.check(link).address == p.address
