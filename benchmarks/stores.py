"""Stores as contenders. Each request is saved beforehand, and its look-up is timed too."""

import itertools
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import node_in, spawn
from peers import MOONCAKE_ENV
from workloads import BLOCK_TOKENS

import kvlink

HOST, WAIT_S = "127.0.0.1", 60


def chunk_blocks(w):
    """Every store keeps chunks of 256 tokens."""
    return min(w.blocks, 16)


def tokens(w, request):
    return [request] * w.blocks * BLOCK_TOKENS


def paged_cache(node, pool):
    tensors = torch.from_numpy(pool).unflatten(2, (BLOCK_TOKENS, 1, -1))
    return node.register(tensors, axes="block token head dim", tag="bench")


def prefix(w, request):
    return kvlink.Prefix(tokens(w, request), tag="bench")


def source(w, pipe):
    chunk_tokens = chunk_blocks(w) * BLOCK_TOKENS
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


def room(w):
    """Enough that a peer, which evicts before it is full, keeps every request."""
    return (w.repeats + 1) * w.nbytes * 3 // 2


def serve(*command, port_flag):
    """Start a peer's server, and give its port once it listens."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    server = spawn(*command, f"{port_flag}={port}", stdout=subprocess.DEVNULL)
    while server.poll() is None:
        with socket.socket() as probe:
            if not probe.connect_ex((HOST, port)):
                return port
        time.sleep(0.1)
    raise RuntimeError(f"{command[0]} exited with {server.returncode}")


def mooncake_store(port, pool, segment_bytes=0):
    from mooncake.store import MooncakeDistributedStore

    store = MooncakeDistributedStore()
    failed = store.setup(HOST, "P2PHANDSHAKE", segment_bytes, 16 << 20, "tcp", "", f"{HOST}:{port}")
    if failed or store.register_buffer(pool.ctypes.data, pool.nbytes):
        raise RuntimeError("Mooncake Store did not start")
    return store


def mooncake_keys(w, request):
    return [f"{request}/{chunk}" for chunk in range(w.blocks // chunk_blocks(w))]


def mooncake_pieces(w, pool, blocks):
    """The addresses and sizes of each chunk's blocks. A chunk is one object, tensor by tensor."""
    starts = np.add.outer(np.arange(w.tensors) * pool.strides[0], blocks * w.block_bytes)
    chunks = starts.reshape(w.tensors, -1, chunk_blocks(w)).swapaxes(0, 1)
    addresses = (chunks.reshape(len(chunks), -1) + pool.ctypes.data).tolist()
    return addresses, [[w.block_bytes] * len(addresses[0])] * len(addresses)


def mooncake_source(w, pipe):
    import mooncake

    master = Path(mooncake.__path__[0], "mooncake_master")
    flags = f"--rpc_address={HOST}", f"--default_kv_lease_ttl={WAIT_S}s"  # a slow read outlasts one
    port = serve(master, *flags, port_flag="--rpc_port")
    store = mooncake_store(port, pool := w.source(), room(w))
    for request in range(w.repeats + 1):
        pieces = mooncake_pieces(w, pool, w.block_lists(request)[0])
        if any(store.batch_put_from_multi_buffers(mooncake_keys(w, request), *pieces)):
            raise RuntimeError("Mooncake Store did not take a request")
    pipe.send(port)
    pipe.recv()


def mooncake_match(store, w, request):
    if set(store.batch_is_exist(keys := mooncake_keys(w, request))) != {1}:
        raise RuntimeError("Mooncake Store has lost a request")
    return keys


def mooncake_destination(w, pool, pipe):
    """Straight into the blocks."""
    store, requests = mooncake_store(pipe.recv(), pool), itertools.count()

    def pull(src, dst):
        keys = mooncake_match(store, w, next(requests))
        if min(store.batch_get_into_multi_buffers(keys, *mooncake_pieces(w, pool, dst))) < 0:
            raise RuntimeError("Mooncake Store's read failed")

    return pull


def mooncake_staged_destination(w, pool, pipe, lanes):
    """Whole chunks into buffers, which are then scattered.

    One lane asks for all chunks at once. Several each take a chunk at a time, so that one scatters
    while another reads.
    """
    count = w.blocks // chunk_blocks(w)
    step = count if lanes == 1 else 1
    buffers = np.ones((lanes, step, w.tensors, chunk_blocks(w), w.block_bytes), np.uint8)
    store, requests = mooncake_store(pipe.recv(), buffers), itertools.count()
    threads = ThreadPoolExecutor(lanes)

    def read(keys, tables, lane):
        ours = buffers[lane]
        where = [chunk.ctypes.data for chunk in ours], [chunk.nbytes for chunk in ours]
        for at in range(lane * step, count, lanes * step):
            if min(store.batch_get_into(keys[at : at + step], *where)) < 0:
                raise RuntimeError("Mooncake Store's read failed")
            for chunk, blocks in zip(ours, tables[at : at + step], strict=True):
                pool[:, blocks] = chunk

    def pull(src, dst):
        keys = mooncake_match(store, w, next(requests))
        list(threads.map(partial(read, keys, dst.reshape(count, -1)), range(lanes)))

    return pull


