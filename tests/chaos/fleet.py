"""The processes of a run: starting them, hearing from them, and what they hold."""

import collections
import gc
import json
import mmap
import os
import re
import secrets
import select
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import kvlink
from tests.chaos import habits, network, prompts
from tests.chaos.engine import SMALL_BYTES, Engine

PEER_TIMEOUT_S = 1.0


class Fleet:
    """Keep its process to one thread: clients are forked from it, with torch already imported."""

    def __init__(self, seed, sabotage):
        self.seed, self.sabotage, self.secret = seed, sabotage, secrets.token_hex(16)
        self.pids, self.lives, self.resting = {}, 0, {}
        self.counts, self.violations = collections.Counter(), []
        self.phase = mmap.mmap(-1, 1)
        self._heard, self._told = os.pipe()
        self._partial, self._daemons, self._logs = b"", {}, {}
        for number in habits.SIGNALS:  # until a new client has set its handlers
            signal.signal(number, signal.SIG_IGN)

    def start(self, name):
        self.lives += 1
        self.pids[name] = self._daemon(name) if name in network.HOSTS else self._client(name)

    def _daemon(self, host):
        settings = {
            "name": host,
            "role": "prefill" if host[0] == "p" else "decode",
            "listen": network.address(host),
            "control": network.control(host),
            "secret": self.secret,
            "small_bytes": SMALL_BYTES,
            "stripes": 2,
            "max_queued_transfers": habits.QUEUED,
            "drain_grace_s": 0.3,
            "peer_timeout_s": PEER_TIMEOUT_S,
            **prompts.settings(host),
        }
        env = {key: value for key, value in os.environ.items() if not key.startswith("KVLINK_")}
        env |= {f"KVLINK_{key.upper()}": str(value) for key, value in settings.items()}
        module = ["tests.chaos.sabotage", self.sabotage] if self.sabotage else ["kvlink"]
        command = [*network.inside(host), sys.executable, "-m", *module, "serve"]
        with self._log(host) as log:
            self._daemons[host] = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        return self._daemons[host].pid

    def _client(self, name):
        arguments = name, self.lives, self.seed, self.secret, self.phase, self._told
        return self._fork(name, lambda: Engine(*arguments).run())

    def _fork(self, name, work):
        gc.freeze()  # or a collection in the child would copy every page
        with self._log(name) as log:
            if pid := os.fork():
                return pid
            os.dup2(log.fileno(), 2)
        try:
            work()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _log(self, name):
        return self._logs.setdefault(name, Path(network.FOLDER, f"{name}.log")).open("a")

    def signal(self, name, number):
        os.kill(self.pids[name], number)

    def exit_code(self, name):
        """None while it runs. A process that has ended leaves the fleet."""
        if name in self._daemons:
            code = self._daemons[name].poll()
        else:
            pid, status = os.waitpid(self.pids[name], os.WNOHANG)
            code = os.waitstatus_to_exitcode(status) if pid else None
        if code is not None:
            del self.pids[name]
        return code

    def listen(self, wait_s):
        if not select.select([self._heard], [], [], wait_s)[0]:
            return
        *lines, self._partial = (self._partial + os.read(self._heard, 1 << 16)).split(b"\n")
        for message in map(json.loads, lines):
            if "violation" in message:
                self.violations.append(message["violation"])
            else:
                self.counts.update(message["counts"])
                self.resting[message["name"]] = message["resting"]

    def tracebacks(self):
        """The first that each process has logged."""
        for name, path in self._logs.items():
            text = path.read_text(errors="replace")
            if (at := text.find("Traceback")) >= 0:
                yield f"traceback: {name}: {text[max(0, at - 200) : at + 2500]}"

    def statuses(self):
        """Asked by a child, since a client here would start threads."""
        reader, writer = os.pipe()

        def ask():
            found = {h: kvlink.connect(network.control(h)).status() for h in network.HOSTS}
            with open(writer, "w") as stream:
                json.dump(found, stream)

        pid = self._fork("status", ask)
        os.close(writer)
        with open(reader) as stream:
            text = stream.read()
        os.waitpid(pid, 0)
        return json.loads(text or "{}")

    def usage(self, name):
        proc = Path(f"/proc/{self.pids[name]}")
        status = dict(re.findall(r"(\w+):\s+(\d+)", (proc / "status").read_text()))
        return {
            "descriptors": len(os.listdir(proc / "fd")),
            "threads": int(status["Threads"]),
            "memory_kib": int(status["RssAnon"]),
        }

    def mapped(self, name):
        """The shared segments that it keeps alive, by inode."""
        lines = Path(f"/proc/{self.pids[name]}/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "/memfd:" in line}

    def store_segments(self, host):
        """Those that it has open for writing, which a peer's mapping is not, by inode."""
        lines = Path(f"/proc/{self.pids[host]}/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if re.search("rw-s.*/memfd:kvlink-store", line)}

    def close(self):
        for name in self.pids:
            self.signal(name, signal.SIGKILL)
