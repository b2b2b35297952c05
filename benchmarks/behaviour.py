"""The targets that need no peer library: a busy engine, fairness, size, scale and delay.

    python benchmarks/behaviour.py [CASE...]

Prints a line of JSON for each figure, and exits non-zero if one misses its target.
"""

import contextlib
import json
import os
import statistics
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch
from delay import Delay
from harness import Child, extra_memory_mib, memory_mib, node_in
from workloads import WORKLOADS

import kvlink

rng = np.random.default_rng(0)
median = statistics.median
TRANSPORTS = ("tcp", "local")


class End:
    """An embedded daemon with one cache of bytes. `spin` makes its process a busy engine."""

    def __init__(self, shape, mode="embedded"):
        self.node, self._spinner = node_in(mode), None
        if mode == "embedded":
            self.cache = self.node.register(list(torch.from_numpy(np.ones(shape, np.uint8))))
        else:
            self.cache = self.node.allocate(shape[0], shape[1:], torch.uint8)

    def where(self):
        return self.node.address, self.cache.id

    def spin(self):
        self._gaps, self._spinning = [], True
        self._spinner = threading.Thread(target=self._spin)
        self._spinner.start()

    def _spin(self):
        """A gap counts what the GIL cost, and not the time that the kernel gave to others."""
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as stat:
            last, queued = time.perf_counter(), _run_queue_s(stat)
            while self._spinning:
                if (now := time.perf_counter()) - last > 0.001:
                    before, queued = queued, _run_queue_s(stat)
                    self._gaps.append((now - last, now - last - (queued - before)))
                    now = time.perf_counter()
                last = now

    def rest(self):
        """The longest hold-up in ms: by the clock, and less the wait for a core."""
        self._spinning = False
        self._spinner.join()
        return [round(1e3 * max(gaps), 1) for gaps in zip((0, 0), *self._gaps, strict=True)]


def _run_queue_s(stat):
    return int(os.pread(stat.fileno(), 100, 0).split()[1]) / 1e9


@contextlib.contextmanager
def pair(shape, mode="embedded"):
    with Child(End, shape, mode) as source:
        ours = End(shape, mode)
        with ours.node:
            yield source, ours, *source.where()


def start_pull(ours, peer, cache_id, count, their_blocks=None):
    blocks = len(ours.cache.tensors[0])
    src, dst = (rng.permutation(pool)[:count] for pool in (their_blocks or blocks, blocks))
    return ours.node.pull(peer, kvlink.Region(cache_id, src), ours.cache.region(dst))


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def pull_s(*arguments):
    return seconds(lambda: start_pull(*arguments).result())


def row(case, value, *, least=-np.inf, most=np.inf, **more):
    target = f">= {least}" if least > -np.inf else f"<= {most}"
    met = bool(least <= value <= most)
    return {"case": case, "value": round(value, 3), "target": target, "met": met, **more}


def first():
    w = WORKLOADS["paged"]
    for mode in ("embedded", "standalone"):
        with pair(w.pool_shape, mode) as (_, ours, address, cache_id):
            for transport in TRANSPORTS:
                ratios = []
                for _ in range(3):
                    link = ours.node.link(address, transport=transport)
                    times = [pull_s(ours, link, cache_id, w.blocks) for _ in range(5)]
                    ratios.append(times[0] / median(times[1:]))
                    ours.node.unlink(link)
                yield row(f"first over later, {mode} {transport}", median(ratios), most=2)


def busy():
    alone = End((1, 1, 1))
    with alone.node:
        alone.spin()
        time.sleep(1)
        clock, gil = alone.rest()
    yield row("longest hold-up in ms, with no transfer", gil, most=5, by_the_clock=clock)
    for name in ("paged", "fine"):
        w = WORKLOADS[name]
        with pair(w.pool_shape) as (source, ours, address, cache_id):
            for transport in TRANSPORTS:
                what = ours, ours.node.link(address, transport=transport), cache_id, w.blocks
                for side, engine in (("destination", ours), ("source", source)):
                    calm, loaded, gaps = [], [], []
                    for _ in range(3):
                        calm += [pull_s(*what) for _ in range(4)]
                        engine.spin()
                        loaded += [pull_s(*what) for _ in range(4)]
                        gaps.append(engine.rest())
                    case, (clock, gil) = f"{name} {transport}, busy {side}", np.max(gaps, 0)
                    yield row(f"speed kept, {case}", median(calm) / median(loaded), least=0.4)
                    yield row(f"longest hold-up in ms, {case}", gil, most=5, by_the_clock=clock)


