"""Time kvlink, its peers and the machine's limits, all in one run, and check the targets.

    unshare -n sh -c 'ip link set lo up; sysctl net.ipv4.tcp_congestion_control=reno
        python benchmarks/compare.py [-w WORKLOAD] [PATTERN...]'

The peers listen on every interface, so this runs only where there is none but loopback.
docs/benchmarks.md has the method.
"""

import argparse
import fnmatch
import json
import multiprocessing
import multiprocessing.connection
import os
import statistics
import sys
import time
from pathlib import Path

import limits
import numpy as np
import ours
import peers
import stores
from harness import only_loopback
from workloads import WORKLOADS

CONTENDERS = limits.CONTENDERS | peers.TCP | peers.LOCAL | ours.CONTENDERS | stores.CONTENDERS
# On a large workload kvlink is to be as fast as any peer that could serve the same two ends.
RIVALS = {"tcp": peers.TCP, "local": peers.TCP | peers.LOCAL}
# On `small` it is to take at most this many times as long as bare sockets.
SMALL = {"kvlink-embedded-tcp-pull": 2, "kvlink-standalone-local-pull": 3}
# A hit over TCP is to have 0.8 of the speed of bare sockets, and twice that of Mooncake Store at
# its fastest. On one host it is to have 0.7 of a plain copy's.
HITS = {
    "kvlink-store-tcp-hit": [(["limit-tcp"], 1.25), (stores.MOONCAKE, 0.5)],
    "kvlink-store-local-hit": [(["limit-copy"], 1.43)],
}

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["ours", "peers", "limits", "workloads"])


def run_source(name, w, pipe):
    source, _, env = CONTENDERS[name]
    os.environ.update(env)
    source(w, pipe)
    os._exit(0)


def timed(pull, requests):
    if hasattr(pull, "time"):
        return pull.time(requests)
    seconds = []
    for src, dst in requests:
        start = time.perf_counter()
        pull(src, dst)
        seconds.append(time.perf_counter() - start)
    return seconds


def run_destination(name, w, pipe, results):
    _, destination, env = CONTENDERS[name]
    os.environ.update(env)
    pool = np.ones(w.pool_shape, np.uint8)
    pull = destination(w, pool, pipe)
    tensors = getattr(pull, "tensors", pool)  # a contender may bring memory of its own
    *requests, (src, dst) = map(w.block_lists, range(w.repeats + 1))
    seconds = timed(pull, requests)
    for tensor in tensors:
        tensor[:] = 0
    seconds += timed(pull, [(src, dst)])
    landed = [tensor[dst] for tensor in tensors[::-1]][::-1]  # at once: late bytes don't count
    others = np.setdiff1d(np.arange(2 * w.blocks), dst)
    right = all(
        np.array_equal(landed[i], w.tensor(i)[src]) and not tensors[i][others].any()
        for i in range(w.tensors)
    )
    results.send((statistics.median(seconds[1:]), seconds[0]) if right else "wrong bytes")
    os._exit(0)


def measure(name, w, limit_s=90):
    """Seconds for the median request and for the first, or a string that says why not."""
    (left, right), (results, report) = processes.Pipe(), processes.Pipe()
    both = [
        processes.Process(target=run_source, args=(name, w, left)),
        processes.Process(target=run_destination, args=(name, w, right, report)),
    ]
    for process in both:
        process.start()
    multiprocessing.connection.wait([results, both[1].sentinel], limit_s)
    outcome = results.recv() if results.poll() else "no result"
    for process in both:
        process.kill()
        process.join()
    return outcome


def compare(workload, names, rounds):
    """Each contender's median over interleaved rounds, or its first failure."""
    w, outcomes = WORKLOADS[workload], {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            outcomes[name].append(measure(name, w))
    for name, seen in outcomes.items():
        row = {"workload": workload, "contender": name}
        if errors := [outcome for outcome in seen if isinstance(outcome, str)]:
            yield row | {"error": errors[0]}
            continue
        later, first = map(statistics.median, zip(*seen, strict=True))
        speed = round(w.nbytes / later / 1e9, 2)
        yield row | {"ms": round(later * 1e3, 3), "GB/s": speed, "first_ms": round(first * 1e3, 3)}


def targets(workload, name):
    """Each is some rivals, and the most that `name` may take of the fastest one's time."""
    if workload == "small":
        return [(["limit-tcp"], SMALL[name])] if name in SMALL else []
    if name in ours.CONTENDERS:
        return [(RIVALS[name.split("-")[2]], 1)]
    return HITS.get(name, [])


def verdicts(rows):
    ms = {(row["workload"], row["contender"]): row["ms"] for row in rows if "ms" in row}
    for (workload, name), ours_ms in ms.items():
        for rivals, most in targets(workload, name):
            if timed := [(ms[workload, each], each) for each in rivals if (workload, each) in ms]:
                best_ms, rival = min(timed)
                ratio = ours_ms / best_ms
                yield workload, name, f"{ratio:.2f}x the time of {rival}", most, ratio <= most
            else:
                print(f"unchecked {workload}, {name}: none of {', '.join(rivals)} was timed")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"of {', '.join(CONTENDERS)}")
    parser.add_argument("-w", "--workload", action="append", choices=WORKLOADS)
    parser.add_argument("-r", "--rounds", type=int, default=3)
    parser.add_argument("-o", "--output", type=Path, help="write the rows here, for chart.py")
    args = parser.parse_args()
    names = [n for n in CONTENDERS if any(fnmatch.fnmatch(n, p) for p in args.patterns)]
    if not names:
        parser.error("no contender matches")
    if not only_loopback():
        parser.error("run this in a network namespace that has only loopback")
    if Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip() != "reno":
        parser.error("kvlink uses reno on loopback: set net.ipv4.tcp_congestion_control=reno")
    rows = []
    for workload in args.workload or WORKLOADS:
        for row in compare(workload, names, args.rounds):
            print(json.dumps(row), flush=True)
            rows.append(row)
    if args.output:
        args.output.write_text("".join(json.dumps(row) + "\n" for row in rows))
    failed = any("error" in row for row in rows)
    for workload, name, found, target, met in verdicts(rows):
        print(f"{'met   ' if met else 'MISSED'} {workload}, {name}: {found} (target {target}x)")
        failed |= not met
    sys.exit(failed)


if __name__ == "__main__":
    main()
