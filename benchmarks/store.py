"""The store's targets that need no peer library: look-ups, memory, the disk and a restart.

    python benchmarks/store.py [CASE...]

Prints a line of JSON for each figure, and exits non-zero if one misses its target. compare.py
times hits from memory. Files go under TMPDIR, which should be a real disk.
"""

import mmap
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from behaviour import row, run, seconds
from harness import memory_mib, node_in
from workloads import BLOCK_TOKENS, WORKLOADS

import kvlink

CHUNK_TOKENS, AXES = 256, "block token head dim"


def tiny_cache(node):
    """A chunk of it has 256 bytes."""
    return node.register(
        [torch.ones(1000, CHUNK_TOKENS, 1, 1, dtype=torch.uint8)], axes=AXES, tag="t"
    )


def prefix(name, tokens):
    return kvlink.Prefix(np.full(tokens, name), tag="t")


def fill(node, store, cache, thousands):
    for name in thousands:
        node.save(
            store.address, prefix(name, 1000 * CHUNK_TOKENS), cache.region(range(1000))
        ).result()


def index():
    store_mib = 256
    with (
        node_in("standalone", store_bytes=store_mib << 20) as small,
        node_in("standalone", store_bytes=store_mib << 20) as store,
        kvlink.start() as node,
    ):
        cache, tokens = tiny_cache(node), [0] * 32768

        def match_ms(store):
            start = time.perf_counter()
            match = node.match(store.address, kvlink.Prefix(tokens, tag="t")).result()
            took = time.perf_counter() - start
            assert match.tokens == len(tokens)
            node.release(match.key, match.peer).result()
            return took * 1e3

        fill(node, small, cache, [0])
        fill(node, store, cache, range(1000))
        turns = [(match_ms(small), match_ms(store)) for _ in range(300)]  # under the same load
        few, many = map(statistics.median, zip(*turns, strict=True))
        chunks = store.status()["store"]["memory"]["chunks"]
        yield row("ms to match 32,768 tokens", many, most=3, chunks=chunks)
        yield row("that, over the same among 1,000 chunks", many / few, most=1.1)
        most = store_mib + 100 + 500 * chunks / (1 << 20)
        yield row("MiB of the daemon", memory_mib("VmHWM", store.pid), most=round(most))


def restart():
    with tempfile.TemporaryDirectory() as folder, kvlink.start() as node:
        disk = {"store_bytes": "64MiB", "store_path": folder, "store_disk_bytes": "1GiB"}
        with kvlink.start(**disk) as store:
            fill(node, store, tiny_cache(node), range(100))
            await_disk(store)
        forget_pages(Path(folder).glob("index*"))
        start = time.perf_counter()
        with node_in("standalone", **disk) as store:
            assert node.match(store.address, prefix(0, 1024), timeout_s=30).result().tokens
            took, chunks = time.perf_counter() - start, store.status()["store"]["disk"]["chunks"]
        yield row("seconds from a restart to a hit", took, most=5, chunks=chunks)


def await_disk(store):
    while store.status()["store"]["disk"]["unwritten_chunks"]:
        time.sleep(0.05)


def forget_pages(paths):
    os.sync()
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_all(paths):
    into = mmap.mmap(-1, 8 << 20, mmap.MAP_PRIVATE)  # a bytearray's alignment can slow the copy
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(into):
                pass


def disk():
    for name in ("paged", "fine"):
        w, ratios = WORKLOADS[name], []
        with tempfile.TemporaryDirectory() as folder, kvlink.start() as node:
            on = {"store_bytes": w.nbytes, "store_path": folder, "store_disk_bytes": 2 * w.nbytes}
            pools = w.source(), np.ones(w.pool_shape, np.uint8)
            src, dst = (
                node.register(
                    torch.from_numpy(pool).unflatten(2, (BLOCK_TOKENS, 1, -1)), axes=AXES, tag="t"
                )
                for pool in pools
            )
            (ours, into), what = w.block_lists(0), prefix(0, w.blocks * BLOCK_TOKENS)
            with kvlink.start(**on) as store:
                node.save(store.address, what, src.region(ours)).result()
            files = list(Path(folder, "chunks").iterdir())
            for _ in range(5):
                with node_in("standalone", **on) as store:
                    link = node.link(store.address)
                    forget_pages(files)
                    plain_s = seconds(lambda: read_all(files))  # noqa: B023
                    forget_pages(files)
                    start = time.perf_counter()
                    match = node.match(link, what, timeout_s=30).result()
                    node.pull(match.peer, match.key, dst.region(into)).result()
                    ratios.append(plain_s / (time.perf_counter() - start))
                    node.unlink(link)
            assert np.array_equal(pools[1][:, into], pools[0][:, ours])
        speed = {"plain_GB/s": round(w.nbytes / plain_s / 1e9, 2)}
        yield row(
            f"a hit from disk over a plain read, {name}", np.median(ratios), least=0.7, **speed
        )


if __name__ == "__main__":
    run(index, restart, disk)
