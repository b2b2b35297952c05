"""A cache, as its client holds it."""

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from kvlink.cache.memory.host import Mapped
from kvlink.client import arguments
from kvlink.client.connection import BULK_S, Connection
from kvlink.client.handle import Handle
from kvlink.errors import ClosedError
from kvlink.types import BlockIds, Region, Tokens, whole_number
from kvlink.wire import control
from kvlink.wire.peer import Layout

if TYPE_CHECKING:
    import torch


def set_asleep(daemon: Connection, cache_id: int, *, asleep: bool) -> None:
    daemon.call(control.Sleep(BULK_S, cache_id, asleep), BULK_S)


class Cache:
    """Made by `Client.allocate` or `Client.register`. `tensors` has one entry a layer."""

    def __init__(
        self,
        daemon: Connection,
        id: int,
        tensors: list[Any],
        tag: str,
        caches: dict[int, "CacheInfo"],
    ) -> None:
        self.id, self.tensors = id, tensors
        self._daemon, self._tag, self._caches = daemon, tag, caches

    @property
    def tag(self) -> str:
        """Model, weights version, packing: it must match the peer's. A new one ends the keys."""
        return self._tag

    @tag.setter
    def tag(self, tag: str) -> None:
        self._daemon.call(control.SetTag(self.id, arguments.tag(tag)), BULK_S)
        self._tag = tag

    def region(
        self, blocks: BlockIds, tokens: Tokens = None, layers: Iterable[int] | None = None
    ) -> Region:
        """Token t lives in `blocks[t // block_size]`. `layers` holds global ids."""
        return Region(self.id, blocks, tokens, layers)

    def batch(
        self, index: int, tokens: Tokens = None, layers: Iterable[int] | None = None
    ) -> Region:
        """One row of a contiguous cache."""
        return Region(self.id, [whole_number("a batch index", index)], tokens, layers)

    def sleep(self) -> None:
        """End its keys, refuse its id, and give allocated memory back. The content is lost.

        Leave its tensors alone until `wake`. A BusyError while transfers use the cache.
        """
        set_asleep(self._daemon, self.id, asleep=True)

    def wake(self) -> None:
        """Put it back in use, with the same id and tensors. Memory that returns is zeroed."""
        set_asleep(self._daemon, self.id, asleep=False)
        if not self._daemon.embedded and (info := self._caches.get(self.id)):
            info.populate()

    def free(self) -> Handle[None]:
        """Refuse the id from now on. The handle ends after its last key and transfer have.

        Its tensors stay valid while they are referenced.
        """
        self._caches.pop(self.id, None)
        handle = Handle[None]()
        try:
            self._daemon.acknowledged(self._daemon.new_id(), control.Free(self.id), handle)
        except ClosedError:
            (handle := Handle[None]())._end(None)
        return handle

    def __repr__(self) -> str:
        return f"Cache(id={self.id}, layers={len(self.tensors)}, tag={self._tag!r})"


class CacheInfo:
    """What a client remembers of a live cache. A `Cache` would keep its tensors alive."""

    def __init__(self, layout: Layout, device: str, whole: "Mapped | torch.Tensor | None") -> None:
        """`whole` is the cache's memory, if we allocated it."""
        self.layout, self.layers, self.device = layout, frozenset(layout.layer_ids), device
        # Only its tensors keep a host mapping alive.
        self._whole = weakref.ref(whole) if isinstance(whole, Mapped) else lambda: whole

    def populate(self) -> None:
        """Take a host mapping's page faults now, and not in the engine's next step."""
        if isinstance(whole := self._whole(), Mapped):
            whole.populate(writable=True)

    def address_range(self) -> tuple[int, int] | None:
        """The address and size of an allocated cache in this process."""
        from kvlink.cache.memory.device import origin

        whole = self._whole()
        if isinstance(whole, Mapped):
            return whole.address, whole.nbytes
        return None if whole is None else (origin(whole), len(whole))
