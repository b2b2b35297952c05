"""The disk tier: restarts, bounds, and disks that fail."""

import contextlib
import errno
import random
import shutil
import sqlite3
import threading
from pathlib import Path
from unittest import mock

import pytest

import kvlink
from kvlink.store.folder import Folder
from tests.support import kv
from tests.support.nodes import WAIT_S, until
from tests.support.store import (
    CHUNK_BYTES,
    SPEC,
    load,
    matched,
    prefix,
    save,
    settings,
    state,
    written,
)  # fmt: skip


@pytest.fixture
def ends(fleet):
    node = fleet.node()
    return node, kv.source(node, SPEC), kv.poisoned(node, SPEC)


@pytest.fixture
def folder(fleet):
    return Path(fleet.folder(), "store")


def on(folder, memory=4, disk=100):
    return settings(
        memory, store_path=folder, store_disk_bytes=int((disk + 0.05 * disk) * CHUNK_BYTES)
    )


def files(folder):
    return sorted((folder / "chunks").iterdir(), key=lambda path: int(path.name))


def test_what_left_memory_comes_back_from_disk_also_after_a_restart(fleet, folder):
    store, node = fleet.node(**on(folder)), fleet.node()
    sources, dst = [kv.source(node, SPEC) for _ in range(3)], kv.poisoned(node, SPEC)
    for name, src in enumerate(sources):
        save(node, store, src, prefix(name, 4))
        written(store)
    for memory in (4, 1000):
        assert [load(node, store, s, dst, prefix(n, 4)) for n, s in enumerate(sources)] == [4] * 3
        assert state(store)["loaded_chunks"] == 12
        store.close()
        store = fleet.node(**on(folder, memory))
    assert save(node, store, sources[0], prefix(0, 4)).nbytes == 0


def test_a_close_writes_what_is_still_unwritten(fleet, folder, ends):
    node, src, dst = ends
    with fleet.node(**on(folder, 12)) as store:
        save(node, store, src, prefix(1, 12))
    assert load(node, fleet.node(**on(folder, 12)), src, dst, prefix(1, 12)) == 12


def test_the_disk_keeps_its_bound_and_its_order_over_a_restart(fleet, folder, ends):
    node, src, _ = ends
    with fleet.node(**on(folder, disk=8)) as store:
        for name in (1, 2, 1, 3):
            save(node, store, src, prefix(name, 3))
            written(store)
    assert len(files(folder)) == 8
    with fleet.node(**on(folder, 8, disk=5)) as store:
        assert [matched(node, store, prefix(name, 3)) for name in (2, 1, 3)] == [0, 2, 3]
    assert len(files(folder)) == 5


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        lambda paths: flip(paths[2], 5000),
        lambda paths: flip(paths[2], 10),
        lambda paths: flip(paths[2], -1),
        lambda paths: paths[2].write_bytes(paths[2].read_bytes()[:-100]),
        lambda paths: shutil.copy(paths[1], paths[2]),
        lambda paths: paths[2].unlink(),
    ],
    ids=["payload", "header", "checksum", "truncated", "swapped", "missing"],
)
def test_a_damaged_chunk_fails_one_pull_and_is_then_a_miss(fleet, folder, ends, damage):
    node, src, dst = ends
    with fleet.node(**on(folder)) as store:
        save(node, store, src, prefix(1, 4))
    store = fleet.node(**on(folder))
    damage(files(folder))
    with pytest.raises(kvlink.NotFoundError):
        load(node, store, src, dst, prefix(1, 4))
    dst.verify()
    assert load(node, store, src, dst, prefix(1, 4)) == 2 and state(store)["damaged_chunks"] == 1
    assert save(node, store, src, prefix(1, 4)).nbytes == CHUNK_BYTES
    assert load(node, store, src, dst, prefix(1, 4)) == 4


def test_a_damaged_index_never_stops_a_start_or_gives_wrong_bytes(fleet, folder, ends):
    (node, src, dst), rng, index = ends, random.Random(0), folder / "index.sqlite"
    for _ in range(25):
        with fleet.node(**on(folder)) as store:
            with contextlib.suppress(kvlink.NotFoundError):
                load(node, store, src, dst, prefix(1, 4))
            save(node, store, src, prefix(1, 4))
        data = index.read_bytes()
        if rng.random() < 0.2:
            index.write_bytes(data[: rng.randrange(len(data))])
        else:  # but for its version, which would be a later release's
            flip(index, rng.choice([at for at, b in enumerate(data) if b and not 60 <= at < 64]))


def test_a_second_daemon_and_a_later_format_are_refused_and_touch_nothing(fleet, folder, ends):
    node, src, _ = ends
    with fleet.node(**on(folder)) as store:
        save(node, store, src, prefix(1, 4))
        with pytest.raises(kvlink.BusyError, match="another daemon"):
            kvlink.start(**on(folder))
    with contextlib.closing(sqlite3.connect(folder / "index.sqlite")) as index:
        index.execute("PRAGMA user_version = 2")
    with pytest.raises(kvlink.IncompatibleError, match="format 2"):
        kvlink.start(**on(folder))
    assert len(files(folder)) == 4


