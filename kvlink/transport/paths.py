"""The paths of one daemon."""

import contextlib

from kvlink.cache.memory import Memory
from kvlink.cache.runs import Runs
from kvlink.errors import InvalidRequestError
from kvlink.settings import FABRICS, Settings
from kvlink.transport import copy
from kvlink.transport.base import Check, Path
from kvlink.transport.copy.staging import Staging
from kvlink.transport.fabrics import FabricPath
from kvlink.transport.shm import MappedPath, ReadvPath
from kvlink.transport.tcp import SocketPath

TRANSPORTS = ("auto", "tcp", "local", *FABRICS)


def require_known(transport: str) -> None:
    if transport not in TRANSPORTS:
        raise InvalidRequestError(
            f"unknown transport {transport!r:.80}: use one of {', '.join(TRANSPORTS)}"
        )


class Paths:
    def __init__(self, settings: Settings, own_address: str) -> None:
        self.settings = settings
        self._staging = staging = Staging(settings.max_staging_bytes)
        self.socket = SocketPath(staging)  # which needs no proof, and takes what no other does
        self.others: list[Path] = [MappedPath(staging), ReadvPath(staging)]  # the best first
        try:
            for name in FABRICS:
                self.others.append(FabricPath(name, settings, own_address, staging))
        except BaseException:
            self.close()
            raise

    @property
    def staging_bytes(self) -> int:
        return self._staging.nbytes

    def copy(self, source: Runs, target: Runs, check: Check) -> None:
        """Between two of our own caches."""
        copy.copy(source, target, self._staging, check)

    def prepare(self, memory: Memory) -> None:
        try:
            for path in (self.socket, *self.others):
                path.prepare(memory)
        except BaseException:
            self.forget(memory)
            raise

    def forget(self, memory: Memory) -> None:
        with contextlib.ExitStack() as each:
            for path in (self.socket, *self.others):
                each.callback(path.forget, memory)

    def close(self) -> None:
        with contextlib.ExitStack() as each:
            for path in (self.socket, *self.others):
                each.callback(path.close)
