import json
import os
import signal
import stat

import pytest
import zmq

import kvlink
from kvlink.daemon.monitoring import events
from tests.support import kv, store
from tests.support.nodes import WAIT_S, until

HOSTILE = "[red]x[/] \x1b[2J\nforged=1 \u202e"


def test_links_keys_and_transfers_are_told_in_order_and_numbered(watched, subscribe, mode):
    p, d = watched(mode, name="p"), watched(mode, name="d")
    at_p, at_d = subscribe(p), subscribe(d)
    src, dst = kv.source(p), kv.poisoned(d)
    lease = p.publish(HOSTILE, src.region([0, 1], tokens=10))
    result = d.pull(d.link(p.address), HOSTILE, dst.region([0, 1])).result(WAIT_S)
    lease.result(WAIT_S)
    d.unlink(p.address)
    at_p.next("link.down", name="d", direction="in"), at_d.next("link.down", address=p.address)

    _, published, _, served, ended, _ = at_p.seen
    assert [event["seq"] for event in at_p.seen] == [1, 2, 3, 4, 5, 6]
    assert (published["kind"], published["key"], published["tokens"]) == (
        "key.published",
        HOSTILE,
        10,
    )
    assert (served["operation"], served["bytes"]) == ("served_pull", result.nbytes)
    assert (ended["kind"], ended["outcome"], ended["daemon"]) == ("key.ended", "pulled", "p")
    _, up, pulled, _ = at_d.seen
    assert (up["kind"], up["transport"], up["name"]) == ("link.up", result.transport, "p")
    assert (pulled["outcome"], pulled["key"], pulled["peers"]) == ("ok", HOSTILE, [p.address])
    assert (pulled["seconds"], pulled["wire_s"]) == (result.seconds, result.wire_s)


def test_failures_are_told_with_their_cause(watched, subscribe):
    node = watched()
    seen, dst = subscribe(node), kv.poisoned(node)
    node.expect("late", dst.region([0]), timeout_s=0.01)
    event = seen.next("transfer.ended", operation="expect", outcome="DeadlineError")
    assert "was not fully pushed" in event["error"]
    node.copy(dst.region([0]), dst.region([99]))
    assert "block 99" in seen.next("transfer.ended", operation="copy")["error"]
    node.expect("k" * 5000, dst.region([0]))
    assert seen.next("request.refused", operation="expect")["key"] == "k" * 1024


def test_a_clients_pool_events_pass_through_and_cannot_forge_the_number(watched, subscribe, mode):
    node = watched(mode)
    seen = subscribe(node)
    node._emit("pool.created", blocks=object())
    node._emit("pool.stored", hash="01ff", parent=None, seq=-1)
    event = seen.next("pool.stored", hash="01ff", parent=None)
    assert event["seq"] > 1
    assert [event["kind"] for event in seen.seen] == ["subscriber.joined", "pool.stored"]
    node.close()
    node._emit("pool.removed", hash="01")


def test_events_that_nobody_heard_still_take_their_numbers(watched, subscribe):
    node = watched()
    node.publish("k", kv.source(node).region([0])).cancel()
    assert subscribe(node).seen[0]["seq"] == 3


def test_a_subscriber_that_never_reads_stops_nothing_and_sees_a_gap(
    watched, subscribe, monkeypatch
):
    monkeypatch.setattr(events, "_BACKLOG", 50)
    node = watched()
    slow, src = subscribe(node, rcvhwm=1), kv.source(node)
    for n in range(1000):
        lease = node.publish(f"{n:1000}", src.region([0]))
        lease.cancel()
        assert lease.result(WAIT_S) == "released"
    while slow.take(0.2):
        pass
    until(lambda: node._emit("pool.created") or (slow.take(0.05) or {}).get("seq", 0) > 2001)
    numbers = [event["seq"] for event in slow.seen]
    assert numbers == sorted(set(numbers)) and len(numbers) < 2001 < numbers[-1]


def test_the_socket_is_as_private_as_the_control_socket_and_goes_with_the_daemon(watched):
    node = watched()
    paths = [node.status()[name].removeprefix("ipc://") for name in ("control", "events")]
    assert [stat.S_IMODE(os.stat(path).st_mode) for path in paths] == [0o600, 0o600]
    node.close()
    assert not os.path.exists(paths[1])


def test_events_over_tcp_need_the_secret(fleet, shell):
    with pytest.raises(kvlink.InvalidRequestError, match=r"an events socket .* needs a secret"):
        kvlink.start(events="tcp://127.0.0.1:0")
    node = fleet.node(control="tcp://127.0.0.1:0", events="tcp://127.0.0.1:0", secret="s3cret")
    status = node.status()
    with zmq.Context() as context, context.socket(zmq.SUB) as plain:
        plain.linger = 0
        plain.subscribe(b"")
        plain.connect(status["events"])
        command = shell.start("events", "--control", status["control"], KVLINK_SECRET="s3cret")
        assert "subscriber.joined" in shell.first_line(command)
        assert not plain.poll(100)


def test_events_can_be_off_and_a_bad_endpoint_is_named(watched, fleet, shell):
    assert fleet.node().status()["events"] is None
    control = watched(events="none").status()["control"]
    assert "publishes no events" in shell.fails("events", "--control", control)
    with pytest.raises(kvlink.InvalidRequestError, match="'yes' is not an events endpoint"):
        kvlink.start(events="yes")


def test_the_command_prints_events_and_gaps_until_ctrl_c_or_the_daemons_end(watched, shell):
    node = watched()
    control = node.status()["control"]
    plain = shell.start("events", "--control", control)
    shell.first_line(plain)
    lines = shell.start("events", "--control", control, "--json")
    shell.first_line(lines), shell.first_line(plain)
    node._emit("pool.created", unsendable=object())
    node.publish(HOSTILE, kv.source(node).region([0])).cancel()

    gap, published, _ = (plain.stdout.readline() for _ in range(3))
    assert gap.endswith(" gap missed=1\n")
    assert r'key.published key="[red]x[/] \u001b[2J\nforged=1 \u202e" tokens=8' in published
    plain.send_signal(signal.SIGINT)
    assert (plain.wait(WAIT_S), plain.stderr.read()) == (0, "")

    node.close()
    assert lines.wait(WAIT_S) == 1
    told = [json.loads(line) for line in lines.stdout]
    assert [event.get("missed") or event["key"] for event in told] == [1, HOSTILE, HOSTILE]
    assert lines.stderr.read() == f"kvlink: the daemon at {control} has gone\n"


def test_a_store_tells_of_saves_matches_and_clears(watched, subscribe):
    node = watched(**store.settings())
    seen, tag = subscribe(node), store.SPEC.tag
    store.save(node, node, kv.source(node, store.SPEC), store.prefix(1, 3))
    assert store.matched(node, node, store.prefix(1, 4)) == 3
    node.clear_store(tag)
    assert seen.next("store.saved", tag=tag)["tokens"] == 3 * store.CHUNK
    assert seen.next("store.matched", asked=4 * store.CHUNK)["tokens"] == 3 * store.CHUNK
    assert seen.next("store.cleared", tag=tag)["chunks"] == 3