def test_a_cleared_tag_is_gone_from_disk_when_the_call_returns(fleet, folder, ends):
    (node, src, _), odd = ends, "../'; DROP TABLE chunks; --\x1b[2J"
    with fleet.node(**on(folder, 8)) as store:
        save(node, store, src, prefix(1, 4))
        save(node, store, kv.source(node, SPEC.but(tag=odd)), prefix(1, 3, odd))
        written(store)
        assert (store.clear_store("model"), len(files(folder))) == (4, 3)
    store = fleet.node(**on(folder))
    assert [matched(node, store, prefix(1, 4, tag)) for tag in ("model", odd)] == [0, 3]


@pytest.mark.parametrize(
    "fault",
    ["mount -o remount,size=300k {}", "mount --bind -r {0}/chunks {0}/chunks", "rm -r {}/chunks"],
    ids=["full", "read-only", "vanished"],
)
def test_a_failing_disk_costs_a_counter_and_memory_still_serves(fleet, folder, ends, fault):
    node, src, dst = ends
    folder.mkdir()
    later = f"(read _ <&3; {fault.format(folder)}; echo $?) &"
    script = f'mount -t tmpfs none {folder}; exec 3<&0; {later} exec "$@"'
    served = fleet.serve(under=("unshare", "-rm", "sh", "-c", script, "sh"), **on(folder))
    store = fleet.connect(served)
    served.stdin.write(b"\n")
    assert served.said() == 0
    for name in range(3):
        save(node, store, src, prefix(name, 4))
        written(store)
        assert load(node, store, src, dst, prefix(name, 4)) == 4
    until(lambda: state(store)["disk_errors"] and state(store)["disk_error"], "a failed write")
    assert store.status()["healthy"]


@pytest.mark.parametrize("lives", [3, pytest.param(30, marks=pytest.mark.full)])
def test_a_store_that_is_killed_as_it_saves_and_evicts_comes_back_whole(fleet, folder, lives):
    node, rng, hits = fleet.node(), random.Random(0), 0
    sources, dst = [kv.source(node, SPEC) for _ in range(8)], kv.poisoned(node, SPEC)
    for _ in range(lives):
        served = fleet.serve(**on(folder, disk=20))
        hits += sum(load(node, served, s, dst, prefix(n, 4)) for n, s in enumerate(sources))
        assert len(files(folder)) <= 20
        save(node, served, sources[0], prefix(0, 4))
        threading.Timer(rng.uniform(0.2, 0.6), served.kill).start()
        with pytest.raises(kvlink.LinkError):
            while True:
                save(node, served, sources[name := rng.randrange(8)], prefix(name, 4))
        served.wait(WAIT_S)
    assert hits


def test_another_programs_folder_is_refused_and_left_alone(folder):
    (folder / "chunks").mkdir(parents=True)
    (folder / "chunks/1").write_text("theirs")
    with pytest.raises(kvlink.InvalidRequestError, match="another program's"):
        kvlink.start(**on(folder))
    assert [path.name for path in folder.rglob("*")] == ["chunks", "1"]


def test_a_read_that_finds_no_descriptor_loses_nothing(fleet, folder, ends, monkeypatch):
    node, src, dst = ends
    with fleet.node(**on(folder)) as store:
        save(node, store, src, prefix(1, 4))
    store = fleet.node(**on(folder))
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "read", mock.Mock(side_effect=OSError(errno.EMFILE, "too many")))
        with pytest.raises(kvlink.NotFoundError):
            load(node, store, src, dst, prefix(1, 4))
        until(lambda: not state(store)["memory"]["chunks"], "the unfilled slots to go")
    assert load(node, store, src, dst, prefix(1, 4)) == 4


@pytest.fixture
def slow_reads(monkeypatch):
    go, read = threading.Event(), Folder.read
    monkeypatch.setattr(Folder, "read", lambda *given: go.wait(WAIT_S) and read(*given))
    yield go
    go.set()


def test_a_full_disk_keeps_the_chunks_that_a_match_is_loading(fleet, folder, ends, slow_reads):
    node, src, dst = ends
    with fleet.node(**on(folder, 8, disk=8)) as store:
        save(node, store, src, prefix(1, 8))
    store = fleet.node(**on(folder, 12, disk=8))
    match = node.match(store.address, prefix(1, 8), timeout_s=WAIT_S).result()
    save(node, store, src, prefix(2, 4))
    slow_reads.set()
    node.pull(match.peer, match.key, dst.region(range(16))).result(WAIT_S)
    dst.receives(src, range(16), range(16))
    dst.verify()


def test_a_disk_that_hangs_does_not_hang_a_close(fleet, folder, ends, slow_reads, monkeypatch):
    node, src, _ = ends
    with fleet.node(**on(folder, 8)) as store:
        save(node, store, src, prefix(1, 8))
    monkeypatch.setattr("kvlink.store.disk._FLUSH_S", 0.1)
    with fleet.node(**on(folder, 8)) as store:
        assert matched(node, store, prefix(1, 8)) == 8
    assert store._daemon.daemon.core.store.index.disk.busy and len(files(folder)) == 8
