"""Stores as contenders. Each request is saved beforehand, and its look-up is timed too."""

import itertools
from functools import partial

import torch
from harness import node_in
from workloads import BLOCK_TOKENS

import kvlink


def paged_cache(node, pool):
    tensors = torch.from_numpy(pool).unflatten(2, (BLOCK_TOKENS, 1, -1))
    return node.register(tensors, axes="block token head dim", tag="bench")


def prefix(w, request):
    return kvlink.Prefix([request] * w.blocks * BLOCK_TOKENS, tag="bench")


def source(w, pipe):
    chunk_tokens = min(w.blocks, 16) * BLOCK_TOKENS
    size = {"store_bytes": (w.repeats + 1) * w.nbytes, "store_chunk_tokens": chunk_tokens}
    store, node = node_in("standalone", **size), kvlink.start()
    cache = paged_cache(node, w.source())
    for request in range(w.repeats + 1):
        region = cache.region(w.block_lists(request)[0])
        node.save(store.address, prefix(w, request), region).result()
    pipe.send(store.address)
    pipe.recv()


def destination(w, pool, pipe, transport):
    node, requests = kvlink.start(), itertools.count()
    cache, link = paged_cache(node, pool), node.link(pipe.recv(), transport=transport)

    def pull(src, dst):
        match = node.match(link, prefix(w, next(requests)), timeout_s=30).result()
        node.pull(match.peer, match.key, cache.region(dst)).result()

    return pull


CONTENDERS = {
    f"kvlink-store-{transport}-hit": (source, partial(destination, transport=transport), {})
    for transport in ("tcp", "local")
}
