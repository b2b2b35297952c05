"""Memory for the caches that a daemon allocates, and for views of them."""

from kvlink.cache import layout as layouts
from kvlink.cache import memory as memories
from kvlink.cache.manager import Cache
from kvlink.cache.memory import Memory
from kvlink.cache.memory.host import Segment
from kvlink.errors import InvalidRequestError
from kvlink.wire import control as calls


def allocate(cache_id: int, call: calls.Allocate) -> Memory:
    """Blocks."""
    layouts.require_sound(call.layout)
    offsets, nbytes = memories.pack(call.layout)
    if call.device == "cpu":
        return Segment(f"kvlink-{cache_id}", nbytes).memory(offsets)
    from kvlink.cache.memory.device import DeviceAllocation  # only now, as it imports torch

    return DeviceAllocation(nbytes, call.device, shared=call.export).memory(offsets)


def alias(parent: Cache, call: calls.Alias) -> Memory:
    allocation, layout = parent.memory.allocation, call.layout
    layouts.require_sound(layout)
    tensors = len(layout.layer_ids) * len(layout.parts)
    if allocation is None or len(call.offsets) != 8 * tensors:
        raise InvalidRequestError(f"the tensors are not views of cache {parent.id}")
    offsets = memories.base_table(layout, call.offsets)
    if not offsets.size or not memories.fits(layout, offsets, allocation.nbytes):
        raise InvalidRequestError(f"the tensors reach outside cache {parent.id}")
    return allocation.memory(offsets)
