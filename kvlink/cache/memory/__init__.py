"""The memory behind caches, on the host or on a device. `base` and `host` import no torch."""

from kvlink.cache.memory.base import (
    Addresses,
    Allocation,
    Memory,
    Own,
    Storage,
    base_table,
    fits,
    holders,
    pack,
)

__all__ = [
    "Addresses",
    "Allocation",
    "Memory",
    "Own",
    "Storage",
    "base_table",
    "fits",
    "holders",
    "pack",
]
