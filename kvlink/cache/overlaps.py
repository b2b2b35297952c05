"""Whether the regions of a transfer share memory. Caches may alias each other.

It sorts, and never compares pairs: a transfer may have thousands of regions.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from kvlink.cache import layout as layouts
from kvlink.cache.manager import Cache
from kvlink.cache.region import LocalRegion
from kvlink.errors import InvalidRequestError
from kvlink.types import Ints
from kvlink.wire.peer import Slice

Use = tuple[int, LocalRegion, Slice]  # with the index of its region
_Owned = tuple[int, Ints, Ints]  # an owner, and its runs' starts and lengths

_READ = -1  # the owner of everything that is only read, which may overlap itself


def require_apart(written: Sequence[Use], read: Sequence[Use] = ()) -> None:
    uses = [*written, *((_READ, region, slice) for _, region, slice in read)]
    by_device: dict[str, dict[Cache, list[Use]]] = {}
    for use in uses if len({use[0] for use in uses}) > 1 else ():
        cache = use[1].cache
        by_device.setdefault(cache.memory.device, {}).setdefault(cache, []).append(use)
    for by_cache in by_device.values():
        aliased = len(by_cache) > 1 and _crossing(map(_tensors, by_cache))
        suspects = [
            use for some in by_cache.values() if aliased or _crossing(map(_blocks, some))
            for use in some
        ]  # fmt: skip
        if found := _crossing(runs for use in suspects for runs in _bytes(use)):
            raise InvalidRequestError(
                "the source and the destination overlap"
                if _READ in found
                else f"destination regions {min(found)} and {max(found)} overlap"
            )


def _tensors(cache: Cache) -> _Owned:
    bases, reaches = cache.memory.bases, [layouts.reach(part) for part in cache.layout.parts]
    return cache.id, bases.ravel(), np.tile(reaches, len(bases))


def _blocks(use: Use) -> _Owned:
    owner, (cache, _, table), slice = use
    size = cache.layout.block_size or 1
    blocks = table[slice.start // size : -(-(slice.start + slice.tokens) // size)]
    return owner, blocks, np.ones_like(blocks)


def _bytes(use: Use) -> Iterable[_Owned]:
    owner, region, slice = use
    return ((owner, vectors[:, 0], vectors[:, 1]) for vectors in region.runs(slice).vectors())


def _crossing(runs: Iterable[_Owned]) -> tuple[int, int] | None:
    """Two owners whose runs overlap, if any do."""
    if not (listed := list(runs)):
        return None
    owners, starts, lengths = zip(*listed, strict=True)
    start = np.concatenate(starts)
    order = start.argsort()
    start, owner = start[order], np.repeat(owners, list(map(len, starts)))[order]
    stop = start + np.concatenate(lengths)[order]
    reach = np.maximum.accumulate(stop)
    farthest = owner[np.maximum.accumulate(np.where(stop == reach, np.arange(len(stop)), 0))]
    hits = np.flatnonzero((start[1:] < reach[:-1]) & (owner[1:] != farthest[:-1]))
    return (int(farthest[hits[0]]), int(owner[hits[0] + 1])) if len(hits) else None
