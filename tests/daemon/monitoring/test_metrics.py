import http.client
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

import kvlink
from kvlink import address
from kvlink.daemon.monitoring import web
from tests.support import kv
from tests.support.nodes import WAIT_S, assert_settles, until

ON = {"metrics": "127.0.0.1:0"}


def get(where, path):
    connection = http.client.HTTPConnection(where, timeout=WAIT_S)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def scrape(node):
    """Samples, by their name and then their labels' values in the order of the labels' names."""
    status, text = get(node.status()["metrics"], "/metrics")
    assert status == 200
    return {
        (sample.name.removeprefix("kvlink_"), *(v for _, v in sorted(sample.labels.items()))): (
            sample.value
        )
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_metrics_are_off_unless_configured(fleet):
    assert fleet.node().status()["metrics"] is None


def test_each_daemon_counts_its_own_transfers_leases_and_memory(fleet, mode):
    p, d = fleet.node(mode, **ON), fleet.node(mode, **ON)
    src, dst = kv.source(p), kv.poisoned(d)
    link = d.link(p.address, transport="tcp")
    lease = p.publish("a", src.region([0, 1]))
    pulled = d.pull(link, "a", dst.region([0, 1])).result(WAIT_S)
    assert lease.result(WAIT_S) == "pulled"
    expect = d.expect("b", dst.region([2]))
    pushed = p.push(p.link(d.address, transport="tcp"), src.region([2]), "b").result(WAIT_S)
    expect.result(WAIT_S)
    d.copy(dst.region([2]), dst.region([3])).result(WAIT_S)
    with pytest.raises(kvlink.NotFoundError):
        d.pull(link, "none", dst.region([0])).result(WAIT_S)
    assert p.publish("c", src.region([0]), ttl_s=0.01).result(WAIT_S) == "expired"
    assert_settles(p), assert_settles(d)
    prefix = p.publish("d", src.region([0]), keep=True)
    at_p, at_d = scrape(p), scrape(d)
    prefix.cancel()

    def counted(samples, name):
        return {key[1:]: value for key, value in samples.items() if key[0] == name and value}

    assert counted(at_p, "transfers_total") == {("served_pull", "ok"): 1, ("push", "ok"): 1}
    assert counted(at_d, "transfers_total") == {
        **{(operation, "ok"): 1 for operation in ("pull", "served_push", "expect", "copy")},
        ("pull", "NotFoundError"): 1,
    }
    moved = pulled.nbytes + pushed.nbytes
    assert counted(at_p, "bytes_total") == {("sent", "tcp"): moved}
    assert counted(at_d, "bytes_total") == {
        ("received", "tcp"): moved,
        ("copied", "copy"): pushed.nbytes,
    }
    assert at_d["transfer_seconds_sum", "pull"] == pulled.seconds
    for part in ("queue", "wait", "wire"):
        assert at_d[f"transfer_{part}_seconds_sum", "pull"] == getattr(pulled, f"{part}_s")
    assert counted(at_p, "leases_ended_total") == {("pulled",): 1, ("expired",): 1}
    assert counted(at_p, "keys") == {("prefix",): 1}
    assert counted(at_p, "links") == {("out", "up"): 1, ("in", "up"): 1}
    assert counted(at_p, "errors_total") == {("NotFoundError",): 1}
    assert at_p["entities", "Idle"] >= 4 and at_p["entities", "Error"] == 0
    assert at_p["cache_bytes", "cpu"] == p.status()["caches"][0]["bytes"] > 0
    assert at_p["process_resident_memory_bytes",] > 0


def test_new_keys_peers_and_caches_add_no_series(fleet):
    p = fleet.node(**ON)

    def work(name):
        with kvlink.start(name=name) as d:
            src, dst = kv.source(p, kv.PAGED.but(tag=name)), kv.poisoned(d, kv.PAGED.but(tag=name))
            p.publish(name, src.region([0]))
            d.pull(p.address, name, dst.region([0])).result(WAIT_S)
        return {key for key in scrape(p) if key[0] != "errors_total"}

    assert work("first") == work("second") == work("third")


def test_healthz_answers_503_while_the_daemon_is_stalled(fleet, monkeypatch):
    node = fleet.node(**ON)
    where = node.status()["metrics"]
    assert get(where, "/healthz?probe=1") == (200, "ok\n")
    assert get(where, "/other")[0] == 404
    with monkeypatch.context() as patch, node._daemon.daemon.runtime.lock:
        patch.setattr("kvlink.daemon.core._STALLED_S", 0.05)
        until(lambda: get(where, "/healthz")[0] == 503)
    assert get(where, "/healthz")[0] == 200


def test_readyz_fails_while_the_daemon_takes_no_new_work(fleet):
    node = fleet.node(**ON)
    where = node.status()["metrics"]
    for change, answer in [
        (node.pause, (503, "paused\n")),
        (node.resume, (200, "ok\n")),
        (node.drain, (503, "draining\n")),
    ]:
        change()
        assert (get(where, "/readyz"), get(where, "/healthz")[0]) == (answer, 200)


def test_silent_connections_keep_no_scraper_out_and_the_port_closes_with_the_daemon(fleet):
    node = fleet.node(**ON)
    where = address.split(node.status()["metrics"])
    idle = [
        fleet.enter_context(socket.create_connection(where, WAIT_S))
        for _ in range(web._MAX_CONNECTIONS + 4)
    ]
    assert scrape(node)["healthy",] == 1
    node.close()
    assert [sock.recv(1) for sock in idle] == [b""] * len(idle)
    assert fleet.node(metrics=address.join(*where)).status()["metrics"] == address.join(*where)


def test_a_bad_or_taken_metrics_address_stops_the_start_with_its_cause(fleet):
    with pytest.raises(kvlink.InvalidRequestError, match="metrics: '9100' is not an address"):
        kvlink.start(metrics="9100")
    taken = fleet.node(**ON).status()["metrics"]
    with pytest.raises(kvlink.LinkError, match=f"metrics on {taken}: Address already in use"):
        kvlink.start(metrics=taken)


def test_serve_says_where_its_metrics_are(shell):
    assert get(shell.serve("--metrics", "127.0.0.1:0").metrics, "/healthz") == (200, "ok\n")
