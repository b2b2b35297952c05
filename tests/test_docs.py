"""The docs' examples run and print what the docs say, and their links lead somewhere.

A page's `python` blocks run in order, as one program. A `text` block right after one is its output.
A fragment that cannot run alone is fenced as `py`.
"""

import re

import pytest

import kvlink
from tests.support.nodes import ROOT, WAIT_S

EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.M | re.S)
FENCE = re.compile(r"^```.*?^```", re.M | re.S)
PAGES = sorted(
    str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
)


def read(page):
    return (ROOT / page).read_text()


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/monitoring.md",
        "docs/operations.md",
        "docs/pool.md",
        "docs/resharding.md",
        "docs/store.md",
        "docs/transfers.md",
        pytest.param("docs/transformers.md", marks=pytest.mark.slow),
    ],
)
def test_the_examples_run_and_print_what_the_page_says(page, capsys):
    examples, names = EXAMPLE.findall(read(page)), {}
    assert examples
    for code, output in examples:
        exec(compile(code, page, "exec"), names)
        printed = capsys.readouterr().out
        assert not output or printed == output, code


def test_the_guides_two_programs_print_what_it_says(fleet):
    guide = read("docs/guide.md")
    prefill, decode = (code for code, _ in EXAMPLE.findall(guide))
    source = fleet.python("-c", prefill)
    address = source.stdout.readline().decode().strip()
    pulled = fleet.python("-c", decode, address).communicate(timeout=WAIT_S)[0].decode()
    assert re.search(rf"\$ python decode.py \S+\n{re.escape(pulled)}```", guide), pulled
    ended = source.communicate(timeout=WAIT_S)[0].decode().strip()
    assert f"now says `{ended}`" in guide


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", FENCE.sub("", read(page))):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_reference_has_every_public_name():
    classes = kvlink.Client, kvlink.Cache, kvlink.Lease, kvlink.Transfer
    members = [name for each in classes for name in dir(each) if not name.startswith("_")]
    code = " ".join(re.findall(r"`([^`]+)`", read("docs/api.md")))
    assert not {*kvlink.__all__, *members} - set(re.findall(r"\w+", code))


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^(scripts/run pytest .*?) +#", read("README.md"), re.M)
    assert f"step {command}\n" in read(".ci/run")
