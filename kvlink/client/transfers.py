"""The handles of transfers and leases, which also speak of single layers."""

import contextlib
from collections.abc import Iterable
from typing import TypeVar

from kvlink.client.cache import Facts
from kvlink.client.handle import Handle
from kvlink.client.home import Home
from kvlink.client.readiness import DeviceEvent, Readiness
from kvlink.errors import InvalidRequestError, KVLinkError
from kvlink.types import Region, TransferResult, whole_number
from kvlink.wire import control as calls

T = TypeVar("T")


class _Layered(Handle[T]):
    def __init__(self, home: Home, readiness: Readiness) -> None:
        super().__init__()
        self._home, self._readiness, self._id = home, readiness, home.new_id()
        self._regions: list[tuple[Region, Facts | None]] = []  # our own
        self._layered = False
        self._devices: tuple[str, ...] = ()
        self._before: list[DeviceEvent] = []

    def layer_ready(self, layer: int, ready: DeviceEvent | None = None) -> None:
        """Let a layer be read, once the device event `ready` has passed. Needs `layered=True`."""
        if not self._layered:
            raise InvalidRequestError("layer_ready needs a publish or a push with layered=True")
        layers = (self._own_layer(layer),)
        self._open(layers, [*self._before, *self._readiness.events(self._devices, ready)])

    def _open(self, layers: tuple[int, ...] | None, events: Iterable[DeviceEvent]) -> None:
        self._readiness.after(events, self, lambda: self._home.tell(calls.Ready(self._id, layers)))

    def _own_layer(self, layer: int) -> int:
        layer = whole_number("layer", layer)
        for place, facts in self._regions:
            named = place.layers is None or layer in place.layers
            if named and (facts is None or layer in facts.layers):
                return layer
        raise InvalidRequestError(f"layer {layer} is not one of this region's")


class Lease(_Layered[str]):
    """Ends when the published blocks may be reused: "pulled", "released" or "expired"."""

    _outlives = True


class Transfer(_Layered[TransferResult]):
    """A pull, push, expect or copy. After it has ended, nothing writes its destination."""

    def layer(self, layer: int) -> Handle[None]:
        """A handle that ends when this layer has landed, or the transfer has failed."""
        call = calls.Layer(self._id, self._own_layer(layer))
        home, id = self._home, self._home.new_id()
        handle = Handle[None]()

        def ended() -> None:
            outcome = self._outcome[0]
            outcome = outcome if isinstance(outcome, KVLinkError) else None
            home.answered(id, outcome)
            handle._end(outcome)

        handle._spawn, handle._cancel = self._spawn, self.cancel
        if home.expect_answer(id, handle) and not self.done():
            with contextlib.suppress(KVLinkError):  # then it ends with the whole transfer
                home.post(id, call)
        if not self._on_end(ended):
            ended()
        return handle
