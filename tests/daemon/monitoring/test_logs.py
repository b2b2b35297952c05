"""Logs, and the traceparent in logs and events."""

import json
import logging
import threading

import pytest

import kvlink
from kvlink.daemon.monitoring import logs
from kvlink.types import Region
from kvlink.wire import peer as protocol
from tests.support import kv
from tests.support.nodes import WAIT_S, until


def trace(n):
    return f"00-{n:032x}-{n:016x}-01"


def logged(served, kind, **fields):
    def find():
        lines = map(json.loads, served.log.read_text().split("\n")[:-1])
        return [line for line in lines if (fields | {"kind": kind}).items() <= line.items()]

    return until(find, f"{kind} with {fields}")[0]


def test_a_traceparent_is_in_both_daemons_logs_and_events(fleet, subscribe):
    served = [fleet.serve(log_format="json", log_interval_s=0.05, rolee="x") for _ in range(2)]
    p, d = map(fleet.connect, served)
    at_p, at_d = ((end, subscribe(node)) for end, node in zip(served, (p, d), strict=True))
    src, dst = kv.source(p), kv.poisoned(d)
    one, into = src.region([0]), dst.region([0])

    def told(end, kind="transfer.ended", **fields):
        logged(end[0], kind, **fields)
        end[1].next(kind, **fields)

    d.pull(p.address, src.remote([0]), into, traceparent=trace(1)).result(WAIT_S)
    told(at_d, operation="pull", traceparent=trace(1))
    told(at_p, operation="served_pull", traceparent=trace(1))

    p.publish("a", one, traceparent=trace(2))
    d.pull(p.address, "a", into).result(WAIT_S)
    told(at_p, "key.published", traceparent=trace(2))
    told(at_p, operation="served_pull", traceparent=trace(2))
    told(at_d, operation="pull", traceparent=trace(2))

    d.expect("b", into, traceparent=trace(3))
    p.push(d.address, one, "b", traceparent=trace(4)).result(WAIT_S)
    told(at_p, operation="push", traceparent=trace(4), key_traceparent=trace(3))
    told(at_d, operation="served_push", traceparent=trace(4), key_traceparent=trace(3))
    told(at_d, operation="expect", traceparent=trace(3))

    d.pull(p.address, "none", into, traceparent=trace(5))
    told(at_d, outcome="NotFoundError", traceparent=trace(5))
    told(at_p, "request.refused", key="none", traceparent=trace(5))

    d.copy(into, dst.region([1]), traceparent=trace(6))
    told(at_d, operation="copy", traceparent=trace(6))

    assert logged(served[0], "link.busy", direction="in")["address"] == d.address
    first = json.loads(served[0].log.read_text().splitlines()[0])
    assert (first["level"], "KVLINK_ROLE" in first["message"]) == ("warning", True)


@pytest.mark.parametrize(
    "bad",
    [
        *("", 7, trace(1).encode(), trace(0), trace(0xAB).upper(), trace(1) + "\n"),
        *(trace(1) + "-more", "ff" + trace(1)[2:], f"00-{1:032x}-{0:016x}-01"),
    ],
)
def test_a_malformed_traceparent_is_refused_by_the_client_and_on_the_wire(fleet, bad):
    node = fleet.node()
    region = kvlink.Region(1, [0])
    for call, arguments in [
        (node.publish, ("k", region)),
        (node.expect, ("k", region)),
        (node.pull, (node.address, "k", region)),
        (node.push, (node.address, region, "k")),
        (node.copy, (region, region)),
    ]:
        with pytest.raises(kvlink.InvalidRequestError, match="traceparent must be"):
            call(*arguments, traceparent=bad)
    with pytest.raises(kvlink.InvalidRequestError):
        protocol.decode(
            protocol.encode(protocol.Describe((Region("k"),), ("",), False, 0, 1, 1, bad))
        )


def test_a_later_version_of_traceparent_passes():
    described = protocol.Described((), traceparent=f"01{trace(1)[2:]}-more")
    assert protocol.decode(protocol.encode(described)) == described


def test_only_a_busy_link_gets_a_line_and_its_lines_add_up(fleet, caplog):
    caplog.set_level(logging.INFO, "kvlink")
    p, idle = fleet.node(log_interval_s=0), fleet.node(log_interval_s=0)
    d = fleet.node(log_interval_s=0.02)
    src, dst = kv.source(p), kv.poisoned(d)
    d.link(idle.address)
    pulls = [d.pull(p.address, src.remote([n]), dst.region([n])) for n in range(5)]
    moved = sum(pull.result(WAIT_S).nbytes for pull in pulls)

    def lines():
        return [r.kvlink for r in caplog.records if r.getMessage().startswith("link.busy address=")]

    until(lambda: sum(line["transfers"] for line in lines()) == 5)
    assert sum(line["bytes"] for line in lines()) == moved
    assert {line["address"] for line in lines()} == {p.address}
    assert not [record for record in caplog.records if "transfer.ended" in record.getMessage()]


def test_an_embedded_daemon_leaves_the_programs_logging_alone(fleet):
    def state():
        return [(log.level, log.handlers[:], log.propagate) for log in (logging.root, logs.log)]

    before = state()
    fleet.node(log_format="json", log_level="debug", metrics="127.0.0.1:0")
    assert state() == before


def test_a_handler_that_blocks_stops_no_work_and_its_losses_are_counted(fleet, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "kvlink")
    monkeypatch.setattr("kvlink.runtime.logqueue._MAX_LINES", 10)
    freed, handler = threading.Event(), logging.Handler()
    handler.emit = lambda record: freed.wait()
    monkeypatch.setattr(logs.log, "handlers", [handler])
    node = fleet.node()
    src = kv.source(node)
    try:
        for _ in range(30):
            node.copy(src.region([0]), src.region([1]), traceparent=trace(1)).result(WAIT_S)
    finally:
        freed.set()

    def accounted():
        return sum(record.kvlink.get("lines", 1) for record in caplog.records)

    until(lambda: accounted() == 30)
    assert caplog.records[-1].kvlink["kind"] == "log.dropped"


def test_a_plain_line_keeps_a_key_as_quoted_text(fleet):
    served = fleet.serve(log_level="debug")
    node = fleet.connect(served)
    node.publish('a b="c"\nERROR \x1b[2J', kv.source(node).region([0])).cancel()
    until(lambda: served.log.read_text().count("\n") == 2)
    assert served.log.read_text().splitlines()[0] == (
        r'DEBUG kvlink: key.published key="a b=\"c\"\nERROR \u001b[2J" tokens=8 ttl_s=30'
    )
