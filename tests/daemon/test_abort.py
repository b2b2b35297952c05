import numpy as np
import pytest

import kvlink
from tests.support import kv
from tests.support.nodes import WAIT_S, keys, leftovers, until


def held(node):
    return [cache for cache in node.status()["caches"] if cache["holds"]]


def test_abort_ends_the_named_keys_and_their_transfers_and_no_others(pair):
    p, d, src, dst = pair.p, pair.d, pair.source(), pair.poisoned()
    lease = p.publish("read", src.region([1]), layered=True)
    pull = d.pull(pair.to_p(), "read", dst.region([1]))
    lease.layer_ready(0)
    pull.layer(0).result(WAIT_S)
    expect, other = p.expect("expected", src.region([2])), p.publish("other", src.region([3]))
    push = p.push(d.address, src.region([4]), "pushed")

    found = p.abort(["pushed", "absent", "read", "expected", "read"])
    assert found == {"aborted": ["pushed", "read", "expected"], "not_found": ["absent"]}
    assert (lease.result(0), keys(p)) == ("released", ["other"])
    for ours in (expect, push):
        with pytest.raises(kvlink.CancelledError):
            ours.result(0)
    with pytest.raises(kvlink.NotFoundError, match="'read'"):
        pull.result(WAIT_S)
    assert p.abort("read") == {"aborted": [], "not_found": ["read"]}
    d.pull(p.address, "other", dst.region([3])).result(WAIT_S)
    assert other.result(WAIT_S) == "pulled"
    dst.receives(src, [1], [1], layers=[0])
    dst.receives(src, [3], [3])
    dst.verify()


@pytest.mark.parametrize("end", ["asker", "server"])
def test_abort_all_stops_a_transfer_by_id_in_mid_stream_and_the_link_stays(pair, fleet, verb, end):
    src, dst = pair.source(kv.LARGE), pair.poisoned(kv.LARGE)
    relay, node, blocks = (
        fleet.relay(pair.server(verb).address),
        getattr(pair, end)(verb),
        range(64),
    )
    pair.move(verb, src, ([0],), dst, ([0],), via=relay)
    relay.pause(after=1 << 16)
    transfer = pair.start(verb, src, (blocks,), dst, (blocks,), via=relay, timeout_s=2 * WAIT_S)
    relay.wait_stalled()
    if verb == "push":  # its bytes have passed the relay, but the receiver may not have looked yet
        until(lambda: held(node))
    if (verb, end) == ("push", "asker"):  # which waits to hear that the receiver has stopped
        relay.cut(only_stalled=True)
    assert node.abort(all=True) == {"aborted": [], "not_found": []}
    assert not held(node)
    relay.resume()
    with pytest.raises((kvlink.CancelledError, kvlink.LinkError)):
        transfer.result(WAIT_S)
    pair.move(verb, src, (blocks,), dst, (blocks,), via=relay)
    dst.receives(src, blocks, blocks)
    dst.verify()


def test_abort_all_names_every_key(pair):
    src = pair.source()
    leases = [pair.p.publish(f"k{n}", src.region([n]), keep=bool(n)) for n in range(3)]
    assert pair.p.abort(all=True) == {"aborted": ["k0", "k1", "k2"], "not_found": []}
    assert [lease.result(0) for lease in leases] == ["released"] * 3
    assert not leftovers(pair.p)


def test_a_bad_abort_ends_nothing(pair):
    lease = pair.p.publish("k", pair.source().region([1]))
    for arguments in ({}, {"keys": "k", "all": True}, {"keys": ["k", 7]}, {"keys": ["k", ""]}):
        with pytest.raises(kvlink.InvalidRequestError):
            pair.p.abort(**arguments)
    assert pair.p.abort([]) == {"aborted": [], "not_found": []}
    assert keys(pair.p) == ["k"]
    lease.cancel()


def test_a_subclass_of_str_is_as_good_as_a_str(pair):
    src, dst, (kept, pulled) = pair.source(), pair.poisoned(), np.array(["kept", "pulled"])
    src.cache.tag = dst.cache.tag = np.str_("weights")
    for key in (kept, pulled):
        pair.p.publish(key, src.region([1]))
    pair.d.pull(np.str_(pair.p.address), pulled, dst.region([2])).result(WAIT_S)
    until(lambda: keys(pair.p) == ["kept"], "the pulled key to end")
    assert pair.p.abort(all=True)["aborted"] == ["kept"]


def test_many_keys_of_any_text_are_reported_as_they_were_named(pair):
    names = [f'{n}\n\r"\\\0\u2028é😀' for n in range(100)]
    region = pair.source().region([0])
    for name in names:
        pair.p.publish(name, region)
    assert pair.p.abort(all=True) == {"aborted": names, "not_found": []}
