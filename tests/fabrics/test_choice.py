"""When a link takes a fabric that nobody named for it, and how NIXL is set up."""

import os
import sys
import threading
import types

import pytest

import kvlink
from kvlink.transport.fabrics import nixl
from tests.support import kv, mooncake
from tests.support.nodes import WAIT_S

OPEN = {"fabrics": "mooncake"}


@pytest.fixture
def seen(monkeypatch):
    return mooncake.install(monkeypatch)


def pulled(fleet, p, d):
    """The path of a pull over a link that is made on demand, and why."""
    p, d = fleet.node(small_bytes=0, **p), fleet.node(small_bytes=0, **d)
    src, dst = kv.source(p), kv.poisoned(d)
    (path,) = d.pull(p.address, src.remote([3, 1]), dst.region([0, 5])).result(WAIT_S).paths
    dst.receives(src, [3, 1], [0, 5])
    dst.verify()
    return path, d.check(p.address).why


@pytest.mark.parametrize(
    ("p", "d", "path"),
    [
        (OPEN, OPEN, "mooncake"),
        (OPEN, {}, "socket"),
        ({}, OPEN, "socket"),
        (OPEN | {"checksum": True}, OPEN, "socket"),
        (OPEN, OPEN | {"transport": "tcp"}, "socket"),
        (
            {"transport": "mooncake", "secret": "s"},
            {"transport": "mooncake", "secret": "s"},
            "mooncake",
        ),
    ],
)
def test_a_link_on_demand_follows_the_settings_of_both_ends(seen, fleet, p, d, path):
    assert pulled(fleet, p, d)[0] == path


def test_auto_passes_over_a_fabric_that_fails(seen, fleet):
    seen.before_read = lambda: True
    path, why = pulled(fleet, OPEN, OPEN)
    assert path == "socket" and "mooncake failed" in why


def test_auto_passes_over_a_fabric_that_hangs(seen, fleet):
    seen.before_read, ends = (gone := threading.Event()).wait, OPEN | {"peer_timeout_s": 2}
    p, d = fleet.node(**ends), fleet.node(**ends)
    try:
        checked = d.check(p.address, timeout_s=WAIT_S)
    finally:
        gone.set()
    assert checked.transport == "tcp" and "mooncake read nothing in 0.5 s" in checked.why


def test_an_unknown_transport_in_the_settings_is_refused():
    with pytest.raises(kvlink.InvalidRequestError, match="transport is 'rdma'"):
        kvlink.start(transport="rdma")


@pytest.mark.parametrize(("cuda", "build"), [("13.0", 13), ("12.8", 12), (None, 13)])
def test_nixls_build_is_that_of_torchs_cuda(monkeypatch, cuda, build):
    monkeypatch.setattr(nixl.runpy, "run_path", lambda path: {"cuda": cuda})
    for major in (12, 13):
        monkeypatch.setitem(
            sys.modules, f"nixl_cu{major}._bindings", types.SimpleNamespace(n=major)
        )
    assert nixl._bindings().n == build


def test_where_the_extra_is_the_wrong_build_of_nixl_the_error_names_the_right_one(monkeypatch):
    monkeypatch.setattr(nixl.runpy, "run_path", lambda path: {"cuda": "13.0"})
    monkeypatch.setitem(sys.modules, "nixl_cu13._bindings", None)
    with pytest.raises(kvlink.InvalidRequestError, match="pip install nixl-cu13"):
        nixl._bindings()


@pytest.mark.parametrize(
    ("tls", "gpu", "used", "guarded"),
    [
        ("tcp", True, "tcp,cuda_copy", True),
        ("tcp", False, "tcp", True),
        ("tcp,cuda_copy", True, "tcp,cuda_copy", True),
        ("rc,cuda", True, "rc,cuda", False),
        ("^sm", True, "^sm", False),
        ("tcp,sm,self", True, "tcp,sm,self,cuda_copy", True),
        ("tcp,dc_x", False, "tcp,dc_x", False),
        ("all", True, "all", False),
    ],
)
def test_nixl_starts_with_any_list_of_transports_and_guards_tcp(
    monkeypatch, tmp_path, tls, gpu, used, guarded
):
    (card := tmp_path / "0000:17:00.0").mkdir()
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n" if gpu else "0x068000\n")
    monkeypatch.setattr(nixl, "_PCI", tmp_path)
    monkeypatch.setattr(nixl, "has_rdma", lambda: True)
    monkeypatch.setenv("UCX_TLS", tls)
    nixl._allow_cuda()
    assert (os.environ["UCX_TLS"], nixl._without_rdma()) == (used, guarded)
