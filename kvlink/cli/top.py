"""`kvlink top`: a live table of links, states, rates and leases."""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated, NamedTuple

import typer
from rich import filesize
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.text import Text

import kvlink
from kvlink.cli import show
from kvlink.cli.options import Config, Control, connect_all
from kvlink.cli.show import Data
from kvlink.cli.store import hit_rate
from kvlink.errors import printable

_GAP = "  "
_STYLES = {"up": "green", "down": "red", "connecting": "yellow"}


class _Column(NamedTuple):
    name: str
    keep: int  # where there is no room, the lowest goes first
    right: bool = False
    least: int = 0  # cells that it may be cut to; 0: it shows whole or not at all


_LINKS = (
    _Column("address", 10, least=21),
    _Column("dir", 7),
    _Column("name", 4, least=10),
    _Column("role", 1, least=7),
    _Column("state", 8),
    _Column("via", 3),
    _Column("rate", 9, right=True),
    _Column("done/s", 5, right=True),
    _Column("mean", 2, right=True),
    _Column("queued", 3, right=True),
    _Column("failed", 5, right=True),
    _Column("entities", 6, least=16),
)
_KEYS = (
    _Column("key", 5, least=12),
    _Column("kind", 3),
    _Column("tokens", 2, right=True),
    _Column("holds", 1, right=True),
    _Column("expires", 4, right=True),
)


def top(
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="Between updates.")] = 1.0,
    control: Control = None,
    config: Config = None,
) -> None:
    """Watch links, rates and leases, until Ctrl-C. A pipe gets one table."""
    if not 0.05 <= interval <= 3600:
        raise typer.BadParameter("give seconds from 0.05 to 3600", param_hint="--interval")
    console = Console()
    with contextlib.suppress(KeyboardInterrupt), connect_all(control, config) as nodes:
        screens = _Screens(nodes)
        if not console.is_terminal or console.is_dumb_terminal:
            time.sleep(interval)
            screens.update()
            Console(width=10_000, height=10_000 * len(nodes)).print(screens)
            return
        with Live(screens, console=console, screen=True, refresh_per_second=2) as live:
            while True:
                live.refresh()
                time.sleep(interval)
                screens.update()


