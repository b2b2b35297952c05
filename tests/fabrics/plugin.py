"""`--fabric NAME`: the tests of `local` run over that fabric instead, and the others not at all."""

import socket

import pytest

import kvlink
from kvlink.transport.fabrics import reader
from tests.support.nodes import Fleet


def pytest_sessionstart():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise pytest.UsageError("--fabric opens unauthenticated ports: see docs/fabrics.md#tests")


def pytest_collection_modifyitems(config, items):
    kept = []
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        local = [
            name for name, value in params.items() if isinstance(value, str) and value == "local"
        ]
        for name in {"transport", "shared_cluster"}.intersection(local):
            params[name] = config.getoption("--fabric")
        if local or item.path.parent.name == "on_fabric":
            kept.append(item)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


@pytest.fixture(scope="session")
def name(request):
    return request.config.getoption("--fabric")


@pytest.fixture(scope="session", autouse=True)
def kept_open(name):
    """The last daemon of a process closes the library, which is too slow for every test."""
    with kvlink.start() as node:
        node.link(node.address, transport=name)
        yield


@pytest.fixture(autouse=True)
def short_runs_too(request, monkeypatch):
    """Resharding's tiny models would otherwise go over the socket."""
    if "cluster" in request.fixturenames:
        monkeypatch.setattr(reader, "SHORTEST_RUN_BYTES", 16)


@pytest.fixture(autouse=True)
def opened_before_a_short_handshake(monkeypatch, name):
    def serve(self, *args, real=Fleet.serve, **settings):
        early = {"fabrics": name} if "peer_timeout_s" in settings else {}
        return real(self, *args, **early | settings)

    monkeypatch.setattr(Fleet, "serve", serve)
