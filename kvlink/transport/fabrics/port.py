"""One instance of a library, with the memory that is registered with it."""

import secrets
import threading
from dataclasses import dataclass

import numpy as np

from kvlink.cache.memory import Memory, holders
from kvlink.errors import InvalidRequestError
from kvlink.transport.fabrics.library import Library, Registration
from kvlink.wire.peer import Ticket


@dataclass(slots=True, eq=False)
class _Pin:
    region: Registration
    owner: object  # keeps the memory alive
    users: int = 0
    late: bool = False  # a reader that gave up may still ask for it


class Port:
    """Callers hold `lock`, and look at `closed` first."""

    def __init__(
        self, fabric: str, kind: type[Library], host: str, device: str, *, serves: bool
    ) -> None:
        self._fabric, self.name = fabric, f"kvlink-{secrets.token_hex(12)}"
        self.library = kind(self.name, host, device, serves=serves)
        self.lock = threading.Lock()
        self.closed = False
        self.retired = False  # it takes no more offers, and closes after its last
        self.offers = 0
        self._epoch = 0
        self._pins: dict[_Pin, None] = {}
        self._used: dict[Memory, list[_Pin]] = {}
        self._routes: dict[Memory, bytes] = {}

    def retire(self) -> None:
        self.retired = True
        if not self.offers:
            self.close()

    def has(self, memory: Memory) -> bool:
        return memory in self._used

    def pin(self, memory: Memory) -> None:
        if memory in self._used:
            return
        used = self._used[memory] = []
        try:
            for region, owner in _regions(memory, self.library.alignment(memory.device)):
                if (pin := self._covering(region)) is None:
                    self.library.register(region)
                    self._pins[pin := _Pin(region, owner)] = None
                if pin not in used:
                    pin.users += 1
                    used.append(pin)
        except BaseException:
            self.unpin(memory)
            raise

    def _covering(self, region: Registration) -> _Pin | None:
        """Caches may share memory, but a library's regions may not."""
        start, stop = region.address, region.address + region.nbytes
        for pin in self._pins:
            first, nbytes, device = pin.region
            if device == region.device and first < stop and start < first + nbytes:
                if first <= start and stop <= first + nbytes:
                    return pin
                raise InvalidRequestError(
                    f"{self._fabric} cannot register storages that overlap in part: "
                    "make the tensors as views of one tensor"
                )
        return None

    def ticket(self, memory: Memory) -> Ticket:
        self.pin(memory)
        if memory not in self._routes:
            self._routes[memory] = self.library.describe([p.region for p in self._used[memory]])
        return Ticket(self._fabric, self.name, self._epoch, memory.device, self._routes[memory])

    def end_offer(self, memory: Memory, *, abandoned: bool) -> None:
        for pin in self._used.get(memory, ()) if abandoned else ():
            pin.late = True
        self.offers -= 1
        if self.retired and not self.offers:
            self.close()

    def unpin(self, memory: Memory) -> None:
        self._routes.pop(memory, None)
        for pin in self._used.pop(memory, ()):
            pin.users -= 1
            if pin.users:
                continue
            if pin.late:  # UCX over TCP reads any address that it is asked for, even a freed one
                self.retired = True
                continue
            try:
                self.library.deregister(pin.region)
            except Exception:  # closing the library will do it
                self.retired = True
                continue
            del self._pins[pin]
            self._epoch += 1

    def close(self) -> None:
        if not self.closed:
            self.closed = self.retired = True
            self.library.close()
            for table in (self._pins, self._used, self._routes):
                table.clear()


def _regions(memory: Memory, alignment: int) -> list[tuple[Registration, object]]:
    """Whole storages from their first aligned byte, the largest first."""
    storages = sorted(memory.storages(), key=lambda storage: -storage.nbytes)
    starts = np.array([at + -at % alignment for at, _, _ in storages])
    if (memory.bases < starts[holders(storages, memory.bases)]).any():
        raise InvalidRequestError(f"its tensors do not start at a multiple of {alignment} bytes")
    return [
        (Registration(start, at + nbytes - start, memory.device), owner)
        for start, (at, nbytes, owner) in zip(starts.tolist(), storages, strict=True)
    ]
