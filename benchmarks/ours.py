"""kvlink as a contender, through its public API, with every guarantee on."""

import time
from functools import partial

import torch
from harness import node_in

import kvlink


def node_and_cache(pool, home, **settings):
    node = node_in(home, **settings)
    if home == "embedded":
        return node, node.register(list(torch.from_numpy(pool)))
    cache = node.allocate(len(pool), pool.shape[1:], torch.uint8)
    for tensor, values in zip(cache.tensors, pool, strict=True):
        tensor.numpy()[:] = values
    return node, cache


def serve(pool, pipe, home):
    node, cache = node_and_cache(pool, home)
    pipe.send((node.address, cache.id))
    return node, cache


def source(w, pipe, home):
    kept = serve(w.source(), pipe, home)
    pipe.recv()
    return kept


def destination(w, pool, pipe, home, transport):
    node, cache = node_and_cache(pool, home)
    address, cache_id = pipe.recv()
    link = node.link(address, transport=transport)

    def pull(src, dst):
        node.pull(link, kvlink.Region(cache_id, src), cache.region(dst)).result()

    pull.tensors = [tensor.numpy() for tensor in cache.tensors]
    return pull


def pushing_source(w, pipe, home, transport):
    node, cache = node_and_cache(w.source(), home)
    address, cache_id = pipe.recv()
    link = node.link(address, transport=transport)
    while requests := pipe.recv():
        pipe.send([timed_push(node, link, cache, cache_id, *request) for request in requests])


def timed_push(node, link, cache, cache_id, src, dst):
    start = time.perf_counter()
    node.push(link, cache.region(src), kvlink.Region(cache_id, dst)).result()
    return time.perf_counter() - start


class Pushed:
    """A destination whose source does the asking, and so the timing."""

    def __init__(self, w, pool, pipe, home):
        self._pipe, self._kept = pipe, serve(pool, pipe, home)
        self.tensors = [tensor.numpy() for tensor in self._kept[1].tensors]

    def time(self, requests):
        self._pipe.send(requests)
        return self._pipe.recv()


CONTENDERS = {}
for home in ("embedded", "standalone"):
    for transport in ("tcp", "local"):
        CONTENDERS[f"kvlink-{home}-{transport}-pull"] = (
            partial(source, home=home),
            partial(destination, home=home, transport=transport),
            {},
        )
        CONTENDERS[f"kvlink-{home}-{transport}-push"] = (
            partial(pushing_source, home=home, transport=transport),
            partial(Pushed, home=home),
            {},
        )
