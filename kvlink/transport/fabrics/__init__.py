"""KV moved by NIXL or Mooncake. As over `local`, the receiver reads and the sender confirms."""

import contextlib
import threading
from collections.abc import Iterable

from kvlink import address
from kvlink.cache.memory import Memory
from kvlink.errors import ClosedError, IncompatibleError
from kvlink.settings import FABRICS, Settings, fabrics_named
from kvlink.transport.fabrics.fabric import Fabric
from kvlink.transport.fabrics.library import Library
from kvlink.transport.fabrics.mooncake import Mooncake
from kvlink.transport.fabrics.nixl import Nixl

_LIBRARIES: dict[str, type[Library]] = {"nixl": Nixl, "mooncake": Mooncake}

# A library is slow to open and to close, so the daemons of a process share it.
_lock = threading.Lock()
_shared: dict[tuple[str, str], tuple[Fabric, set["Fabrics"]]] = {}


class Fabrics:
    """The fabrics that one daemon has opened. Every method may block."""

    def __init__(self, settings: Settings, own_address: str) -> None:
        self._settings, self._address = settings, own_address
        self._closed = False
        self.opened: dict[str, Fabric] = {}

    def open(self, name: str) -> Fabric:
        with _lock:
            if self._closed:
                raise ClosedError("the daemon has closed")
            key = name, address.split(self._address)[0]
            if key not in _shared:
                _shared[key] = Fabric(name, _LIBRARIES[name], key[1]), set()
            self.opened[name], users = _shared[key]
            users.add(self)
            return self.opened[name]

    def open_named(self) -> None:
        """Those in the settings, at the start: loading a library can outlast a handshake."""
        for name in fabrics_named(self._settings.fabrics or ""):
            self.open(name)

    def open_for_peer(self, name: str) -> Fabric:
        """The library's ports have no secret, so a peer's wish alone does not open them."""
        if self._settings.fabrics is not None:
            allowed = fabrics_named(self._settings.fabrics)
        elif address.names_loopback(address.split(self._settings.listen)[0]):
            allowed = FABRICS
        else:
            allowed = tuple(self.opened)
        if name not in allowed:
            raise IncompatibleError(
                f"{self._address} does not open {name}'s ports for a peer: "
                f"name {name} in its setting fabrics"
            )
        return self.open(name)

    def unpin(self, memory: Memory) -> None:
        for fabric in list(self.opened.values()):
            fabric.unpin(memory)

    def close(self, memories: Iterable[Memory]) -> None:
        for memory in memories:
            self.unpin(memory)
        with _lock, contextlib.ExitStack() as unused:
            self._closed = True
            for key, (fabric, users) in list(_shared.items()):
                users.discard(self)
                if not users:
                    del _shared[key]
                    unused.callback(fabric.close)
