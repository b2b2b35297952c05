"""The plugin that fails a skipped test in CI, as pyproject.toml loads it."""

import os
import subprocess
import sys

import pytest

from tests.support.nodes import ROOT

TESTS = """
import pytest

@pytest.mark.skipif(True, reason="needs a marker's thing")
def test_marked(): ...

def test_called(): pytest.skip("needs a call's thing")

@pytest.mark.xfail
def test_known(): raise ValueError
"""


@pytest.mark.parametrize(
    ("ci", "code", "summary"),
    [("", 0, "3 skipped, 1 xfailed"), ("true", 1, "1 failed, 1 xfailed, 2 errors")],
)
def test_a_skip_fails_in_ci_and_nowhere_else(tmp_path, ci, code, summary):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('no_such')")
    command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", "-rs", tmp_path]
    command += ["--continue-on-collection-errors", "-p", "no:cacheprovider"]
    done = subprocess.run(command, env=os.environ | {"CI": ci}, capture_output=True, text=True)
    assert done.returncode == code and summary in done.stdout, done.stdout + done.stderr
    for reason in ("a marker's thing", "a call's thing", "no_such"):
        assert reason in done.stdout
