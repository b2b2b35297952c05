"""In CI a skipped test fails, so that a missing tool or library cannot hide one.

pyproject.toml loads this plugin into every pytest run, tests/vllm's and the tests' own included.
A test that can never run in CI, such as one that needs a real GPU, is deselected instead.
"""

import os

import pytest


def _judged(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        path, line, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"{path}:{line}: CI allows no skip. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _judged((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _judged((yield))
