"""kvlink on an accelerator, through its public API and with its default settings."""

import functools
from contextlib import contextmanager
from functools import partial

import torch
from harness import node_in

from on_device.contender import Contender, Landing, fill, new_pool, requests

node_at = functools.cache(node_in)  # one for all workloads: a daemon is slow to open a device


@contextmanager
def cache_of(node, w, device, *, registered):
    if registered:
        cache = node.register(list(new_pool(w, device)))
    else:
        cache = node.allocate(w.tensors, w.pool_shape[1:], torch.uint8, device=device)
    yield cache
    cache.free()


def place(w, device, where, **settings):
    """A node and its cache: an engine's own tensors, a daemon's, or a daemon's on the host."""
    node = node_at("standalone" if where in ("standalone", "host") else "embedded", **settings)
    at = "cpu" if where == "host" else device
    return node, cache_of(node, w, at, registered=where == "embedded")


@contextmanager
def source(w, device, where):
    node, caching = place(w, device, where)
    with caching as cache:
        fill(w, cache.tensors)
        for request in requests(w):
            node.publish(request.key, cache.region(request.src), ttl_s=3600, keep=True)
        yield node.address
        node.abort(all=True)


@contextmanager
def destination(w, device, address, where, transport):
    # A daemon with only host caches reads a peer's device if it has opened one.
    settings = {"devices": str(device)} if where == "host" else {}
    (node, caching), paths = place(w, device, where, **settings), set()

    def pull(request):
        paths.update(node.pull(link, request.key, cache.region(request.dst)).result().paths)

    def facts():
        why = node.check(link).why
        return {"paths": sorted(paths), "why": why if transport == "local" else ""}

    with caching as cache:
        link = node.link(address, transport=transport)
        yield Landing(pull, cache.tensors, facts)
        node.unlink(link)


@contextmanager
def copy(w, device, invitation, *, to_host):
    node = node_at("embedded")
    with (
        cache_of(node, w, device, registered=True) as on_device,
        cache_of(node, w, "cpu", registered=False) as on_host,
    ):
        src, dst = (on_device, on_host) if to_host else (on_host, on_device)
        fill(w, src.tensors)

        def pull(request):
            node.copy(src.region(request.src), dst.region(request.dst)).result()

        yield Landing(pull, dst.tensors)


def pulling(there, here, transport):
    return Contender(
        partial(destination, where=here, transport=transport), partial(source, where=there)
    )


CONTENDERS = {
    f"kvlink-{home}-{transport}": pulling(home, home, transport)
    for home in ("embedded", "standalone")
    for transport in ("local", "tcp")
} | {
    "kvlink-copy-to-host": Contender(partial(copy, to_host=True)),
    "kvlink-copy-from-host": Contender(partial(copy, to_host=False)),
    "kvlink-pull-to-host": pulling("embedded", "host", "local"),
    "kvlink-pull-from-host": pulling("host", "embedded", "local"),
}