class _Screens:
    """One for each daemon. They share the terminal's height."""

    def __init__(self, nodes: Sequence[kvlink.Client]) -> None:
        found = sorted(((node.status(), node) for node in nodes), key=lambda at: show.who(at[0]))
        self._screens = {node: Screen(state, state) for state, node in found}

    def update(self) -> None:
        for node, screen in self._screens.items():
            try:
                self._screens[node] = Screen(node.status(), screen.state)
            except kvlink.DeadlineError:
                screen.silent = True

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        screens, share = list(self._screens.values()), options.copy()
        share.size = options.size._replace(height=options.size.height // len(screens))
        for screen in screens:
            lines = list(screen.__rich_console__(console, share))
            yield from lines[: max(2, share.size.height)] if len(screens) > 1 else lines


class Screen:
    """A status, with rates since the one `before`. It fits itself to the terminal."""

    def __init__(self, state: Data, before: Data) -> None:
        self.state, self.silent = state, False
        elapsed_s = state["uptime_s"] - before["uptime_s"]
        earlier = {_name(link): link["transfers"] for link in before["links"]}
        rated = [
            (_rates(link["transfers"], earlier.get(_name(link)), elapsed_s), link)
            for link in state["links"]
        ]
        rated.sort(key=lambda pair: (pair[1]["state"] == "up", -pair[0].nbytes, _name(pair[1])[:2]))
        self._rate = sum(rates.nbytes for rates, _ in rated)
        self._links = [_link(link, rates) for rates, link in rated]
        self._keys = [_key(key) for key in sorted(state["keys"], key=lambda k: k["expires_s"])]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        state, width = self.state, options.max_width
        health = "NOT ANSWERING" if self.silent else "" if state["healthy"] else "NOT HEALTHY"
        alarms = [health, *(name.upper() for name in ("paused", "draining") if state.get(name))]
        head = Text("".join(f"{alarm} " for alarm in alarms if alarm), "bold red")
        head.append(printable(show.who(state)), "bold not dim default")
        head.append(f", up {timedelta(seconds=round(state['uptime_s']))}", "not bold default")
        memory = filesize.decimal(sum(cache["bytes"] for cache in state["caches"]))
        totals = f"{_per_s(self._rate)}, {state['running']} running, "
        totals += f"{sum(state['errors'].values())} errors, {memory} in caches"
        if store := state.get("store"):
            used = filesize.decimal(store["memory"]["used_bytes"])
            totals += f", {used} in the store with {hit_rate(store)} hits"
        room = max(2, options.size.height - 8)
        links = max(room - max(1, min(len(self._keys), room // 2)), 1)
        keys = max(room - min(len(self._links), links), 1)
        for line in (
            head,
            Text(totals),
            *_table("Links", len(self._links), _LINKS, self._links[:links], width),
            *_table("Keys", state["key_count"], _KEYS, self._keys[:keys], width),
        ):
            line.truncate(width, overflow="ellipsis")
            line.no_wrap = True
            yield line


class _Rates(NamedTuple):
    nbytes: float = 0
    done: float = 0
    mean_s: float | None = None


def _name(link: Data) -> tuple[str, str, int]:
    """Peers may claim one address, so their links to us are told apart by their first entity."""
    first = link["entities"][0]["id"] if link["direction"] == "in" and link["entities"] else 0
    return link["address"], link["direction"], first


def _rates(now: Data, before: Data | None, elapsed_s: float) -> _Rates:
    if before is None or before["count"] > now["count"]:  # a new link
        before = {"count": 0, "bytes": 0, "mean_s": None}
    count = now["count"] - before["count"]
    if not count or elapsed_s <= 0:
        return _Rates()
    seconds = now["mean_s"] * now["count"] - (before["mean_s"] or 0) * before["count"]
    nbytes = max(0, now["bytes"] - before["bytes"])
    return _Rates(nbytes / elapsed_s, count / elapsed_s, max(0, seconds) / count)


def _per_s(nbytes: float) -> str:
    return f"{filesize.decimal(round(nbytes)).replace('bytes', 'B')}/s"


def _link(link: Data, rates: _Rates) -> Data:
    states = Counter(entity["state"] for entity in link["entities"] if not entity["pulse"])
    busy_first = sorted(states.items(), key=lambda entry: (entry[0] == "Idle", entry[0]))
    return {
        **{name: link[name] for name in ("address", "name", "role", "state", "queued")},
        "dir": link["direction"],
        "via": link["transport"],
        "rate": _per_s(rates.nbytes),
        "done/s": f"{rates.done:.1f}",
        "mean": None if rates.mean_s is None else show.duration(rates.mean_s),
        "failed": link["transfers"]["failed"],
        "entities": " ".join(f"{count} {state}" for state, count in busy_first),
    }


def _key(key: Data) -> Data:
    return {**key, "expires": f"{key['expires_s']:.1f} s"}


def _table(
    title: str, total: int, columns: Sequence[_Column], rows: Sequence[Data], width: int
) -> list[Text]:
    """One line a row. Long text is cut, and then the columns that matter least are left out."""
    shown = f" ({len(rows)} shown)" if len(rows) < total else ""
    lines = [Text(), Text(f"{title}: {total}{shown}", "bold")]
    if not rows:
        return lines
    cells = {
        c: [c.name, *("-" if r[c.name] in (None, "") else printable(str(r[c.name])) for r in rows)]
        for c in columns
    }
    widths = _fit({column: max(map(cell_len, texts)) for column, texts in cells.items()}, width)
    for index in range(len(rows) + 1):
        parts = []
        for column, size in widths.items():
            text = cells[column][index]
            style = _STYLES.get(text, "") if column.name == "state" else ""
            parts.append(part := Text(text, style if index else "dim", overflow="ellipsis"))
            part.align("right" if column.right else "left", size)
        lines.append(Text(_GAP).join(parts))
        lines[-1].rstrip()
    return lines


def _fit(wanted: dict[_Column, int], width: int) -> dict[_Column, int]:
    widths = {column: min(size, column.least or size) for column, size in wanted.items()}

    def spare() -> int:
        return width - sum(widths.values()) - len(_GAP) * (len(widths) - 1)

    while spare() < 0 and len(widths) > 2:
        del widths[min(widths, key=lambda column: column.keep)]
    if spare() < 0:
        first = next(iter(widths))
        widths[first] = max(1, widths[first] + spare())
    for column in sorted(widths, key=lambda column: -column.keep):
        widths[column] += max(0, min(spare(), wanted[column] - widths[column]))
    return widths
