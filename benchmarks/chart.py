"""Draw the README's chart from the rows that `compare.py -o` writes. Needs matplotlib.

python benchmarks/chart.py [ROWS] [-o PICTURE]
"""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
WORKLOADS = ("contiguous", "paged", "fine", "small")
WAYS = {"tcp": "Over TCP", "local": "On one host"}
MODES = ("embedded", "standalone")
FAMILIES = {"nixl": "NIXL", "mooncake": "Mooncake", "other": "other"}
OURS, LOSS, PEER, INK = "#0969da", "#bc4c00", "#9aa4af", "#1f2328"


def family(name):
    first = name.split("-")[0]
    return first if first in (*FAMILIES, "kvlink", "limit") else "other"


def bars(rows, way):
    """Labels and rows, of kvlink's pulls and of each family's fastest. None: not measured."""
    by_name = {row["contender"]: row for row in rows}
    ours = [(f"kvlink {mode}", by_name.get(f"kvlink-{mode}-{way}-pull")) for mode in MODES]
    # On one host a peer may use TCP too, if that is its fastest.
    allowed = [row for row in rows if way == "local" or "local" not in row["contender"]]
    allowed = [row for row in allowed if not row["contender"].endswith("-hit")]  # those are stores
    peers = []
    for key, label in FAMILIES.items():
        members = [row for row in allowed if family(row["contender"]) == key]
        best = min(members, key=lambda row: row.get("ms", float("inf")), default=None)
        peers.append((best["contender"] if best and key == "other" else label, best))
    return ours, peers


def panel(axes, rows, workload, way):
    unit = "ms" if workload == "small" else "GB/s"
    ours, peers = bars([row for row in rows if row["workload"] == workload], way)
    best_ms = min((row["ms"] for _, row in peers if row and "ms" in row), default=None)
    values = [row.get(unit, 0) if row else 0 for _, row in ours + peers]
    for y, ((_, row), value) in enumerate(zip(ours + peers, values, strict=True)):
        text, fill, ink = f"{value:.3g}", OURS if y < len(ours) else PEER, INK
        if row is None or "error" in row:
            text = "failed" if row else "not measured"
        elif y < len(ours) and best_ms:
            ratio = best_ms / row["ms"]
            fill = ink = OURS if ratio >= 1 else LOSS
            text += f"  {max(ratio, 1 / ratio):.2f}x {'faster' if ratio >= 1 else 'slower'}"
        axes.barh(y, value, 0.72, color=fill)
        style = {"color": ink, "weight": "normal" if ink == INK else "bold", "va": "center"}
        axes.annotate(text, (value, y), (4, 0), textcoords="offset points", **style)
    axes.set_yticks(range(len(values)), [label for label, _ in ours + peers])
    axes.set(xticks=[], xlim=(0, 1.75 * max(values) or 1), ylim=(len(values) - 0.4, -0.6))
    hint = " (less is better)" if unit == "ms" else ""
    axes.set_title(f"{WAYS[way]}, {workload}: {unit}{hint}", loc="left", size=10)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="?", type=Path, default=ROOT / "benchmarks/results.jsonl")
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "docs/speed.svg")
    args = parser.parse_args()
    try:
        rows = [json.loads(line) for line in args.rows.read_text().splitlines() if line.strip()]
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {args.rows}: {error}")
    if not rows:
        parser.error(f"{args.rows} has no rows")
    # The salt and the missing date make the same rows give the same file.
    matplotlib.rcParams.update({"font.size": 9, "text.color": INK, "svg.hashsalt": "kvlink"})
    # Opaque, so that it reads the same on a light page and a dark one.
    figure = Figure(figsize=(9, 6.6), layout="constrained", facecolor="white")
    figure.get_layout_engine().set(w_pad=0.1, h_pad=0.08)
    for line, workload in zip(figure.subplots(len(WORKLOADS), len(WAYS)), WORKLOADS, strict=True):
        for axes, way in zip(line, WAYS, strict=True):
            panel(axes, rows, workload, way)
    note = "kvlink's pulls, and each peer at its fastest. Ratios are to a panel's fastest peer."
    figure.supxlabel(f"{note} Each panel has its own scale.", size=9)
    figure.savefig(args.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
