import sys

import pytest
import torch

import kvlink


@pytest.mark.slow
def test_the_commands_steer_a_daemon_from_pause_to_exit(shell):
    served = shell.serve()
    shell.env["KVLINK_CONTROL"] = served.control
    with kvlink.connect(served.control) as node:
        cache = node.allocate(1, (4, 8), torch.half)
        for key in ("a", "b\x1b[2J", "c"):
            node.publish(key, cache.region([1]), ttl_s=600)
        assert shell.json("pause") == {"paused": True}
        assert "healthy, paused" in shell.text("status")
        assert shell.text("resume") == "resumed\n" and not node.status()["paused"]

        assert shell.json("abort", "a", "z") == {"aborted": ["a"], "not_found": ["z"]}
        assert "keys or --all" in shell.fails("abort", code=2)
        assert shell.text("abort", "--all") == "aborted 'b\\x1b[2J', 'c'\n"
        assert shell.json("role", "decode")["role"] == node.status()["role"] == "decode"

        assert shell.json("sleep", cache.id) == {"cache": cache.id, "asleep": True}
        assert f"{cache.id} (asleep)" in shell.text("status")
        assert "no cache 7" in shell.fails("wake", 7)
        assert shell.text("wake", cache.id) == f"cache {cache.id} is awake\n"

        node.publish("late", cache.region([1]), ttl_s=600)
        assert shell.json("drain", "--grace", 0.1) == {"aborted": ["late"]}
        assert served.wait(30) == 0


CAPPED = """
import resource, threading
from kvlink.cli import main
import kvlink.daemon.control
{}
main()
"""
NO_DESCRIPTORS = "resource.setrlimit(resource.RLIMIT_NOFILE, (12, 12))"
NO_MEMORY = """
pages = int(open("/proc/self/statm").read().split()[0])
threading.stack_size(1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (64 << 20),) * 2)
"""


@pytest.mark.parametrize(
    ("cap", "cause"), [(NO_DESCRIPTORS, "limit of open files is 12"), (NO_MEMORY, "lack of memory")]
)
def test_a_daemon_that_lacks_resources_says_so_in_one_line(shell, cap, cause):
    assert cause in shell.fails("serve", program=[sys.executable, "-c", CAPPED.format(cap)])


def test_a_bad_peer_or_control_path_is_one_line(shell):
    assert "peers: 'nowhere' is not an address" in shell.fails("serve", KVLINK_PEERS="nowhere")
    (shell.folder / "file").touch()
    line = shell.fails("serve", "--control", f"ipc://{shell.folder}/file/control")
    assert "cannot open the control socket" in line and "Not a directory" in line
