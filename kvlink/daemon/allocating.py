"""Memory for the caches that a daemon allocates, and for views of them."""

from kvlink import calls
from kvlink.cache import layout as layouts
from kvlink.cache import memory as memories
from kvlink.cache.manager import Cache
from kvlink.cache.memory import Memory, Segment
from kvlink.errors import InvalidRequestError


def allocate(cache_id: int, call: calls.Allocate) -> Memory:
    """Blocks."""
    layouts.require_sound(call.layout)
    offsets, nbytes = memories.pack(call.layout)
    if call.device == "cpu":
        segment = Segment(f"kvlink-{cache_id}", nbytes)
        return Memory(offsets + segment.mapped.address, [], segment=segment, owned=True)
    from kvlink.cache import devices  # a daemon with only host caches never imports torch

    memory = devices.inside(devices.allocate(nbytes, call.device), offsets)
    memory.owned = True
    if call.export:
        memory.exported = devices.export(memory.whole)
    return memory


def alias(parent: Cache, call: calls.Alias) -> Memory:
    segment, whole, layout = parent.memory.segment, parent.memory.whole, call.layout
    layouts.require_sound(layout)
    tensors = len(layout.layer_ids) * len(layout.parts)
    if (segment is None and whole is None) or len(call.offsets) != 8 * tensors:
        raise InvalidRequestError(f"the tensors are not views of cache {parent.id}")
    offsets = memories.base_table(layout, call.offsets)
    nbytes = len(whole) if segment is None else segment.mapped.nbytes
    if not offsets.size or not memories.fits(layout, offsets, nbytes):
        raise InvalidRequestError(f"the tensors reach outside cache {parent.id}")
    if segment is not None:
        return Memory(offsets + segment.mapped.address, [], segment=segment)
    from kvlink.cache import devices

    return devices.inside(whole, offsets)
