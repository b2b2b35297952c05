"""Small copies of known bytes, by which a device proves itself before it touches a cache."""

import secrets
from collections.abc import Sequence

import numpy as np

from kvlink.cache import layout as layouts
from kvlink.cache.memory import Addresses, Memory, Own
from kvlink.cache.runs import Runs
from kvlink.transport.copy.slot import Slot
from kvlink.wire.peer import Slice

LAYERS, BLOCKS = 2, 5
READ, WRITTEN = [3, 0, 2], [1, 4, 0]
NBYTES = 4096  # of memory that holds a trial's cache


def runs(memory: Memory, block_bytes: int, blocks: Sequence[int]) -> Runs:
    """In a cache of bytes, [layer, block, byte], at the start of `memory`."""
    form = layouts.Form.dense("uint8", 1, (BLOCKS, block_bytes))
    layout = layouts.describe([form], LAYERS, "block *", None, None)
    bases = memory.bases[0, 0] + np.arange(LAYERS)[:, None] * BLOCKS * block_bytes
    cache = Addresses(bases, memory.device, memory.storages(), memory.pinned)
    slice = Slice(layout.layer_ids, 0, 1, 0, len(blocks), 0, 1, True, (("0",),))
    return Runs.of(layout, cache, np.array(blocks), slice)


def copies(slot: Slot, source: Own, target: Own, block_bytes: int) -> bool:
    """Whether scattered blocks arrive, and all else stays as it was."""
    source.write(content := secrets.token_bytes(NBYTES))
    target.write(before := secrets.token_bytes(NBYTES))
    slot.copy(runs(source, block_bytes, READ), runs(target, block_bytes, WRITTEN), lambda: None)
    return target.read() == expected(content, before, block_bytes)


def expected(source: bytes, target: bytes, block_bytes: int) -> bytes:
    """What a copy of READ to WRITTEN leaves in the target."""
    both = np.frombuffer(source + target, np.uint8).reshape(2, -1).copy()
    read, written = (
        side[: LAYERS * BLOCKS * block_bytes].reshape(LAYERS, BLOCKS, -1) for side in both
    )
    written[:, WRITTEN] = read[:, READ]
    return bytes(both[1])
