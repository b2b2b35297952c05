import json
import re
import socket
import sys
from importlib import metadata

import pytest
import torch

import kvlink
from tests.support.nodes import until

pytestmark = pytest.mark.slow  # each starts several processes


@pytest.fixture
def node(shell):
    """An embedded daemon, which the shell's commands reach through KVLINK_CONTROL."""
    shell.env["KVLINK_CONTROL"] = control = f"ipc://{shell.folder}/control"
    with kvlink.start(control=control, name="here", role="decode") as node:
        yield node


@pytest.fixture
def peer():
    with kvlink.start(name="there", role="prefill") as peer:
        yield peer


def test_link_check_status_and_unlink_between_two_served_daemons(shell):
    there = shell.serve("--name", "there", "--role", "prefill")
    control = "--control", shell.serve().control
    named = {"address": there.address, "name": "there", "role": "prefill", "transport": "tcp"}

    assert shell.json("link", there.address, "--transport", "tcp", *control) == named
    checked = shell.json("check", there.address, *control)
    assert named.items() <= checked.items() and checked["seconds"] > 0
    (link,) = shell.json("status", *control)["links"]
    assert named.items() <= link.items() and link["state"] == "up"
    assert shell.json("unlink", there.address, *control) == {"address": there.address}
    assert shell.json("status", *control)["links"] == []


def test_answers_for_people_name_the_peer(shell, node, peer):
    who = f"there (prefill) at {peer.address}"
    assert shell.text("link", peer.address) == f"linked to {who} over local\n"
    checked = shell.text("check", peer.address)
    assert re.fullmatch(rf"{re.escape(who)} answered in [\d.]+ m?s over local\n", checked)
    assert shell.text("check") == f"here (decode) at {node.address} is healthy\n"
    assert shell.text("unlink", peer.address) == f"unlinked {peer.address}\n"


def test_status_shows_entities_transfers_caches_and_keys(shell, node, peer):
    source, cache = (each.allocate(2, (4, 250), torch.float32) for each in (peer, node))
    node.pull(peer.address, kvlink.Region(source.id, [0, 1]), cache.region([2, 3])).result()
    node.publish("prompt-7", cache.region([2, 3]), keep=True)

    rows = [line.split() for line in shell.text("status").splitlines()]
    link, transfers = (row for row in rows if row[:1] == [peer.address])
    assert link[1:6] == ["out", "there", "prefill", "up", "local"]
    assert re.fullmatch(r"\d+:idle", link[6], re.I)
    assert transfers[1:7] == ["out", "0", "1", "0", "4.0", "kB"]
    assert transfers[7:9] == transfers[9:11] == transfers[11:13]  # min, mean and max of one
    assert [str(cache.id), "-", "cpu", "2", "[4,", "250]", "float32", "8.0", "kB", "1"] in rows
    assert ["prompt-7", "prefix", str(cache.id)] in [row[:3] for row in rows]


def test_status_says_why_a_link_is_down(shell, node, peer):
    node.link(peer.address)
    peer.close()
    until(lambda: node.status()["links"][0]["error"], "the link to go down")
    assert re.search(rf"^{peer.address}: .*connect", shell.text("status"), re.M)


def test_names_and_keys_stay_text(shell, node):
    odd, shown = "[bold]a[/x]:smile:\x1b[2J\nb", r"[bold]a[/x]:smile:\x1b[2J\nb"
    node.publish(odd, node.allocate(1, (1, 8), torch.uint8, tag=odd).region([0]))
    with kvlink.start(name=odd) as peer:
        assert shown in shell.text("link", peer.address)
        assert shell.text("status").count(shown) == 3
        assert shell.json("status")["keys"][0]["key"] == odd


def test_check_fails_and_status_warns_when_the_daemon_is_not_healthy(shell, node, monkeypatch):
    monkeypatch.setattr("kvlink.daemon.core._STALLED_S", 0)
    assert f"here (decode) at {node.address} is not healthy" in shell.fails("check", "--json")
    assert "NOT HEALTHY" in shell.text("status")


def test_a_name_outside_the_locale_is_escaped(shell, node):
    with kvlink.start(name="été") as peer:
        assert r"\xe9t\xe9" in shell.text("link", peer.address, PYTHONIOENCODING="ascii")


def test_unlink_waits_for_a_running_transfer_and_force_cancels_it(shell, node, peer):
    source, cache = (each.allocate(2, (4, 8), torch.uint8) for each in (peer, node))
    lease = peer.publish("slow", source.region([0]), layered=True, keep=True, ttl_s=120)
    lease.layer_ready(0)

    transfer = node.pull(peer.address, "slow", cache.region([1]), timeout_s=120)
    transfer.layer(0).result(30)
    assert shell.json("unlink", peer.address, "--force") == {"address": peer.address}
    with pytest.raises(kvlink.CancelledError):
        transfer.result(30)

    transfer = node.pull(peer.address, "slow", cache.region([1]), timeout_s=120)
    transfer.layer(0).result(30)
    unlink = shell.start("unlink", peer.address, "--json")
    with pytest.raises(TimeoutError):
        transfer.result(2)
    assert unlink.poll() is None
    lease.layer_ready(1)
    assert transfer.result(30).nbytes == 16
    assert json.loads(unlink.communicate(timeout=30)[0]) == {"address": peer.address}


def test_a_bad_peer_is_one_line_that_names_it(shell, node):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        for command in ("link", "check"):
            assert address in shell.fails(command, address, "--json")
        assert "'pigeon'" in shell.fails("link", address, "--transport", "pigeon")
    assert "is not an address" in shell.fails("link", "no\nport")


def test_no_daemon_is_one_line_that_names_the_endpoint(shell):
    control = f"ipc://{shell.folder}/nobody"
    assert control in shell.fails("status", "--control", control)


def test_wrong_usage_is_one_line_and_status_2(shell):
    assert "ADDRESS" in shell.fails("link", code=2)
    assert "--secret" in shell.fails("serve", "--secret", "x", code=2)


def test_admin_commands_do_not_import_torch(shell, node, peer):
    for command in ("link", "check", "status", "unlink"):
        args = () if command == "status" else (peer.address,)
        done = shell.run(command, *args, PYTHONPROFILEIMPORTTIME=1)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert done.returncode == 0
        assert "zmq" in imported and "torch" not in imported


def test_version_and_help(shell):
    module = [sys.executable, "-m", "kvlink"]
    assert shell.text("--version", program=module) == f"kvlink {metadata.version('kvlink')}\n"
    assert {"serve", "link", "unlink", "check", "status", "demo"} <= set(shell.text().split())


def test_help_shows_a_flag_with_no_value(shell):
    shown = shell.text("unlink", "--help")
    for flag in ("--force", "--json", "--help"):
        assert re.search(rf"{flag} +[A-Z][a-z]+ ", shown), shown
