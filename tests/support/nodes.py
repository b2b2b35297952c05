"""Daemons in both modes, and the check that a test left nothing held."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import kvlink
from tests.support import kv
from tests.support.relay import Relay

MODES = ("embedded", "standalone")
WAIT_S = 20  # for what should take milliseconds, on a loaded machine
ROOT = Path(__file__).parents[2]


def until(condition, what="the condition"):
    """The first true value of `condition`."""
    deadline = time.monotonic() + WAIT_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {WAIT_S} s for {what}"
        time.sleep(0.005)
    return value


def links(node, direction="out"):
    return [link for link in node.status()["links"] if link["direction"] == direction]


def keys(node):
    return [key["key"] for key in node.status()["keys"]]


def leftovers(node):
    status = node.status()
    found = [f"key {key}" for key in status["keys"]]
    found += [f"held cache {c['id']}" for c in status["caches"] if c["holds"] or c["freed"]]
    found += [f"{status['running']} running"] if status["running"] else []
    for link in status["links"]:
        busy = [e for e in link["entities"] if e["state"] != "Idle" and not e["pulse"]]
        if link["queued"] or (busy and link["state"] == "up"):
            found.append(f"link {link['address']}: {link['queued']} queued, busy {busy}")
    return found


def assert_settles(node):
    """No key, hold or transfer is left, and every connection is idle."""
    with contextlib.suppress(AssertionError):
        until(lambda: not leftovers(node))
        return
    raise AssertionError(f"left behind: {leftovers(node)}")


class Process(subprocess.Popen):
    """A Python process that speaks lines of JSON."""

    def __init__(self, folder, args, settings, under=()):
        env = {name: value for name, value in os.environ.items() if not name.startswith("KVLINK_")}
        env |= {f"KVLINK_{name.upper()}": str(value) for name, value in settings.items()}
        self.log = Path(folder, "stderr")
        with self.log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            command = [*under, sys.executable, "-u", *map(str, args)]
            super().__init__(command, cwd=ROOT, env=env, bufsize=0, **pipes)

    def said(self):
        ready = select.select([self.stdout], [], [], 6 * WAIT_S)[0]
        line = ready and self.stdout.readline()
        assert line, f"the process said nothing: {self.log.read_text()}"
        return json.loads(line)

    @contextlib.contextmanager
    def stopped(self):
        self.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self.send_signal(signal.SIGCONT)

    def end(self):
        with self:
            self.kill()


class Fleet(contextlib.ExitStack):
    """Starts daemons, clients and relays, and ends them all."""

    def __init__(self):
        super().__init__()
        self.nodes, self.processes = [], []

    def folder(self):
        return self.enter_context(tempfile.TemporaryDirectory(prefix="kv"))  # short, for sockets

    def python(self, *args, under=(), **settings):
        """`under` is a command that runs it. Settings go in the environment."""
        process = Process(self.folder(), args, settings, under)
        self.callback(process.end)
        self.processes.append(process)
        return process

    def serve(self, listen="127.0.0.1:0", **settings):
        """A standalone daemon's process, with its `address` and `control`. See `python`."""
        where = "--listen", listen, "--control", f"ipc://{self.folder()}/control"
        process = self.python("-m", "kvlink", "serve", "--json", *where, **settings)
        vars(process).update(process.said())
        return process

    def connect(self, served):
        return self._keep(kvlink.connect(served.control, timeout_s=WAIT_S))

    def node(self, mode="embedded", **settings):
        if mode == "standalone":
            return self.connect(self.serve(**settings))
        return self._keep(kvlink.start(**settings))

    def relay(self, address):
        return self.enter_context(Relay(address))

    def _keep(self, node):
        self.nodes.append(self.enter_context(node))
        return node

    def assert_clean(self):
        for node in self.nodes:
            with contextlib.suppress(
                kvlink.ClosedError
            ):  # the test closed it, or killed its daemon
                assert_settles(node)
        for process in self.processes:
            assert "Traceback" not in process.log.read_text(), process.log.read_text()


class Daemons:
    """Standalone daemons that tests share, because each takes a while to start."""

    def __init__(self):
        self.fleet, self._served = Fleet(), {}

    def get(self, **settings):
        name = tuple(sorted(settings.items()))
        if name not in self._served:
            self._served[name] = self.fleet.serve(**settings)
        return self._served[name]

    def close(self):
        self._served.clear()
        self.fleet.processes.clear()
        self.fleet.close()


@dataclass
class Pair:
    """A prefill node `p` and a decode node `d`. `served` holds their processes, if any."""

    p: "kvlink.Client"
    d: "kvlink.Client"
    transport: str
    path: str  # how the bytes of a transfer should go
    device: str
    served: list

    def source(self, spec=kv.PAGED, **how):
        return kv.source(self.p, spec, device=self.device, **how)

    def poisoned(self, spec=kv.PAGED, **how):
        return kv.poisoned(self.d, spec, device=self.device, **how)

    def reversed(self):
        return replace(self, p=self.d, d=self.p, served=self.served[::-1])

    def to_p(self, via=None):
        return self.d.link((via or self.p).address, transport=self.transport)

    def to_d(self, via=None):
        return self.p.link((via or self.d).address, transport=self.transport)

    def asker(self, verb):
        return self.d if verb == "pull" else self.p

    def server(self, verb):
        return self.p if verb == "pull" else self.d

    def start(self, verb, src, region, dst, into, *, via=None, **options):
        """Start a pull or a push by cache id. A region is (blocks, tokens, layers), or less."""
        if verb == "pull":
            return self.d.pull(self.to_p(via), src.remote(*region), dst.region(*into), **options)
        return self.p.push(self.to_d(via), src.region(*region), dst.remote(*into), **options)

    def start_paused(self, verb, fleet, after):
        """Start a large transfer through a relay that stalls each stream `after` some bytes."""
        relay, every = fleet.relay(self.server(verb).address), (range(kv.LARGE.blocks),)
        src, dst = self.source(kv.LARGE), self.poisoned(kv.LARGE)
        relay.pause(after=after)
        return self.start(verb, src, every, dst, every, via=relay), relay, src, dst

    def move(self, *args, **options):
        return self.start(*args, **options).result(WAIT_S)
