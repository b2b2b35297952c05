"""Memory for the caches that a daemon allocates, and for views of them."""

from kvlink import calls
from kvlink.cache import memory as memories
from kvlink.cache.manager import Cache
from kvlink.cache.memory import Memory, Segment
from kvlink.errors import InvalidRequestError


def allocate(cache_id: int, call: calls.Allocate) -> Memory:
    """Blocks."""
    if call.device != "cpu":
        raise InvalidRequestError(f"cannot allocate on device {call.device!r}")
    offsets, nbytes = memories.pack(call.layout)
    segment = Segment(f"kvlink-{cache_id}", nbytes)
    return Memory(offsets + segment.mapped.address, [], segment=segment)


def alias(parent: Cache, call: calls.Alias) -> Memory:
    segment, layout = parent.memory.segment, call.layout
    if segment is None or len(call.offsets) != 8 * len(layout.layer_ids) * len(layout.parts):
        raise InvalidRequestError(f"the tensors are not views of cache {parent.id}")
    offsets = memories.base_table(layout, call.offsets)
    if not offsets.size or not memories.fits(layout, offsets, segment.mapped.nbytes):
        raise InvalidRequestError(f"the tensors reach outside cache {parent.id}")
    return Memory(offsets + segment.mapped.address, [], segment=segment)
