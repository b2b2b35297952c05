"""kvlink as a contender: by key, as engines use it, and with every guarantee on."""

import itertools
import time
from functools import partial

import torch
from harness import node_in

_KEY_S = 90


def node_and_cache(pool, mode, **settings):
    node = node_in(mode, **settings)
    if mode == "embedded":
        return node, node.register(list(torch.from_numpy(pool)))
    cache = node.allocate(len(pool), pool.shape[1:], torch.uint8)
    for tensor, values in zip(cache.tensors, pool, strict=True):
        tensor.numpy()[:] = values
    return node, cache


def source(w, pipe, mode):
    node, cache = node_and_cache(w.source(), mode)
    for request in range(w.repeats + 1):
        node.publish(str(request), cache.region(w.block_lists(request)[0]), ttl_s=_KEY_S)
    pipe.send(node.address)
    pipe.recv()


def destination(w, pool, pipe, mode, transport):
    node, cache = node_and_cache(pool, mode)
    link, keys = node.link(pipe.recv(), transport=transport), map(str, itertools.count())

    def pull(src, dst):
        node.pull(link, next(keys), cache.region(dst)).result()

    pull.tensors = [tensor.numpy() for tensor in cache.tensors]
    return pull


def pushing_source(w, pipe, mode, transport):
    node, cache = node_and_cache(w.source(), mode)
    link = node.link(pipe.recv(), transport=transport)
    while request := pipe.recv():
        key, src = request
        start = time.perf_counter()
        node.push(link, cache.region(src), key).result()
        pipe.send(time.perf_counter() - start)


class Pushed:
    """A destination whose source does the asking, and so the timing."""

    def __init__(self, w, pool, pipe, mode):
        self._pipe, (self._node, self._cache) = pipe, node_and_cache(pool, mode)
        self.tensors = [tensor.numpy() for tensor in self._cache.tensors]
        self._keys = map(str, itertools.count())
        pipe.send(self._node.address)

    def time(self, requests):
        return [self._time(src, dst) for src, dst in requests]

    def _time(self, src, dst):
        expect = self._node.expect(key := next(self._keys), self._cache.region(dst))
        self._pipe.send((key, src))
        expect.result()
        return self._pipe.recv()


CONTENDERS = {}
for mode in ("embedded", "standalone"):
    for transport in ("tcp", "local"):
        CONTENDERS[f"kvlink-{mode}-{transport}-pull"] = (
            partial(source, mode=mode),
            partial(destination, mode=mode, transport=transport),
            {},
        )
        CONTENDERS[f"kvlink-{mode}-{transport}-push"] = (
            partial(pushing_source, mode=mode, transport=transport),
            partial(Pushed, mode=mode),
            {},
        )
