import io
import re

import pytest
from rich.cells import cell_len
from rich.console import Console

from kvlink.cli.top import Screen
from tests.support import kv
from tests.support.nodes import WAIT_S

KEYS = ["[/red][bold]x", "\x1b]0;title\x07\x1b[2J\r\n", "键" * 300, "\u202eevil", ":smile:"]


@pytest.fixture
def busy(fleet, watched):
    """A node with hostile keys, and its status before and after a peer's pull."""
    p, d = watched(name="[blink]p\x1b[31m"), fleet.node(name="decode-" + "x" * 200)
    src, dst = kv.source(p), kv.poisoned(d)
    leases = [p.publish(key, src.region([0])) for key in KEYS + [f"k{n}" for n in range(40)]]
    link = d.link(p.address)
    before = p.status()
    moved = d.pull(link, src.remote([0, 1]), dst.region([0, 1])).result(WAIT_S)
    assert moved.nbytes == 131_072
    yield p, before | {"uptime_s": 1}, p.status() | {"uptime_s": 3}
    for lease in leases:
        lease.cancel()


def draw(screen, width, height):
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(screen)
    return console.file.getvalue().splitlines()


def test_the_screen_fits_any_terminal_and_keys_stay_text(busy):
    _, before, after = busy
    for width, height in [(10, 10), (40, 12), (60, 20), (80, 24), (200, 50)]:
        lines = draw(Screen(after, before), width, height)
        assert len(lines) <= height and max(map(cell_len, lines)) <= width
        assert all(line.isprintable() for line in lines)
    text = "\n".join(lines)
    for shown in ("[/red][bold]x", r"\x1b]0;title\x07", ":smile:", "Keys: 45 (41 shown)"):
        assert shown in text


def test_a_rate_covers_only_the_time_since_the_last_status(busy):
    _, before, after = busy
    row = draw(Screen(after, before), 80, 24)[5]
    assert re.search(r" in .* up .* 65\.5 kB/s +0\.5 ", row), row
    assert " 0 B/s " in draw(Screen(after | {"uptime_s": 4}, after), 80, 24)[5]


def test_a_pause_leads_the_first_line(watched):
    node = watched(name="n")
    assert draw(Screen(node.status(), node.status()), 80, 24)[0].startswith("n (mixed)")
    node.pause()
    assert draw(Screen(node.status(), node.status()), 80, 24)[0].startswith("PAUSED n (mixed)")


def test_a_pipe_gets_one_table(busy, shell):
    control = busy[0].status()["control"]
    text = shell.text("top", "--control", control, "--interval", 0.05)
    assert "Links: 1\n" in text and "Keys: 45\n" in text and "\x1b" not in text
    assert "--interval" in shell.fails("top", "--control", control, "--interval", "nan", code=2)


def test_check_reports_the_round_trip_the_transport_and_why(fleet, watched, shell):
    node, peer = watched(), fleet.node()
    node.link(peer.address, transport="tcp")
    line = shell.text("check", peer.address, "--control", node.status()["control"])
    assert re.search(r"answered in [\d.]+ m?s over tcp \(tcp was asked for\)\n", line), line
