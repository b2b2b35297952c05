"""Run these with tests/vllm/run, which gives them vLLM and a network of their own."""

import contextlib
import logging

import pytest

pytest.register_assert_rewrite("tests.vllm.servers", "tests.vllm.engines")

from kvlink.engines.vllm.releases import RELEASE  # noqa: E402
from tests.vllm.engines import Engine  # noqa: E402
from tests.vllm.servers import save_model  # noqa: E402

# vllm-ascend changes vLLM as it is imported, and kvlink's first release knows only vLLM 0.33.
collect_ignore = ["ascend", *(["test_first_release.py"] if RELEASE != "0.33" else [])]


def pytest_collection_modifyitems(items):
    for item in items:  # the first test of a file waits for its servers
        item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return str(save_model(tmp_path_factory.mktemp("model")))


@pytest.fixture
def engine(model):
    with contextlib.ExitStack() as stack:
        yield lambda *args, model=model, **more: stack.enter_context(Engine(model, *args, **more))


@pytest.fixture
def log(caplog):
    """vLLM's loggers do not reach the root, where pytest listens."""
    logger = logging.getLogger("vllm.kvlink")
    caplog.set_level(logging.INFO, logger.name)
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
