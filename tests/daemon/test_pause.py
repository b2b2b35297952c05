import pytest

import kvlink
from tests.support.nodes import WAIT_S, keys


def test_a_paused_daemon_refuses_its_clients_new_work_until_it_resumes(pair):
    p, src, dst = pair.p, pair.source(), pair.poisoned()
    p.pause()
    p.pause()
    assert p.status()["paused"]
    for start in (
        lambda: p.publish("k", src.region([1])),
        lambda: p.expect("k", src.region([1])),
        lambda: p.pull(pair.d.address, dst.remote([1]), src.region([1])),
        lambda: p.push(pair.d.address, src.region([1]), dst.remote([1])),
        lambda: p.copy(src.region([1]), src.region([2])),
    ):
        with pytest.raises(kvlink.BusyError, match="p is paused"):
            start().result(WAIT_S)
    p.resume()
    assert not p.status()["paused"]
    pair.move("push", src, ([1],), dst, ([2],))
    dst.receives(src, [1], [2])
    src.verify()
    dst.verify()


def test_chunks_that_are_part_of_a_live_key_are_pushed_while_paused(any_pair):
    p, d, src, dst = any_pair.p, any_pair.d, any_pair.source(), any_pair.poisoned()
    arrival, lease = d.expect("kv", dst.region([4, 5], 16)), p.publish("request", src.region([0]))

    def push(block, start):
        to = kvlink.Region("kv", tokens=range(start, start + 8))
        return p.push(d.address, src.region([block], 8), to, part_of="request")

    p.pause()
    push(1, 0).result(WAIT_S)
    push(2, 8).result(WAIT_S)
    assert arrival.result(WAIT_S).tokens == 16
    lease.cancel()
    assert lease.result(WAIT_S) == "released"
    with pytest.raises(kvlink.BusyError, match="p is paused"):
        push(1, 0).result(WAIT_S)
    dst.receives(src, [1, 2], [4, 5])
    dst.verify()


def test_peers_are_refused_by_id_even_when_they_know_the_cache(any_pair, verb):
    pair, src, dst = any_pair, any_pair.source(), any_pair.poisoned()
    pair.move(verb, src, ([1],), dst, ([1],))
    pair.server(verb).pause()
    with pytest.raises(kvlink.BusyError, match="is paused"):
        pair.move(verb, src, ([2, 3],), dst, ([2, 3],))
    pair.server(verb).resume()
    pair.move(verb, src, ([4],), dst, ([4],))
    dst.receives(src, [1, 4], [1, 4])
    dst.verify()


def test_keys_can_be_kept_and_released_but_not_pulled_while_paused(pair):
    p, d, src, dst = pair.p, pair.d, pair.source(), pair.poisoned()
    kept, dropped = p.publish("kept", src.region([1])), p.publish("dropped", src.region([2]))
    p.pause()
    with pytest.raises(kvlink.BusyError, match="p is paused"):
        d.pull(p.address, "kept", dst.region([0])).result(WAIT_S)
    with pytest.raises(kvlink.BusyError, match="p is paused"):
        d.push(p.address, dst.region([0]), "unexpected").result(WAIT_S)
    assert (d.check(p.address).name, d.stat("kept", p.address).tokens) == ("p", 8)
    d.renew("kept", p.address).result(WAIT_S)
    d.release("dropped", p.address).result(WAIT_S)
    assert (dropped.result(WAIT_S), keys(p)) == ("released", ["kept"])
    p.resume()
    d.pull(p.address, "kept", dst.region([0])).result(WAIT_S)
    assert kept.result(WAIT_S) == "pulled"
    dst.receives(src, [1], [0])
    dst.verify()


def test_a_running_pull_gets_its_later_layers_and_consumes_its_key(any_pair):
    pair, src, dst = any_pair, any_pair.source(), any_pair.poisoned()
    lease = pair.p.publish("k", src.region([3, 1]), layered=True)
    pull = pair.d.pull(pair.to_p(), "k", dst.region([0, 5]))
    lease.layer_ready(0)
    pull.layer(0).result(WAIT_S)
    pair.p.pause()
    pair.d.pause()
    for layer in (1, 2, 3):
        lease.layer_ready(layer)
        pull.layer(layer).result(WAIT_S)
    assert pull.result(WAIT_S).nbytes == dst.receives(src, [3, 1], [0, 5])
    assert lease.result(WAIT_S) == "pulled"
    dst.verify()
    pair.p.resume()
    pair.d.resume()


def test_a_running_push_by_id_gets_its_later_layers(any_pair):
    pair, src, dst = any_pair, any_pair.source(), any_pair.poisoned()
    push = pair.start("push", src, ([3, 1],), dst, ([0, 5],), layered=True)
    push.layer_ready(0)
    push.layer(0).result(WAIT_S)
    pair.d.pause()
    for layer in (1, 2, 3):
        push.layer_ready(layer)
    assert push.result(WAIT_S).nbytes == dst.receives(src, [3, 1], [0, 5])
    dst.verify()
    pair.d.resume()


def test_an_expect_from_before_the_pause_takes_its_push(pair):
    src, dst = pair.source(), pair.poisoned()
    expect = pair.d.expect("k", dst.region([4]))
    pair.d.pause()
    pair.p.push(pair.to_d(), src.region([2]), "k").result(WAIT_S)
    assert expect.result(WAIT_S).nbytes == dst.receives(src, [2], [4])
    dst.verify()
    pair.d.resume()
