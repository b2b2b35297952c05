import socket

import pytest

import kvlink
from tests.support import kv
from tests.support.nodes import WAIT_S, keys, links, until

QUICK = {"peer_timeout_s": 2}


def states(node):
    return [link["state"] for link in links(node)]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return f"127.0.0.1:{sock.getsockname()[1]}"


def test_peers_see_a_new_role_on_the_links_that_they_have(fleet, mode):
    p, d = fleet.node(mode, role="prefill", **QUICK), fleet.node(**QUICK)
    d.link(p.address)
    p.link(d.address)
    lease, pulse = p.publish("k", kv.source(p).region([1])), links(d)[0]["entities"][0]
    with pytest.raises(kvlink.InvalidRequestError, match="prefill, decode, mixed"):
        p.switch_role("both")
    p.switch_role("decode")
    assert p.status()["role"] == d.check(p.address).role == "decode"
    until(lambda: [link["role"] for link in d.status()["links"]] == ["decode"] * 2)
    assert pulse in links(d)[0]["entities"] and keys(p) == ["k"]
    assert fleet.node().link(p.address).role == "decode"
    lease.cancel()


def test_a_link_to_itself_still_refuses_an_overlap_after_a_switch(fleet):
    node = fleet.node()
    src, link = kv.source(node), node.link(node.address)
    node.switch_role("decode")
    with pytest.raises(kvlink.InvalidRequestError, match="overlap"):
        node.pull(link, src.remote([1, 2]), src.region([2, 3])).result(WAIT_S)


def test_a_listed_peer_is_linked_when_it_appears_and_after_each_loss(fleet):
    address = free_address()
    d = fleet.node(peers=[address], **QUICK)
    assert "refused" in until(lambda: links(d)[0]["error"])
    with pytest.raises(kvlink.LinkError):
        d.check(address)
    first = fleet.node(listen=address, name="first")
    until(lambda: states(d) == ["up"])
    first.close()
    second = fleet.node(listen=address, name="second")
    until(lambda: (states(d), links(d)[0]["name"]) == (["up"], "second"))
    pulse = links(d)[0]["entities"][0]
    second.unlink(d.address)
    until(lambda: (now := links(d)[0])["state"] == "up" and pulse not in now["entities"])
    d.unlink(address)
    assert links(d) == []


def test_a_fleet_can_share_one_list_of_peers(fleet):
    ours, p = free_address(), fleet.node()
    d = fleet.connect(fleet.serve(ours, peers=f"{ours}, tcp://{p.address},{p.address}"))
    until(lambda: states(d) == ["up"])
    assert links(d)[0]["address"] == p.address
