"""Run these with tests/sglang/run, which gives them SGLang and a network of their own."""

import pytest

pytest.register_assert_rewrite("tests.sglang.servers", "tests.sglang.ranks")

from tests.sglang.servers import START_S, Server, save_model  # noqa: E402


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.full)
        item.add_marker(pytest.mark.timeout(2 * START_S))  # it may wait for its servers


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def alone(model):
    """One engine, which does not name kvlink. It starts beside the first test's servers."""

    class Alone(Server):
        def post(self, *args, **more):
            self.wait()
            return super().post(*args, **more)

    with Alone(model) as server:
        yield server
