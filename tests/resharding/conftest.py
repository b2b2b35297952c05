import pytest

pytest.register_assert_rewrite("tests.resharding.groups")

from tests.resharding.groups import Cluster  # noqa: E402
from tests.support.nodes import Fleet  # noqa: E402


@pytest.fixture(scope="module", params=["tcp", "local"])
def shared_cluster(request):
    with Fleet() as fleet:
        yield Cluster(fleet, request.param)


@pytest.fixture
def cluster(shared_cluster, caplog):
    """Afterwards no key, hold or transfer may be left, and nothing may have crashed."""
    yield shared_cluster
    shared_cluster.clear()
    assert not [record.getMessage() for record in caplog.get_records("call") if record.exc_info]
