"""The commands on a host where several engine workers each embed a daemon."""

import pytest

from kvlink.daemon import folder

pytestmark = pytest.mark.slow  # each starts several processes

NAMES = ["host/decode/0", "host/prefill/0", "host/prefill/1"]


@pytest.fixture(params=["found", "named"])
def workers(request, shell, fleet, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(shell.folder))
    stem = folder.endpoint(folder.ENGINE)
    if request.param == "named":
        shell.env["KVLINK_CONTROL"] = f"ipc://{shell.folder}/vllm"
        stem = shell.env["KVLINK_CONTROL"] + "-"
    return [fleet.node(control=f"{stem}{n}", name=name) for n, name in enumerate(NAMES[::-1])]


def test_status_check_and_top_cover_every_worker(shell, workers):
    assert [state["name"] for state in shell.json("status")["workers"]] == NAMES
    assert [line.split()[0] for line in shell.text("check").splitlines()] == NAMES
    for shown in (shell.text("status"), shell.text("top", "--interval", 0.05)):
        assert [line.split()[0] for line in shown.splitlines() if "host/" in line] == NAMES


def test_one_paused_worker_makes_the_host_unready_and_all_drain_together(shell, workers):
    workers[0].pause()
    assert "host/prefill/1" in shell.fails("check", "--ready")
    workers[0].resume()
    assert len(shell.json("check", "--ready")["workers"]) == 3
    assert shell.text("drain", "--all") == "drained\n"
    assert all(worker.status()["draining"] for worker in workers)
    assert "it is draining" in shell.fails("check", "--ready")
