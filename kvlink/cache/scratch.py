"""The known content of the cache that `kvlink bench` pulls from."""

import numpy as np
from numpy.typing import NDArray

from kvlink.cache.memory import Memory, pack
from kvlink.cache.memory.host import Segment
from kvlink.wire.peer import Layout

_ODD = np.uint64(0x9E3779B97F4A7C15)  # so no two words are alike, and none is zero
_STEP = 1 << 20


def content(start: int, nbytes: int) -> NDArray[np.uint8]:
    """The bytes from `start`, a multiple of 8, of a scratch cache's segment."""
    words = np.arange(start // 8 + 1, (start + nbytes + 7) // 8 + 1, dtype=np.uint64) * _ODD
    return words.astype("<u8", copy=False).view(np.uint8)[:nbytes]


def allocate(cache_id: int, layout: Layout) -> Memory:
    """Blocks."""
    offsets, nbytes = pack(layout)
    segment = Segment(f"kvlink-{cache_id}", nbytes)
    whole = segment.mapped.array()
    for start in range(0, nbytes, _STEP):
        whole[start : start + _STEP] = content(start, min(_STEP, nbytes - start))
    return segment.memory(offsets)