class LMCacheWorker:
    """An engine's end of LMCache's multiprocess server, made as its vLLM connector makes it.

    With `lmcache_driven` the server copies, into a cache that has moved to shared memory. With
    `engine_driven` the engine does, out of the server's shared pool.
    """

    def __init__(self, w, pool, port, mode):
        import zmq
        from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey
        from lmcache.v1.multiprocess.transfer_context import create_transfer_context
        from lmcache.v1.multiprocess.transport.factory import RequestClientFactory

        # Its copy goes an element at a time, so it gets the widest elements.
        layers = torch.from_numpy(pool).view(torch.int64).unflatten(2, (BLOCK_TOKENS, -1))
        self._w, self._caches = w, {f"layer.{at}": layer for at, layer in enumerate(layers)}
        self._key, self._requests = IPCCacheServerKey.from_token_ids, itertools.count()
        self._server = RequestClientFactory.create(f"tcp://{HOST}:{port}", context=zmq.Context())
        self._context = create_transfer_context(
            self._caches, instance_id=os.getpid(), req_client=self._server, mode=mode
        )
        hints = {"kv_layout": "NHD"}
        self._context.register(self._caches, "bench", 1, chunk_blocks(w), WAIT_S, hints)
        self.tensors = [
            layer.flatten(1).view(torch.uint8).numpy() for layer in self._caches.values()
        ]
        for path in Path("/dev/shm").glob(f"lmcache_kv_{os.getpid()}_*"):
            path.unlink()  # now that the server has mapped it, since a contender ends by a kill

    def _named(self, request, worker):
        ids = tokens(self._w, request)
        return self._key("bench", 1, worker, ids, 0, len(ids), f"{os.getpid()}-{request}")

    def _move(self, submit, request, blocks):
        key, event = self._named(request, 0), self._context.create_recorded_event()
        where = self._caches, [blocks.tolist()], event, chunk_blocks(self._w)
        if not submit(key.request_id, key, *where).result(WAIT_S):
            raise RuntimeError("LMCache's transfer failed")

    def save(self, request, blocks):
        self._move(self._context.submit_store, request, blocks)

    def __call__(self, src, dst):
        key = self._named(request := next(self._requests), None)
        self._server.lookup(key, 1).result(WAIT_S)
        found = self._server.wait_prefetch_status(key.request_id, WAIT_S).result(WAIT_S)
        if found != len(dst) // chunk_blocks(self._w):
            raise RuntimeError("LMCache has lost a request")
        self._move(self._context.submit_retrieve, request, dst)


def lmcache_source(w, pipe, mode):
    options = {
        "host": HOST,
        "chunk-size": chunk_blocks(w) * BLOCK_TOKENS,
        "null-block-id": -1,
        "l1-size-gb": room(w) / 2**30,
        "eviction-policy": "LRU",
        "supported-transfer-mode": mode,
        "shm-name": f"kvlink-bench-{os.getpid()}" if mode == "engine_driven" else "",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    flags += ["--no-l1-use-lazy", "--disable-observability", "--disable-metrics"]
    port = serve(sys.executable, "-m", "lmcache.v1.multiprocess.server", *flags, port_flag="--port")
    worker = LMCacheWorker(w, w.source(), port, mode)
    for request in range(w.repeats + 1):
        worker.save(request, w.block_lists(request)[0])
    pipe.send(port)
    pipe.recv()


def lmcache_destination(w, pool, pipe, mode):
    return LMCacheWorker(w, pool, pipe.recv(), mode)


MOONCAKE = {
    f"mooncake-store-{way}-hit": (mooncake_source, reader, MOONCAKE_ENV | {"MC_LOG_LEVEL": "ERROR"})
    for way, reader in {
        "direct": mooncake_destination,
        "staged": partial(mooncake_staged_destination, lanes=1),
        "lanes": partial(mooncake_staged_destination, lanes=2),
    }.items()
}
LMCACHE_ENV = {"LMCACHE_TRACK_USAGE": "false", "LMCACHE_LOG_LEVEL": "ERROR"}
LMCACHE = {
    f"lmcache-{copier}-hit": (
        partial(lmcache_source, mode=mode),
        partial(lmcache_destination, mode=mode),
        LMCACHE_ENV,
    )
    for copier, mode in {"server": "lmcache_driven", "engine": "engine_driven"}.items()
}
OURS = {
    f"kvlink-store-{transport}-hit": (source, partial(destination, transport=transport), {})
    for transport in ("tcp", "local")
}
CONTENDERS = MOONCAKE | LMCACHE | OURS