def submit():
    """Each call comes right after 256 MiB has emptied the processor's caches."""
    w = WORKLOADS["paged"]
    for mode in ("embedded", "standalone"):
        with pair(w.pool_shape, mode) as (_, ours, address, cache_id):
            link, costs, polls = ours.node.link(address), [], []
            for seed in range(40):
                src, dst = w.block_lists(seed)
                start = time.perf_counter()
                regions = kvlink.Region(cache_id, src), ours.cache.region(dst)
                named = time.perf_counter()
                pull = ours.node.pull(link, *regions)
                costs.append((time.perf_counter() - named, named - start))
                polls.append(seconds(lambda pull=pull: [pull.done() for _ in range(100)]) / 100)
                pull.result()
            call, regions = np.median(costs, 0) * 1e6
            yield row(f"submit in us, {mode}", call, most=100, making_the_regions=round(regions))
            yield row(f"done() in us, {mode}", median(polls) * 1e6, most=1)


def overtaking():
    with pair((64, 513, 32 << 10)) as (_, ours, address, cache_id):
        for transport in TRANSPORTS:
            link, waits = ours.node.link(address, transport=transport), []
            tiny = kvlink.Region(cache_id, [512], None, [0]), ours.cache.region([512], None, [0])
            for _ in range(5):
                large = ours.node.pull(
                    link, kvlink.Region(cache_id, range(512)), ours.cache.region(range(512))
                )
                time.sleep(0.005)
                small_s = seconds(lambda: ours.node.pull(link, *tiny).result())  # noqa: B023
                check_s = seconds(lambda: ours.node.check(link))  # noqa: B023
                waits.append((small_s, check_s, large.result().seconds))
            small_s, check_s, large_s = np.median(waits, 0)
            for what, took in (("small pull", small_s), ("check", check_s)):
                case = f"{what} beside 1 GiB, share of its time, {transport}"
                yield row(case, took / large_s, most=0.1, ms=round(took * 1e3, 2))


def size():
    with pair((64, 1280, 32 << 10)) as (_, ours, address, cache_id):
        for transport in TRANSPORTS:
            what, took, extra = (
                (ours, ours.node.link(address, transport=transport), cache_id),
                {},
                {},
            )
            for count in (128, 1280):
                extra[count] = extra_memory_mib(lambda: pull_s(*what, count))  # noqa: B023
                took[count] = median(pull_s(*what, count) for _ in range(3))
            yield row(f"time, 2.5 GiB over 256 MiB, {transport}", took[1280] / took[128], most=12.5)
            case = f"extra MiB at 2.5 GiB, {transport}"
            yield row(case, extra[1280], most=16, at_256_mib=round(extra[128], 1))


