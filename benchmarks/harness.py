"""What the benchmarks share: daemons in either mode, objects in other processes, and memory."""

import ctypes
import fcntl
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import kvlink

_folder = tempfile.TemporaryDirectory(prefix="kvbench")


def _die_with_parent():
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def spawn(*command, **options):
    """A server that ends with this process."""
    return subprocess.Popen(list(map(str, command)), preexec_fn=_die_with_parent, **options)


def node_in(mode, listen="127.0.0.1:0", **settings):
    """A client. A standalone one has its daemon's `pid`, and ends the daemon when it closes."""
    if mode == "embedded":
        return kvlink.start(listen, **settings)
    control = f"ipc://{tempfile.mkdtemp(dir=_folder.name)}/control"
    env = os.environ | {f"KVLINK_{name.upper()}": str(value) for name, value in settings.items()}
    command = [sys.executable, "-m", "kvlink", "serve", "--control", control]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    daemon = spawn(*command, "--listen", listen, env=env, **quiet)
    node = kvlink.connect(control, timeout_s=60)
    detach = node.close

    def close():
        detach()
        daemon.kill()
        daemon.wait()

    node.pid, node.close = daemon.pid, close
    return node


def _serve(pipe, env, make, arguments):
    _die_with_parent()
    os.environ.update(env)
    try:
        target = make(*arguments)
        pipe.send((True, None))
        while call := pipe.recv():
            pipe.send((True, getattr(target, call[0])(*call[1])))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    _folder.cleanup()
    os._exit(0)  # the peers' libraries can hang on the way out


class Child:
    """`make(*arguments)` in a new process. Its methods are called there."""

    def __init__(self, make, *arguments, env=None, start="spawn"):
        context = multiprocessing.get_context(start)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, env or {}, make, arguments))
        self._process.start()
        theirs.close()
        self.pid, self._unanswered = self._process.pid, 1

    def begin(self, name, *arguments):
        """Call without waiting. `answer` then gives the result."""
        self._pipe.send((name, arguments))
        self._unanswered += 1

    def answer(self, timeout_s=300):
        value = None
        while self._unanswered:
            if not self._pipe.poll(timeout_s):
                raise TimeoutError(f"no answer in {timeout_s} s")
            ok, value = self._pipe.recv()
            self._unanswered -= 1
            if not ok:
                raise RuntimeError(value)
        return value

    def __getattr__(self, name):
        def call(*arguments):
            self.begin(name, *arguments)
            return self.answer()

        return call

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self._pipe.send(None)
            self._process.join(2)
        except OSError:
            pass
        self._process.kill()
        self._process.join()


def only_loopback():
    """Whether no other interface is up. The peers listen on every one."""
    with socket.socket() as probe:
        return not any(
            fcntl.ioctl(probe, 0x8913, name.encode().ljust(40, b"\0"))[16] & 1  # SIOCGIFFLAGS
            for _, name in socket.if_nameindex()
            if name != "lo"
        )


def memory_mib(field="VmRSS", pid="self"):
    words = Path(f"/proc/{pid}/status").read_text().split()
    return int(words[words.index(f"{field}:") + 1]) / 1024


def extra_memory_mib(work):
    """How far this process's resident memory rises above its start, during `work`."""
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_mib()
    work()
    return memory_mib("VmHWM") - before
