import json

import pytest
import torch

import kvlink
from tests.support import kv
from tests.support.kv import KV, PAGED

ENGINE = """
import json, sys, kvlink
from tests.support import kv
from tests.support.devices import provide
provide(device := sys.argv[1])
node = kvlink.start(small_bytes=0, max_staging_bytes=32 << 20, peer_timeout_s=float(sys.argv[2]))
scope = dict(globals())
print(json.dumps(node.address))
for line in sys.stdin:
    print(json.dumps(eval(json.loads(line), scope), default=str))
"""


class Engine:
    """Another process, with an embedded daemon `node`."""

    def __init__(self, fleet, device, peer_timeout_s=20):
        self.process = fleet.python("-c", ENGINE, device, peer_timeout_s)
        self.address = self.process.said()

    def __call__(self, expression):
        self.process.stdin.write(json.dumps(expression).encode() + b"\n")
        return self.process.said()

    def source(self, name="src", **how):
        """A cache there, and a copy of it here to compare with."""
        place = f"kv.place(node, kv.PAGED, **{{'device': device}} | {how})"
        cache_id = self(f"({name} := {place}.fill(5)).cache.id")
        copy = KV(PAGED, PAGED.tensors()).fill(5)
        copy.remote = lambda *region: kvlink.Region(cache_id, *region)
        return copy


@pytest.fixture
def engine(fleet):
    return lambda *args, **options: Engine(fleet, *args, **options)


@pytest.fixture
def node(fleet):
    """Makes an embedded daemon on which every transfer is a large one."""
    usual = {"small_bytes": 0, "max_staging_bytes": 32 << 20, "peer_timeout_s": 20}
    return lambda mode="embedded", **settings: fleet.node(mode, **usual | settings)


@pytest.fixture
def kind(device):
    return torch.device(device).type


@pytest.fixture
def pulled():
    def pull(node, address, src, dst: kv.KV):
        """The paths of a pull, which has been checked."""
        result = node.pull(address, src.remote([7, 2, 3]), dst.poison().region([1, 9, 4])).result(
            60
        )
        assert result.nbytes == dst.receives(src, [7, 2, 3], [1, 9, 4])
        dst.verify()
        return result.paths

    return pull
