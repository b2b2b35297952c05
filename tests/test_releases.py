"""The clients and daemons of each release still talk to ours. It takes them from git's history."""

import json
import subprocess

import pytest

import kvlink
from tests.support import kv
from tests.support.nodes import ROOT, WAIT_S, until

pytestmark = pytest.mark.full
RELEASES = ["dc7a88d"]

ENGINE = """
import json, sys, torch, kvlink
assert kvlink.__file__.startswith(sys.argv[1])
node = kvlink.connect(sys.argv[2])
values = node.allocate(2, (4096, 256), torch.int32)
landed = node.allocate(2, (4096, 256), torch.int32)
for tensor in values.tensors:
    tensor.copy_(torch.arange(4096 * 256).view(4096, 256))
for _ in range(100):  # long and short calls in turn, which must keep their order
    expect = node.expect("k", landed.region(range(4096)))
    node.release("k")
node.copy(values.region(range(4096)), landed.region(range(4095, -1, -1))).result(20)
print(json.dumps(torch.equal(landed.tensors[1].flip(0), values.tensors[1])))
sys.stdin.readline()
"""


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """The command that runs Python with that release's kvlink."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", request.param, "kvlink"], cwd=ROOT)
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    return folder, ["env", "-C", folder, f"PYTHONPATH={folder}"]


@pytest.mark.parametrize("old_end", ["p", "d"])
@pytest.mark.parametrize("transport", ["tcp", "local"])
@pytest.mark.parametrize("spec", [kv.PAGED, kv.LARGE], ids=["small", "large"])
def test_a_released_daemon_serves_our_client_and_links_with_ours(
    fleet, release, old_end, transport, spec, request
):
    """With --device, our end's cache lies there."""
    old, new = fleet.connect(fleet.serve(under=release[1])), fleet.node("standalone")
    p, d = (old, new) if old_end == "p" else (new, old)
    on = {old: "cpu", new: request.config.getoption("--device")}
    src, dst = kv.source(p, spec, device=on[p]), kv.poisoned(d, spec, device=on[d])
    first, second = range(6), range(6, 12)
    lease = p.publish("a", src.region(first), meta=b"token")
    pull = d.pull(d.link(p.address, transport=transport), "a", dst.region(second))
    assert (pull.result(WAIT_S).meta, lease.result(WAIT_S)) == (b"token", "pulled")
    expect = d.expect("b", dst.region(first))
    push = p.push(p.link(d.address, transport=transport), src.region(second), "b")
    assert push.result(WAIT_S).nbytes == expect.result(WAIT_S).nbytes
    mapped = (transport, spec) == ("local", kv.LARGE) and on[p] == "cpu"
    assert pull.result().paths == push.result().paths == ("mapped" if mapped else "socket",)
    dst.receives(src, [*first, *second], [*second, *first])
    dst.verify()
    with pytest.raises(kvlink.NotFoundError):
        d.pull(p.address, "a", dst.region(second)).result(WAIT_S)


@pytest.mark.parametrize("killed", [False, True])
def test_a_released_client_works_with_our_daemon_which_sees_it_go(fleet, release, killed):
    served = fleet.serve()
    engine = fleet.python("-c", ENGINE, release[0], served.control, under=release[1])
    assert engine.said() is True
    node = fleet.connect(served)
    assert len(node.status()["caches"]) == 2
    engine.kill() if killed else engine.stdin.close()
    until(lambda: not node.status()["caches"], "its caches to go")


def test_a_released_command_reads_our_status(fleet, release):
    served = fleet.serve(name="new")
    command = "-m", "kvlink", "status", "--json", "--control", served.control
    assert json.load(fleet.python(*command, under=release[1]).stdout)["name"] == "new"
