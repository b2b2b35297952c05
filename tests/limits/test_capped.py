"""Under a memory cap, absurd arguments and memory that cannot be had are errors, not signals."""

import os
from pathlib import Path

import pytest
import torch

import kvlink
from tests.support import kv
from tests.support.nodes import WAIT_S

pytestmark = pytest.mark.slow  # most start a process that loads torch

MIB = 1 << 20

ABSURD = {
    "Region(1, range(10**12))": "max_region_blocks",
    "Region(1, range(10**30))": "max_region_blocks",
    "Region(1, itertools.repeat(0))": "max_region_blocks",
    "Region(1, numpy.broadcast_to(0, 10**12))": "max_region_blocks",
    "Region(1, torch.zeros(1, dtype=int).expand(10**12))": "max_region_blocks",
    "Region(1, [range(10**9)])": "flat sequence",
    "Region(1, [2**64])": "flat sequence",
    "Region(1, [0], layers=range(10**9))": "layers has more than",
    "Region(1, [0], layers=itertools.count())": "layers has more than",
    "Region(1, [0], 10**5000)": "tokens must be",
    "Shard(4, 10**9)": "heads is",
    "Shard(4, 1, layer_ids=range(10**9))": "layer_ids has more than",
    "node.allocate(10**9, (1,), torch.int8)": "layers",
    "node.allocate(1, range(1, 10**9), torch.int8)": "shape has more than",
    "node.register(itertools.repeat(torch.zeros(1)))": "tensors has more than",
    "node.publish('k', [cache.region([0])] * 10**5)": "list of regions",
    "node.publish('k', cache.region([0], 10**12))": "run past",
    "node.publish('k', cache.region(range(2**20 + 1)))": "max_region_blocks",
    "node.publish('k' * 1025, cache.region([0]))": "max_key_bytes",
    "node.publish('k', cache.region([0]), meta=bytes(65537))": "max_meta_bytes",
}

ENGINE = """
import itertools, json, resource, sys, numpy, torch, kvlink
from kvlink import Region, Shard
node = kvlink.start() if sys.argv[1] == "embedded" else kvlink.connect(sys.argv[1], timeout_s=20)
cache = node.allocate(1, (4, 8), torch.int8, block_size=8)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20),) * 2)
for call in sys.argv[2:]:
    try:
        print(json.dumps(["", repr(eval(call))]))
    except Exception as error:
        print(json.dumps([type(error).__name__, str(error)]))
"""


def test_an_engine_under_a_cap_gets_named_errors_and_goes_on(fleet, capped, mode):
    where = capped().control if mode == "standalone" else mode
    large = "node.allocate(1, (1 << 29,), torch.int8)"
    good = "node.copy(cache.region([0]), cache.region([1])).result(20).nbytes"
    engine = fleet.python("-c", ENGINE, where, *ABSURD, large, good)
    for call, cause in ABSURD.items():
        kind, text = engine.said()
        assert (kind, cause in text) == ("InvalidRequestError", True), (call, text)
    assert engine.said()[0] == "CapacityError"
    assert engine.said() == ["", "8"]


@pytest.fixture
def cgroup():
    """A memory group of 256 MiB inside our own, so that every limit on ours still holds."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {controllers: path for _, controllers, path in lines}
    if "memory" in paths:
        parent, limit = f"/sys/fs/cgroup/memory{paths['memory']}", "memory.limit_in_bytes"
    else:
        parent, limit = f"/sys/fs/cgroup{paths.get('', '')}", "memory.max"
    group = Path(parent, f"kvlink-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a control group: {error.strerror}")
    try:
        if not (group / limit).exists():
            pytest.skip("our control group does not delegate memory")
        (group / limit).write_text(str(256 * MIB))
        yield "sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")
    finally:
        group.rmdir()


def assert_refuses_and_goes_on(node, nbytes):
    with pytest.raises(kvlink.CapacityError, match=str(nbytes)):
        node.allocate(1, (nbytes,), torch.int8)
    src, dst = kv.source(node), kv.poisoned(node)
    node.copy(src.region([3]), dst.region([0])).result(WAIT_S)
    dst.receives(src, [3], [0])
    dst.verify()


def test_a_daemon_refuses_a_cache_beyond_its_address_space(fleet, capped):
    assert_refuses_and_goes_on(fleet.connect(capped()), 3072 * MIB)


def test_a_daemon_refuses_a_cache_beyond_its_control_group(cgroup, fleet):
    assert_refuses_and_goes_on(fleet.connect(fleet.serve(under=cgroup)), 300 * MIB)
