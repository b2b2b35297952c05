"""Resharding's speed against the same bytes with none, and the extra memory at ten times the size.

    python benchmarks/resharding.py [--json]

Llama-3-8B's cache (32 layers, 8 heads of 128, bf16, blocks of 16), scattered blocks, two processes.
Exits non-zero if a target is missed.
"""

import argparse
import json
import statistics
import sys
import time

import numpy as np
import torch
from harness import Child, extra_memory_mib, node_in

import kvlink

LAYERS, BLOCK, DIM = 32, 16, 128
NHD, HND = "kv block token head dim", "kv block head token dim"
STAGING_BYTES = 16 << 20
# name: (source axes and heads, destination axes and heads, blocks moved)
CASES = {
    "plain, 8 heads": ((NHD, 8), (NHD, 8), 64),
    "NHD to HND": ((NHD, 8), (HND, 8), 64),
    "plain, 2 heads": ((NHD, 2), (NHD, 2), 256),
    "2 of 8 heads": ((NHD, 8), (NHD, 2), 256),
}
BASELINES = {"NHD to HND": "plain, 8 heads", "2 of 8 heads": "plain, 2 heads"}


def make(node, mode, axes, heads, blocks, model_heads):
    sizes = {"kv": 2, "block": blocks, "token": BLOCK, "head": heads, "dim": DIM}
    shape = [sizes[axis] for axis in axes.split()]
    shard = kvlink.Shard(LAYERS, model_heads, tp_size=model_heads // heads)
    if mode == "standalone":
        return node.allocate(LAYERS, shape, torch.bfloat16, axes=axes, shard=shard)
    pool = torch.from_numpy(np.ones((LAYERS, *shape), np.int16)).view(torch.bfloat16)
    return node.register(list(pool), axes=axes, shard=shard)


def pattern(shape, layer):
    """A layer of the source, as [kv, block, token, head, dim]. No two runs are alike."""
    words = np.arange(np.prod(shape) // 2, dtype=np.uint32) + np.uint32(layer << 24)
    return torch.from_numpy((words * np.uint32(2654435761)).view(np.int16)).view(shape)


class Source:
    def __init__(self, mode):
        self.mode, self.node, self.caches = mode, node_in(mode, max_staging_bytes=STAGING_BYTES), []

    def add(self, axes, heads, blocks):
        cache = make(self.node, self.mode, axes, heads, blocks, heads)
        for layer in (0, LAYERS - 1):
            tensor = cache.tensors[layer]
            tensor.view(torch.int16).copy_(pattern(tensor.shape, layer))
        self.caches.append(cache)
        return self.node.address, cache.id


class Case:
    def __init__(self, source, node, mode, src, dst, blocks):
        self.node, self.src, self.dst, self.blocks = node, src, dst, blocks
        self.pool = blocks + blocks // 4
        self.address, self.id = source.add(*src, self.pool)
        self.cache = make(node, mode, *dst, self.pool, src[1])
        self.rng = np.random.default_rng(0)

    def pull(self, blocks=None):
        self.tables = [self.rng.permutation(self.pool)[: blocks or self.blocks] for _ in range(2)]
        start = time.perf_counter()
        theirs, ours = kvlink.Region(self.id, self.tables[0]), self.cache.region(self.tables[1])
        result = self.node.pull(self.address, theirs, ours).result()
        return result.nbytes / (time.perf_counter() - start) / 1e9

    def verify(self):
        for layer in (0, LAYERS - 1):
            wanted = pattern((2, self.pool, BLOCK, self.src[1], DIM), layer)
            found = self.cache.tensors[layer].view(torch.int16)[:, self.tables[1]]
            found = found.transpose(2, 3) if self.dst[0] == HND else found
            if not torch.equal(found, wanted[:, self.tables[0], :, : self.dst[1]]):
                sys.exit("wrong bytes")


def speeds(mode):
    with Child(Source, mode) as source, node_in(mode) as node:
        cases = {name: Case(source, node, mode, *case) for name, case in CASES.items()}
        for transport in ("tcp", "local"):
            node.link(next(iter(cases.values())).address, transport=transport)
            rounds = [{name: case.pull() for name, case in cases.items()} for _ in range(12)][1:]
            for case in cases.values():
                case.verify()
            median = {name: statistics.median(seen[name] for seen in rounds) for name in cases}
            for name, plain in BASELINES.items():
                ratio = median[name] / median[plain]
                yield {
                    "case": f"{name}, {mode}, {transport}",
                    "GB/s": round(median[name], 2),
                    "plain GB/s": round(median[plain], 2),
                    "ratio": round(ratio, 2),
                    "met": ratio >= 0.5,
                }


def memory():
    """Both daemons are in this process, so its peak covers both ends."""
    source = Source("embedded")
    with source.node, node_in("embedded", max_staging_bytes=STAGING_BYTES) as node:
        case = Case(source, node, "embedded", (NHD, 8), (NHD, 2), 640)
        node.link(case.address, transport="tcp")
        for blocks in (64, 640):
            extra = extra_memory_mib(lambda blocks=blocks: case.pull(blocks))
            case.verify()
            staged = max(end.status()["staging_bytes"] for end in (source.node, node))
            yield {
                "case": f"memory, 2 of 8 heads, {blocks // 2} MiB",
                "extra MiB": round(extra, 1),
                "staging MiB": staged >> 20,
                "met": 0 < staged <= STAGING_BYTES and extra <= 2 * (STAGING_BYTES >> 20),
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", action="store_true")
    as_json, met = parser.parse_args().json, True
    torch.set_num_threads(1)
    for rows in (speeds("embedded"), speeds("standalone"), memory()):
        for row in rows:
            print(json.dumps(row) if as_json else "  ".join(f"{k}: {v}" for k, v in row.items()))
            met &= row["met"]
    sys.exit(not met)


if __name__ == "__main__":
    main()
