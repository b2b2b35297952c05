"""Prompts of whole chunks, and what tests do with them. The caches are those of `kv`."""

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


def state(store):
    return store.status()["store"]


def written(store):
    until(lambda: not state(store)["disk"]["unwritten_chunks"], "the disk to catch up")
