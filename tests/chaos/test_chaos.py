import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def chaos(*options):
    command = [sys.executable, "-m", "tests.chaos", *options]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=280)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def test_nothing_is_wrong_stuck_or_lost_under_every_kind_of_fault():
    code, report = chaos("--transfers", "1000", "--faults", "24")
    assert not report["violations"], "\n".join(report["violations"])
    assert code == 0
    assert report["transfers"] >= 1000
    assert list(report["faults"].values()) == [2] * 12
    assert len(report["kinds"]) == 8  # pull and push, tcp and local, small and large
    assert report["paths"].keys() == {"socket", "mapped"}
    assert report["errors"].keys() >= {"LinkError", "ClosedError", "CancelledError"}
    assert len(report["hits"]) == 3 and len(report["hit_kinds"]) == 4
    for count in ("saved_chunks", "evicted_chunks", "loaded_chunks"):
        assert report["stores"]["d0"][count], count  # which has run from the start
    assert not any(store["damaged_chunks"] for store in report["stores"].values())


@pytest.mark.parametrize(
    "bug", ["early-release", pytest.param("early-failure", marks=pytest.mark.full)]
)
def test_a_daemon_that_gives_blocks_back_too_soon_fails_the_run(bug):
    code, report = chaos("--sabotage", bug)
    assert code == 1
    # A late write is a wrong byte if the next transfer already has the block.
    assert report["violations"][0].startswith(("wrong byte", "late write"))


@pytest.mark.full
def test_a_store_that_serves_another_prefix_fails_the_run():
    code, report = chaos("--sabotage", "unread-chunk")
    assert code == 1
    assert report["violations"][0].startswith("wrong byte") and "load of" in report["violations"][0]
