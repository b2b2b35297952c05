"""The run's stores, and the prompts that clients save in them and look up."""

import itertools

import kvlink
from tests.chaos import network
from tests.chaos.blocks import BLOCK_SIZE, TAG

STORES = ["p1", "d0", "d1"]  # d0 is never ended
CHUNK_TOKENS = 2 * BLOCK_SIZE  # 16 KiB


def settings(host):
    """Of the 252 chunks that prompts have, memory holds 32 and the disk 50."""
    store = {"store_bytes": "512KiB", "store_chunk_tokens": CHUNK_TOKENS}
    disk = {"store_path": f"{network.FOLDER}/{host}.store", "store_disk_bytes": "1MiB"}
    return store | disk if host in STORES else {}


def draw(rng):
    """A prefix, and for each of its blocks a number that tells the salt and all tokens so far.

    A chunk is all noughts or all ones, so the same tokens follow many prefixes.
    """
    salt, *bits = (rng.getrandbits(1) for _ in range(rng.randint(3, 8)))
    tokens = [bit for bit in bits for _ in range(CHUNK_TOKENS)][: -rng.randint(1, CHUNK_TOKENS)]
    _, *paths = itertools.accumulate(bits, lambda path, bit: 2 * path + bit, initial=2 + salt)
    numbers = [1 << 38 | path for path in paths for _ in range(CHUNK_TOKENS // BLOCK_SIZE)]
    return kvlink.Prefix(tokens, tag=TAG, salt=str(salt)), numbers
