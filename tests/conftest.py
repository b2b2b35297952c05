"""Fixtures. Each checks afterwards that no key, hold or transfer is left, and nothing crashed."""

import contextlib
import gc
import os
import signal
import sys

import pytest

# The tests start hundreds of Python processes, and compiling kvlink anew doubles each one's time.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's idle threads spin, on the others' cores

pytest.register_assert_rewrite("tests.support")

from kvlink.settings import FABRICS  # noqa: E402
from tests.support.devices import provide  # noqa: E402
from tests.support.nodes import MODES, Daemons, Fleet, Pair, links, until  # noqa: E402

# With small_bytes=0 even a tiny transfer takes the path of a large one.
LARGE = {"small_bytes": 0, "stripes": 3}
WAYS = {"tcp": ("tcp", LARGE), "local": ("local", LARGE), "small": ("local", {})}
# Of the six cases of `any_pair`, the quick tests take each way once, and each mode.
QUICK_PAIRS = {("embedded", "tcp"), ("standalone", "local"), ("embedded", "small")}
# These are slow, but not marked so, since a fabric's suite takes only the tests that have no mark.
SLOW_TESTS = {
    "test_8_threads_that_submit_and_cancel_500_times_each_get_their_own_replies",
    "test_four_kinds_of_layer_move_as_one_request",
    "test_the_usual_axis_orders_reach_each_other",
}


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the transport contract's caches live")
    parser.addoption("--fabric", choices=FABRICS, help="run what `local` would, over this instead")


def pytest_configure(config):
    # A shell's background job ignores SIGINT, and so would the processes to which tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    provide(config.getoption("--device"))
    if config.getoption("--fabric"):
        config.pluginmanager.import_plugin("tests.fabrics.plugin")


def pytest_ignore_collect(collection_path, config):
    """tests/test_devices.py runs this folder in a process that has a device."""
    if collection_path.name == "on_device" and config.getoption("--device") == "cpu":
        return True
    if collection_path.name in ("vllm", "sglang"):
        return True  # each has a script `run`, and an environment of its own
    if collection_path.name == "on_fabric" and not config.getoption("--fabric"):
        return True  # tests/fabrics/test_suites.py runs it, in a network namespace
    return None


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    plain = config.getoption("--device") == "cpu" and not config.getoption("--fabric")
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        pair = params.get("mode"), params.get("any_pair")
        slow = (all(pair) and pair not in QUICK_PAIRS) or item.originalname in SLOW_TESTS
        if (plain and slow) or item.get_closest_marker("full"):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks torch and transformers, and stalls the daemons


@pytest.fixture
def device():
    """tests/transport overrides this with --device."""
    return "cpu"


@pytest.fixture
def fleet(caplog):
    with Fleet() as fleet:
        yield fleet
        fleet.assert_clean()
    crashes = [record for record in caplog.get_records("call") if record.exc_info]
    assert not crashes, [(record.getMessage(), record.exc_info[1]) for record in crashes]


@pytest.fixture
def watched(fleet):
    """Makes a node in either mode that publishes events."""

    def watched(mode="embedded", **settings):
        if mode == "embedded":
            settings = {"control": f"ipc://{fleet.folder()}/control"} | settings
        return fleet.node(mode, **settings)

    return watched


@pytest.fixture(scope="session")
def daemons():
    with contextlib.closing(Daemons()) as daemons:
        yield daemons


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture(params=["pull", "push"])
def verb(request):
    return request.param


@pytest.fixture
def make_pair(fleet, daemons, mode, device, request):
    """Makes a pair in `mode`. Standalone daemons are shared, but clients and links are new."""
    pairs = []

    def make(way="tcp", **more):
        transport, settings = WAYS[way]
        if device != "cpu":  # chunks of 1 MiB, so that a large transfer has several
            settings = settings | {"max_staging_bytes": 32 << 20}
        ends = [settings | more | {"name": role[0], "role": role} for role in ("prefill", "decode")]
        served = [daemons.get(**end) for end in ends if mode == "standalone"]
        p, d = map(fleet.connect, served) if served else (fleet.node(**end) for end in ends)
        path = "socket" if way != "local" else "mapped" if served else "readv"
        if way == "local" and device != "cpu":
            path = "device_ipc"
        if way == "local" and (fabric := request.config.getoption("--fabric")):
            transport = path = fabric
        pairs.append(Pair(p, d, transport, path, device, served))
        return pairs[-1]

    yield make
    try:
        fleet.assert_clean()
        daemons.fleet.assert_clean()
        _reset([served for pair in pairs for served in pair.served], fleet)
    except BaseException:
        daemons.close()  # so that one fault fails one test
        raise


def _reset(shared, fleet):
    for node in fleet.nodes:
        node.close()
    nodes = [fleet.connect(served) for served in shared]
    for node in nodes:
        node.resume()
        for link in links(node):
            node.unlink(link["address"], force=True)
    for node in nodes:
        until(
            lambda node=node: not any(map(node.status().get, ("links", "caches"))),
            "a shared daemon to lose its links and caches",
        )


@pytest.fixture(params=WAYS)
def any_pair(request, make_pair):
    """Every mode, on every data path."""
    return make_pair(request.param)


@pytest.fixture
def pair(make_pair):
    """Every mode, over tcp."""
    return make_pair()
