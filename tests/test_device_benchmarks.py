"""The comparison and scripts/device-check, on the stand-in."""

import importlib
import json
import os
import re
import subprocess
import sys

import pytest
import torch

from tests.support.devices import standin_environment
from tests.support.nodes import ROOT


def run(*command, **env):
    env = os.environ | env
    return subprocess.run(
        [sys.executable, *map(str, command)], cwd=ROOT, env=env, capture_output=True, text=True
    )


@pytest.fixture
def imported(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize("block", [2, 1], ids=["asked for", "another"])
def test_one_wrong_byte_in_any_block_fails_the_check(imported, block):
    contender = imported("on_device.contender")
    w, request = imported("workloads").Workload(2, 16, 2, True, 1), contender.Request("", [3], [2])
    pool = torch.zeros(w.pool_shape, dtype=torch.uint8)
    pool[:, 2] = torch.stack([contender.content(w, index, "cpu")[3] for index in range(2)])
    contender.check(w, pool, request)
    pool[1, block, 5] ^= 1
    with pytest.raises(AssertionError, match="1 bytes of tensor 1"):
        contender.check(w, pool, request)


def test_each_target_is_judged_against_the_fastest_rival_that_was_timed(imported):
    def row(contender, ms, **more):
        return {"contender": contender, "workload": "paged", "ms": ms, "first_ms": ms} | more

    rows = [
        row("limit-ipc-kernel", 0.5),
        row("limit-ipc-torch", 2),
        row("nixl-local-packed", 1),
        row("nixl-local", 16),
        row("kvlink-embedded-local", 1.6, first_ms=3.3, MiB=128),
        row("kvlink-copy-to-host", 5),
    ]
    beside = {"GB/s": 2, "graphed_ms": (10, 10.4), "eager_ms": (10, 10.9), "captures": False}
    rows.append({"contender": "kvlink-embedded-tcp", "workload": "paged", "engine": "source"})
    rows[-1] |= beside
    found = imported("on_device.targets").verdicts(rows)
    assert [(verdict.target.figure, verdict.word) for verdict in found] == [
        ("ms behind limit-ipc-*", "MISSED"),
        ("speed over nixl-local", "met"),
        ("the first transfer's time over a later one's", "MISSED"),
        ("MiB of device memory", "met"),
        ("speed over limit-to-host", "unchecked"),
        ("the first transfer's time over a later one's", "met"),
        ("GB/s kept up beside an engine", "met"),
        ("% added to its graphed step", "MISSED"),
        ("% added to its eager step", "met"),
        ("graphs that it captured, of one", "MISSED"),
    ]


@pytest.mark.slow
def test_with_no_accelerator_the_check_says_so():
    done = run("scripts/device-check", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (2, "")
    assert "finds no accelerator" in done.stderr


@pytest.mark.full
def test_the_comparison_times_kvlink_beside_a_limit_and_an_engine(tmp_path):
    names, output = ["kvlink-embedded-local", "limit-ipc-kernel"], tmp_path / "rows"
    command = "benchmarks/device_compare.py", "--small", "-o", output, *names
    done = run(*command, **standin_environment("cuda"))
    assert done.returncode in (0, 3), done.stdout + done.stderr
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    timed = [(row["contender"], row["workload"], row.get("paths")) for row in rows if "ms" in row]
    assert timed == [
        (name, workload, paths)
        for name, paths in zip(names, (["device_ipc"], None), strict=True)
        for workload in ("contiguous", "paged", "fine")
    ]
    captured = {row["engine"]: row["captures"] for row in rows if "engine" in row}
    assert captured == {"source": True, "destination": True}
    assert 0 < rows[0]["MiB"] <= 128
    assert "Traceback" not in done.stderr  # of a rule of the stand-in


@pytest.mark.full
@pytest.mark.timeout(1300)
@pytest.mark.parametrize("kind", ["cuda", "npu"])
def test_the_check_runs_everything_with_a_model_of_its_own(tmp_path, kind):
    options = "--standin", kind, "--seconds", 1200
    done = run("scripts/device-check", *options, HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("== demo passed, tests passed, comparison passed\n")
    assert "random-gpt2" in done.stdout
    assert kind == "npu" or not re.search("left out|unchecked", done.stdout)
