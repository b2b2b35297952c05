"""What `switch_interval_s` costs an engine whose step is all Python, and what it gains a pull.

    python benchmarks/gil.py

The engine steps without a pause, while another of its threads pulls by key 20 times a second.
"""

import itertools
import json
import statistics
import threading
import time

import torch
from harness import Child
from workloads import WORKLOADS

import kvlink

INTERVALS_S = (0, 0.001, 0.00025, 0.0001)  # 0 leaves Python's own 5 ms
BLOCKS = {"small": 1, "16 MiB": 64}
SHAPE = (64, 64, WORKLOADS["small"].block_bytes)
SPAN_S, PULL_EVERY_S, ROUNDS = 1.0, 0.05, 5


class Source:
    def __init__(self):
        self.node = kvlink.start()
        cache = self.node.register(list(torch.ones(SHAPE, dtype=torch.uint8)))
        for key, blocks in BLOCKS.items():
            self.node.publish(key, cache.region(range(blocks)), keep=True, ttl_s=600)

    def address(self):
        return self.node.address


def share_lost(beside):
    """Of the time in which it would step. The rate of steps varies too much with the machine."""
    stop = threading.Event()
    other = threading.Thread(target=beside, args=(stop,))
    other.start()
    start, stepped = time.perf_counter(), time.thread_time()
    while (took := time.perf_counter() - start) < SPAN_S:
        sorted({str(n): n for n in range(5000)})
    stepped = time.thread_time() - stepped
    stop.set()
    other.join()
    return 1 - stepped / took


def trial(address, key, interval_s):
    """The share of its time that the engine loses, and a pull's median time."""
    with kvlink.start(switch_interval_s=interval_s) as node:
        cache = node.register(list(torch.zeros(SHAPE, dtype=torch.uint8)))
        link, into = node.link(address, transport="tcp"), cache.region(range(BLOCKS[key]))
        node.pull(link, key, into).result()
        pulls = []

        def pull(stop):
            while not stop.wait(PULL_EVERY_S - time.perf_counter() % PULL_EVERY_S):
                pulls.append(node.pull(link, key, into))

        return share_lost(pull), statistics.median(each.result().seconds for each in pulls)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with Child(Source) as source:
        cases = {case: [] for case in itertools.product(BLOCKS, INTERVALS_S)}
        for _ in range(ROUNDS):
            for case, seen in cases.items():
                seen.append(trial(source.address(), *case))
    for (key, interval_s), seen in cases.items():
        lost, pull_s = map(statistics.median, zip(*seen, strict=True))
        figures = {"time_lost_%": round(100 * lost, 1), "pull_ms": round(1e3 * pull_s, 1)}
        print(json.dumps({"pull": key, "switch_interval_s": interval_s} | figures))
