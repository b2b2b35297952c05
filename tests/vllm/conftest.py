"""Run these with tests/vllm/run, which gives them vLLM and a network of their own."""

import contextlib

import pytest

pytest.register_assert_rewrite("tests.vllm.servers", "tests.vllm.engines")

from tests.vllm.engines import Engine  # noqa: E402
from tests.vllm.servers import save_model  # noqa: E402


def pytest_collection_modifyitems(items):
    for item in items:  # the first test of a file waits for its servers
        item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return str(save_model(tmp_path_factory.mktemp("model")))


@pytest.fixture
def engine(model):
    with contextlib.ExitStack() as stack:
        yield lambda *args, **more: stack.enter_context(Engine(model, *args, **more))
