"""Time kvlink, NIXL and the hardware's limits on an accelerator, and check the targets.

    unshare -n sh -c 'ip link set lo up; python benchmarks/device_compare.py [PATTERN...]'

NIXL listens on every interface, so it is left out unless there is none but loopback. The exit
status is 1 if a contender failed or moved wrong bytes, and otherwise 3 if a target was missed.
docs/benchmarks.md has the method.
"""

import argparse
import json
import multiprocessing
import sys
import time
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from harness import Child, only_loopback
from on_device import limits, nixl_reads, ours
from on_device.end import End
from on_device.targets import BESIDE_GB_PER_S, verdicts
from workloads import KIB, WORKLOADS, Workload

from kvlink.errors import printable

CONTENDERS = ours.CONTENDERS | limits.CONTENDERS | nixl_reads.CONTENDERS
BESIDE_AN_ENGINE = ("kvlink-embedded-local", "kvlink-embedded-tcp")


class Size(NamedTuple):
    workloads: dict[str, Workload]
    engine: tuple[int, int]  # its layers, and their width
    step_s: float  # for which each kind of step is timed


FULL = Size({name: WORKLOADS[name] for name in ("contiguous", "paged", "fine")}, (32, 4096), 1)
SMALL = Size(  # each is over `small_bytes`, and so takes a large transfer's path
    {
        "contiguous": Workload(3, 32 * KIB, 12, False, 1),
        "paged": Workload(3, 32 * KIB, 12, True, 1),
        "fine": Workload(5, 4 * KIB, 60, True, 1),
    },
    (1, 16),
    0.2,
)


def end_of(name, kind):
    return End(CONTENDERS[name], kind)


def why_left_out(name, kind):
    if name.endswith(("-kernel", "-packed")) and not (kind == "cuda" and find_spec("triton")):
        return "it needs CUDA and Triton"
    if name.startswith("nixl-") and not (kind == "cuda" and find_spec(nixl_reads.BUILD)):
        return f"it needs CUDA and {nixl_reads.BUILD}"
    if name.startswith("nixl-") and not only_loopback():
        return "it needs a network namespace that has only loopback"
    return None


def run(name, kind, size, limit_s):
    """A contender's rows. It has two new processes, so its first transfer is their first."""
    contender, deadline = CONTENDERS[name], time.monotonic() + limit_s

    def ask(end, method, *arguments):
        end.begin(method, *arguments)
        return end.answer(max(0, deadline - time.monotonic()))

    def beside_an_engine(end):
        ask(end, "start_engine", *size.engine)
        ask(end, "step_ms", size.step_s / 4)  # until the device's clock has risen
        alone = ask(end, "step_ms", size.step_s)
        ask(destination, "start_pulling", BESIDE_GB_PER_S * 1e9)
        beside, captures = ask(end, "step_ms", size.step_s), ask(end, "captures", size.step_s / 2)
        row = {"GB/s": ask(destination, "stop_pulling") / 1e9, "captures": captures}
        return row | {f"{step}_ms": (alone[step], beside[step]) for step in alone}

    with (
        Child(end_of, name, kind, env=contender.env, start="forkserver") as source,
        Child(end_of, name, kind, env=contender.env, start="forkserver") as destination,
    ):
        try:
            for workload, w in size.workloads.items():
                row = {"contender": name, "workload": workload}
                if contender.one_piece:
                    w = Workload(1, w.nbytes, 1, False, w.repeats)
                yield row | ask(destination, "measure", w, ask(source, "serve", w))
                if name in BESIDE_AN_ENGINE and workload == "paged":
                    yield row | {"engine": "source"} | beside_an_engine(source)
                    yield row | {"engine": "destination"} | beside_an_engine(destination)
                ask(destination, "leave"), ask(source, "leave")
        except TimeoutError:
            yield row | {"error": f"it took over {limit_s:.0f} s"}
        except (RuntimeError, EOFError, OSError) as error:
            yield row | {"error": str(error) or "its process died"}


def shown(row):
    start = f"{row['contender']:24}{row['workload']:11}"
    if "error" in row:
        return "\n    ".join([f"{start}FAILED", *map(printable, row["error"].splitlines()[-12:])])
    figures = "{ms:9.2f}{GB/s:9.2f}{first_ms:10.2f}".format_map(row)
    figures += f"{row['MiB']:7.0f}  " if "paths" in row else ""
    return f"{start}{figures}{' '.join(row.get('paths', ()))} {row.get('why', '')}".rstrip()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"of {', '.join(CONTENDERS)}")
    parser.add_argument("--small", action="store_true", help="only see that it runs, on 1 MiB")
    parser.add_argument("--seconds", type=float, default=1800, help="the most that it may take")
    parser.add_argument("-o", "--output", type=Path, help="write the rows here, as lines of JSON")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    names = [name for name in CONTENDERS if any(fnmatch(name, p) for p in args.patterns)]
    if not names:
        parser.error("no contender matches")
    if not torch.accelerator.device_count():
        parser.error(f"torch {torch.__version__} finds no accelerator")
    kind, rows = torch.accelerator.current_accelerator().type, []
    multiprocessing.set_forkserver_preload(["torch"])
    print(f"{'':35}{'ms':>9}{'GB/s':>9}{'first ms':>10}{'MiB':>7}  paths")
    for name in names:
        limit_s = min(args.seconds / 3, deadline - time.monotonic())
        if why := why_left_out(name, kind):
            print(f"{name:24}left out: {why}")
            continue
        late = [{"contender": name, "workload": "", "error": "the time was up before its turn"}]
        for row in run(name, kind, SMALL if args.small else FULL, limit_s) if limit_s > 0 else late:
            rows.append(row)
            if "engine" not in row:
                print(shown(row), flush=True)
    if args.output:
        args.output.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print("\nAt this size the verdicts mean nothing.\n" if args.small else "")
    judged = verdicts(rows)
    for verdict in judged:
        found = ", ".join(f"{case} {value:.2f}" for case, value in verdict.found.items())
        print(f"{verdict.word:10}{verdict.contender:24}{verdict.target}: {found}")
    missed = any(verdict.word == "MISSED" for verdict in judged)
    sys.exit(1 if any("error" in row for row in rows) else 3 if missed else 0)


if __name__ == "__main__":
    main()
