"""Starts the daemons and the workers, and ends them."""

import contextlib
import functools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.managers import BaseManager

from transformers import PreTrainedModel

from examples.serving.workers import Decoder, Prefiller

ROLES = {"prefill": Prefiller, "decode": Decoder}


@contextlib.contextmanager
def cluster(model: PreTrainedModel) -> Iterator[tuple[list[Prefiller], list[Decoder]]]:
    """Two workers of each role, as proxies. Each has a process, and a standalone daemon."""

    class Host(BaseManager):
        """A worker's process. It is forked, so it has the model without loading it again."""

    for role, kind in ROLES.items():
        Host.register(role, functools.partial(kind, model=model))
    roles = ["prefill", "prefill", "decode", "decode"]
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvlink-"))
        daemons = [
            stack.enter_context(_daemon(role, f"ipc://{folder}/{index}"))
            for index, role in enumerate(roles)
        ]
        hosts = [stack.enter_context(Host(ctx=multiprocessing.get_context("fork"))) for _ in roles]
        workers = []
        for role, daemon, host in zip(roles, daemons, hosts, strict=True):
            if not (line := daemon.stdout.readline()):
                raise RuntimeError(f"a {role} daemon did not start")
            workers.append(getattr(host, role)(json.loads(line)["control"]))
        yield workers[:2], workers[2:]


@contextlib.contextmanager
def _daemon(role: str, control: str) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "kvlink", "serve", "--role", role, "--control", control]
    # The settings of the user's own daemons are not for these.
    env = {name: value for name, value in os.environ.items() if not name.startswith("KVLINK_")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, "--json"], env=env, **pipes) as daemon:
        try:
            yield daemon
        finally:
            daemon.kill()