def _cpu_s(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def links():
    """A wildcard listener answers at every address of 127/8, and each of those is its own link."""
    with (
        node_in("standalone", secret="benchmark") as asker,
        node_in("standalone", "0.0.0.0:0", secret="benchmark") as server,
    ):
        port, ends = server.address.rsplit(":", 1)[1], {"made": asker.pid, "accepted": server.pid}
        before = {end: memory_mib(pid=pid) for end, pid in ends.items()}
        for index in range(1000):
            asker.link(f"127.1.{index // 250}.{index % 250 + 1}:{port}")
        time.sleep(8)
        used = {end: _cpu_s(pid) for end, pid in ends.items()}
        time.sleep(15)
        for end, pid in ends.items():
            yield row(f"% of a core, 1,000 links {end}", (_cpu_s(pid) - used[end]) / 0.15, most=2)
            yield row(f"MiB, 1,000 links {end}", memory_mib(pid=pid) - before[end], most=200)
        up = sum(link["state"] == "up" for link in asker.status()["links"])
        yield row("links still up", up, least=1000)


class Crowd:
    """Daemons that each link to one source."""

    def __init__(self, count, shape):
        self.ends = [End(shape) for _ in range(count)]

    def pull_for(self, address, cache_id, blocks, span_s):
        counts, stop = [0] * len(self.ends), time.perf_counter() + span_s

        def work(index):
            while time.perf_counter() < stop:
                start_pull(self.ends[index], address, cache_id, blocks, 1024).result()
                counts[index] += 1

        threads = [threading.Thread(target=work, args=(i,)) for i in range(len(counts))]
        start = time.perf_counter()
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return counts, time.perf_counter() - start

    def link(self, address, transport):
        for end in self.ends:
            end.node.link(address, transport=transport)


def crowd():
    """The one peer has as much memory as the 64, so that neither fits in the processor's cache."""
    shape, blocks = (64, 16, 32 << 10), 16
    with Child(End, (64, 1024, 32 << 10)) as source, Child(Crowd, 64, shape) as many:
        address, cache_id = source.where()
        with Child(Crowd, 1, (64, 1024, 32 << 10)) as one:
            for transport in TRANSPORTS:
                rates, shares = {one: [], many: []}, []
                for peers in (one, many):
                    peers.link(address, transport)
                    peers.pull_for(address, cache_id, blocks, 0.3)
                for _ in range(3):
                    for peers, span_s in ((one, 0.7), (many, 5)):
                        counts, took = peers.pull_for(address, cache_id, blocks, span_s)
                        rates[peers].append(sum(counts) / took)
                    shares.append(min(counts) / statistics.mean(counts))
                ratio = median(rates[many]) / median(rates[one])
                yield row(f"64 peers' total over one's, {transport}", ratio, least=0.8)
                yield row(f"slowest peer over the mean, {transport}", median(shares), least=0.33)


def keys():
    with kvlink.start() as p, kvlink.start() as d:
        src, dst = (node.register([torch.ones(4, 4096, dtype=torch.uint8)]) for node in (p, d))
        link = d.link(p.address)

        def costs():
            calls = {
                "publish": lambda: p.publish("k", src.region([0])),
                "stat": lambda: d.stat("k", link),
                "renew": lambda: d.renew("k", link).result(),
                "pull": lambda: d.pull(link, "k", dst.region([0])).result(),
            }
            rounds = [[seconds(call) for call in calls.values()] for _ in range(500)]
            status = median(seconds(p.status) for _ in range(20))
            return dict(zip(calls, np.median(rounds, 0), strict=True)) | {"status": status}

        def fill(keys):
            for key in keys:
                p.publish(str(key), src.region([1]), ttl_s=600)

        fill(range(1000))  # as many as status lists
        few = costs()
        fill(range(1000, 100_000))
        for call, took in costs().items():
            yield row(f"{call} with 100,000 keys over 1,000", took / few[call], most=1.5)


def delay():
    rate = 250e6
    with pair((64, 256, 4 << 10)) as (_, ours, address, cache_id):  # noqa: SIM117
        with Child(Delay, address, 0.01, rate) as line:
            link = ours.node.link(line.address(), transport="tcp")
            for blocks, count in ((1, 1500), (16, 120)):
                for share in (4, 1):  # the first pass opens the connections
                    start = time.perf_counter()
                    pulls = [
                        start_pull(ours, link, cache_id, blocks) for _ in range(count // share)
                    ]
                    moved = sum(pull.result().nbytes for pull in pulls)
                used = moved / (time.perf_counter() - start) / rate
                yield row(
                    f"share of a 2 Gb/s, 10 ms link, pulls of {blocks * 256} KiB", used, least=0.85
                )


def run(*cases):
    """Those that the command line names, or all."""
    named = {case.__name__: case for case in cases}
    if unknown := set(sys.argv[1:]) - set(named):
        sys.exit(f"unknown cases {sorted(unknown)}: choose from {', '.join(named)}")
    torch.set_num_threads(1)
    met = True
    for name in sys.argv[1:] or named:
        for figure in named[name]():
            print(json.dumps(figure), flush=True)
            met &= figure["met"]
    sys.exit(not met)


if __name__ == "__main__":
    run(first, busy, submit, overtaking, size, links, crowd, keys, delay)
