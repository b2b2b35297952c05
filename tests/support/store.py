"""Prompts of whole chunks, and what tests do with them. The caches are those of `kv`."""

import functools
import itertools

import kvlink
from tests.support import kv
from tests.support.nodes import WAIT_S, until

CHUNK = 16  # tokens, which is two blocks of SPEC
SPEC = kv.PAGED.but(tag="model", blocks=24)
CHUNK_BYTES = 4 * 2 * CHUNK * 2 * 128 * 4


def settings(chunks=32, **more):
    return {"store_bytes": chunks * CHUNK_BYTES, "store_chunk_tokens": CHUNK} | more


def prefix(name, chunks, tag="model", **more):
    """Those of one name start alike."""
    return kvlink.Prefix([name * 1000 + at for at in range(int(chunks * CHUNK))], tag=tag, **more)


def blocks(src, tokens):
    return range(-(-tokens // src.spec.block_size))


def save(node, store, src, what, tokens=None):
    region = src.region(blocks(src, len(what)), tokens or len(what))
    return node.save(store.address, what, region).result(WAIT_S)


def matched(node, store, what, **how):
    """How many chunks."""
    match = node.match(store.address, what, timeout_s=WAIT_S, **how).result()
    if match.tokens:
        node.release(match.key, match.peer).result(WAIT_S)
    return match.tokens / CHUNK


def load(node, store, src, dst, what):
    """Pull what matches into the last blocks, and check every byte. Gives how many chunks."""
    match = node.match(store.address, what, timeout_s=WAIT_S).result()
    if match.tokens:
        into = range(dst.poison().spec.blocks - 1, -1, -1)
        node.pull(match.peer, match.key, dst.region(into, match.tokens)).result(WAIT_S)
        dst.receives(src, blocks(src, match.tokens), into, match.tokens)
        dst.verify()
    return match.tokens / CHUNK


def ranks(node, make, tp, pp, **spec):
    for tp_rank, pp_rank in itertools.product(range(tp), range(pp)):
        layers = range(pp_rank * 4 // pp, (pp_rank + 1) * 4 // pp)
        shard = kvlink.Shard(4, 4, tp_rank, tp, pp_rank, pp, layers)
        yield make(node, SPEC.but(shard=shard, layers=len(layers), heads=max(1, 4 // tp), **spec))


def reshard(node, store, device, transport):
    """Two ranks save, and other ranks with other blocks load. Gives the paths of each way."""
    link, what = node.link(store.address, transport=transport), prefix(1, 3)
    make = functools.partial(kv.place, device=device)
    savers = [src.fill(7) for src in ranks(node, make, 2, 1, dim=256, blocks=8)]
    table, into, saved, loaded = [7, 2, 5, 0, 3, 6], [4, 1, 3, 0], set(), set()
    for src in savers:
        saved.update(node.save(link, what, src.region(table)).result(3 * WAIT_S).paths)
    match = node.match(link, prefix(1, 4), ttl_s=9 * WAIT_S, timeout_s=3 * WAIT_S).result()
    assert match.tokens == len(what)
    for dst in ranks(node, make, 1, 2, dim=256, blocks=6, block_size=13):
        pulled = node.pull(link, match.key, dst.poison().region(into, len(what))).result(3 * WAIT_S)
        loaded.update(pulled.paths)
        assert pulled.nbytes == sum(dst.receives(src, table, into, len(what)) for src in savers)
        dst.verify()
    return saved, loaded


def state(store):
    return store.status()["store"]


def written(store):
    until(lambda: not state(store)["disk"]["unwritten_chunks"], "the disk to catch up")
