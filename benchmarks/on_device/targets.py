"""The targets on an accelerator, each judged from the rows of one run."""

import math
from collections import defaultdict
from fnmatch import fnmatch
from typing import NamedTuple

BESIDE_GB_PER_S = 2


class Target(NamedTuple):
    figure: str
    least: float = -math.inf
    most: float = math.inf

    def __str__(self):
        bound = f"at least {self.least:g}" if self.most == math.inf else f"at most {self.most:g}"
        return f"{self.figure}, {bound}"


class Verdict(NamedTuple):
    contender: str
    target: Target
    found: dict[str, float]  # by workload, or by the engine's end; NaN if a rival was not timed

    @property
    def word(self):
        values, (_, least, most) = self.found.values(), self.target
        if any(value < least or value > most for value in values):
            return "MISSED"
        return "unchecked" if any(map(math.isnan, values)) else "met"


def _transfer(row, rows):
    def fastest(pattern):
        alike = [other for other in rows if other["workload"] == row["workload"] and "ms" in other]
        return min((o["ms"] for o in alike if fnmatch(o["contender"], pattern)), default=math.nan)

    def speed_over(pattern, least):
        return Target(f"speed over {pattern}", least), fastest(pattern) / row["ms"]

    name = row["contender"]
    if name.endswith("-local"):
        yield Target("ms behind limit-ipc-*", most=1), row["ms"] - fastest("limit-ipc-*")
        if row["workload"] != "contiguous":
            yield speed_over("nixl-local", 10)
    elif name.endswith("-tcp"):
        yield speed_over("limit-tcp-*", 0.8)
        yield speed_over("nixl-tcp-packed", 1)
    else:
        yield speed_over("limit-to-host" if name.endswith("-to-host") else "limit-from-host", 0.8)
    yield (
        Target("the first transfer's time over a later one's", most=2),
        row["first_ms"] / row["ms"],
    )
    if "-embedded-" in name:  # a standalone daemon also has a context of its own
        yield Target("MiB of device memory", most=128), row["MiB"]


def _beside_an_engine(row):
    yield Target("GB/s kept up beside an engine", 0.95 * BESIDE_GB_PER_S), row["GB/s"]
    for step, most in (("graphed", 3), ("eager", 10)):
        alone, beside = row[f"{step}_ms"]
        yield Target(f"% added to its {step} step", most=most), 100 * (beside / alone - 1)
    yield Target("graphs that it captured, of one", 1), float(row["captures"])


def verdicts(rows):
    found = defaultdict(dict)
    for row in rows:
        if row["contender"].startswith("kvlink-") and "error" not in row:
            for target, value in (
                _beside_an_engine(row) if "engine" in row else _transfer(row, rows)
            ):
                found[row["contender"], target][row.get("engine", row["workload"])] = value
    return [Verdict(*key, values) for key, values in found.items()]
