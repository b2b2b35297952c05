"""What commands print. Names, keys and tags are other people's text, and never markup."""

from collections.abc import Mapping, Sequence
from json import dumps
from typing import Any

from rich.console import Console, Group
from rich.text import Text

from kvlink.errors import printable

Data = Mapping[str, Any]


def result(data: Data, shown: str | Group, *, json: bool) -> None:
    """Print a command's answer: `data` for programs, or `shown` for people."""
    if json:
        print(dumps(data), flush=True)
    elif isinstance(shown, str):
        print(printable(shown), flush=True)
    else:
        # In a pipe, a row stays on one line for grep.
        Console(width=None if Console().is_terminal else 10_000).print(shown)


def results(found: Sequence[tuple[Data, str | Group]], *, json: bool) -> None:
    """The answers of one daemon, or of several workers. Programs always get one object."""
    if json and len(found) > 1:
        result({"workers": [data for data, _ in found]}, "", json=True)
        return
    for index, (data, shown) in enumerate(found):
        if index and not isinstance(shown, str):
            print()
        result(data, shown, json=json)


def who(daemon: Data) -> str:
    return f"{daemon['name']} ({daemon['role']}) at {daemon['address']}"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.2f} ms" if seconds < 1 else f"{seconds:.1f} s"


def fields(rows: Mapping[str, str]) -> Group:
    """Names beside their values, which may have several lines."""
    lines = (
        Text.assemble((f"{'' if index else name:11}", "bold"), printable(line))
        for name, value in rows.items()
        for index, line in enumerate(value.split("\n"))
    )
    return Group(*lines)
