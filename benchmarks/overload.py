"""How long a peer's `check` waits while a daemon is at its limits, and while it sheds that load.

    python benchmarks/overload.py [embedded | standalone]

Each limit is at its default, and is reached and then passed. Prints a line of JSON for each step,
and exits non-zero if a check took over 100 ms or the peer's link dropped.
"""

import concurrent.futures
import gc
import itertools
import json
import sys
import tempfile
import threading
import time

import torch
from harness import Child, node_in

import kvlink

MOST_MS, LIFE_S = 100, 3600
SETTINGS = {"peer_timeout_s": 1}


def until_busy(make):
    """How many it made."""
    for count in itertools.count():
        try:
            make(count)
        except kvlink.BusyError:
            break
    return count


class Host:
    """The program that loads the daemon. Each step gives how many things it dealt with."""

    def __init__(self, mode, folder):
        control = {"control": f"ipc://{folder}/control"} if mode == "embedded" else {}
        self.node = node_in(mode, **SETTINGS, **control)
        self.cache = self.node.allocate(1, (2, 64), torch.uint8)
        self.spare = self.node.allocate(1, (2, 64), torch.uint8)
        self.views = []
        gc.freeze()  # as engines do after their start, or torch alone takes a collection 100 ms

    def where(self):
        return self.node.address, self.node.status()["control"]

    def publish(self):
        region = self.cache.region([0])
        return until_busy(lambda n: self.node.publish(f"{n:064}", region, ttl_s=LIFE_S))

    def register(self):
        return 2 + until_busy(lambda _: self.views.append(self.node.register(self.spare.tensors)))

    def queue(self, address):
        into, options = self.spare.region([0]), {"wait": True, "timeout_s": LIFE_S}
        pulls = [self.node.pull(address, "absent", into, **options) for _ in range(5000)]
        assert isinstance(pulls[-1].exception(), kvlink.BusyError)
        return sum(not pull.done() for pull in pulls)

    def status(self):
        return len(self.node.status()["caches"])

    def abort(self):
        return len(self.node.abort(all=True)["aborted"])

    def sleep(self):
        for cache in (self.cache, self.spare):
            cache.sleep()
            cache.wake()
        return 2 + len(self.views)

    def free(self):
        return sum(self.views.pop().free().result() is None for _ in range(len(self.views)))


class Clients:
    def connect(self, control):
        kvlink.start().close()  # which raises the limit of open files
        return until_busy(lambda _: kvlink.connect(control, timeout_s=30))


def longest_check_ms(peer, link, step):
    """Of those that are made, one after the other, while `step` runs."""
    stop = threading.Event()

    def checks():
        longest_s = 0.0
        while not stop.wait(0.005):
            start = time.perf_counter()
            peer.check(link, timeout_s=60)
            longest_s = max(longest_s, time.perf_counter() - start)
        return round(longest_s * 1e3, 1)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        longest = pool.submit(checks)
        try:
            count = step()
            time.sleep(0.5)
        finally:
            stop.set()
        return count, longest.result()


def rows(mode):
    with (
        tempfile.TemporaryDirectory() as folder,
        Child(Host, mode, folder) as host,
        Child(Clients) as clients,
        kvlink.start(**SETTINGS) as peer,
        node_in("standalone") as silent,
    ):
        address, control = host.where()
        link = peer.link(address)
        gc.freeze()
        steps = {
            "clients, to the limit": lambda: clients.connect(control),
            "caches, to the limit": host.register,
            "keys, to the limit": host.publish,
            "transfers, to the limit": lambda: host.queue(silent.address),
            "status": host.status,
            "abort all": host.abort,
            "keys again": host.publish,
            "sleep and wake": host.sleep,
            "free the caches": host.free,
            "the clients die": clients.__exit__,
        }
        for name, step in steps.items():
            count, ms = longest_check_ms(peer, link, step)
            met = ms <= MOST_MS and not peer.status()["errors"]
            yield {"mode": mode, "step": name, "count": count, "longest_ms": ms, "met": met}


if __name__ == "__main__":
    met = True
    for mode in sys.argv[1:] or ("embedded", "standalone"):
        for row in rows(mode):
            print(json.dumps(row), flush=True)
            met &= row["met"]
    sys.exit(not met)
