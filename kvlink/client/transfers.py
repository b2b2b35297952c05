"""The handles of transfers and leases, which also speak of single layers."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeVar

from kvlink.client.cache import CacheInfo
from kvlink.client.connection import Connection
from kvlink.client.handle import Handle
from kvlink.client.readiness import DeviceEvent, Readiness
from kvlink.errors import InvalidRequestError, KVLinkError
from kvlink.types import TransferResult, whole_number
from kvlink.wire import control

T = TypeVar("T")


class _Layered(Handle[T]):
    def __init__(
        self, daemon: Connection, readiness: Readiness, caches: Mapping[Any, CacheInfo],
        ours: control.Regions, *, also: control.Regions = (), ready: DeviceEvent | None = None,
        layered: bool = False,
    ) -> None:  # fmt: skip
        """Its layers are those of the regions `ours`. A copy `also` uses its sources."""
        self._daemon, self._readiness, self._id = daemon, readiness, daemon.new_id()
        super().__init__(daemon.canceller(self._id))
        self._regions = [(region, caches.get(region._target)) for region in ours]
        used = (caches.get(region._target) for region in ours + also)
        self._devices = {info.device for info in used if info and info.device != "cpu"}
        self._layered = bool(layered)
        self._before = readiness.events(() if layered else self._devices, ready)
        # Whether its call must wait until the engine's devices are done with our regions.
        self._gated = bool(layered or self._before)

    def _start(self, call: control.Call[T]) -> Self:
        submit = self._daemon.acknowledged if isinstance(self, Lease) else self._daemon.submit
        try:
            submit(self._id, call, self)
            if self._before and not self._layered:
                self._open(None, self._before)
                self._before = []  # an event is polled for as long as it is kept
            return self
        except BaseException:  # the caller gets no handle, and could not stop it
            self.cancel()
            raise

    def layer_ready(self, layer: int, ready: DeviceEvent | None = None) -> None:
        """Let a layer be read, once the device event `ready` has passed. Needs `layered=True`."""
        if not self._layered:
            raise InvalidRequestError("layer_ready needs a publish or a push with layered=True")
        layers = (self._own_layer(layer),)
        self._open(layers, [*self._before, *self._readiness.events(self._devices, ready)])

    def _open(self, layers: tuple[int, ...] | None, events: Iterable[DeviceEvent]) -> None:
        self._readiness.after(
            events, self, lambda: self._daemon.tell(control.Ready(self._id, layers))
        )

    def _own_layer(self, layer: int) -> int:
        layer = whole_number("layer", layer)
        for region, info in self._regions:
            named = region._layers is None or layer in region._layers
            if named and (info is None or layer in info.layers):
                return layer
        raise InvalidRequestError(f"layer {layer} is not one of this region's")


class Lease(_Layered[str]):
    """Ends when the published blocks may be reused: "pulled", "released" or "expired"."""

    _outlives = True


class Transfer(_Layered[TransferResult]):
    """A pull, push, expect or copy. After it has ended, nothing writes its destination."""

    def layer(self, layer: int) -> Handle[None]:
        """A handle that ends when this layer has landed, or the transfer has failed."""
        call = control.Layer(self._id, self._own_layer(layer))
        daemon, id = self._daemon, self._daemon.new_id()
        handle = Handle[None](self.cancel)

        def ended() -> None:
            daemon.answered(id, self._outcome if isinstance(self._outcome, KVLinkError) else None)

        daemon.await_answer(id, handle)
        if not self.done() and daemon.closed is None:
            with contextlib.suppress(KVLinkError):  # then it ends with the whole transfer
                daemon.post(id, call)
        if not self._on_end(ended):
            ended()
        return handle
