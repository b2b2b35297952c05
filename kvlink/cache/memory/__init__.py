"""The memory behind caches, on the host or on a device. Only `device` imports torch."""

from kvlink.cache.memory.base import Allocation, Memory, Storage, base_table, fits, pack

__all__ = ["Allocation", "Memory", "Storage", "base_table", "fits", "pack"]
