import gc
import sys

import pytest


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(autouse=True)
def no_rule_of_the_standin_is_broken():
    yield
    if rules := sys.modules.get("standin.rules"):
        gc.collect()
        broken, rules.broken[:] = rules.broken[:], []
        assert not broken


def pytest_ignore_collect(collection_path):
    """Only the stand-in lets a test hold a device still, count its work and break it."""
    if collection_path.name == "on_standin" and "standin" not in sys.modules:
        return True
    return None
