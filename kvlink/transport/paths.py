"""The paths of one daemon."""

import contextlib

from kvlink.cache.memory import Memory
from kvlink.cache.plan import Move
from kvlink.cache.runs import Runs
from kvlink.errors import InvalidRequestError
from kvlink.settings import FABRICS, TRANSPORTS, Settings, listed
from kvlink.transport.base import CancelCheck, Path
from kvlink.transport.copy.staging import Staging
from kvlink.transport.device_ipc import DeviceIpcPath
from kvlink.transport.fabrics import FabricPath
from kvlink.transport.shm import MappedPath, ReadvPath
from kvlink.transport.tcp import SocketPath


def require_known(transport: str) -> None:
    if transport not in TRANSPORTS:
        raise InvalidRequestError(
            f"unknown transport {transport!r:.80}: use one of {', '.join(TRANSPORTS)}"
        )


class Paths:
    def __init__(self, settings: Settings, own_address: str) -> None:
        self.settings = settings
        self.staging = staging = Staging(settings)
        self.socket = SocketPath(staging)  # which needs no proof, and takes what no other does
        self.others: list[Path] = [  # the best first
            DeviceIpcPath(settings, staging),
            MappedPath(staging),
            ReadvPath(staging),
        ]
        try:
            for device in listed(settings.devices or ""):
                self._open(device)
            with staging.visit():
                for name in FABRICS:
                    self.others.append(FabricPath(name, settings, own_address, staging))
        except BaseException:
            self.close()
            raise

    def _open(self, device: str) -> None:
        from kvlink.cache.memory.device import accelerator, resolve  # which imports torch

        if (name := resolve(device)) != "cpu":
            with accelerator(name).visit():
                self.staging.open(name)

    @property
    def staging_bytes(self) -> int:
        return self.staging.nbytes

    def stripes(self, move: Move, source: Memory, target: Memory) -> list[Move]:
        """A large copy, cut for our threads. A device that needs no host thread takes it whole."""
        devices = {memory.device for memory in (source, target) if not memory.pinned}
        return move.split(
            1 if len(devices) == 1 and "cpu" not in devices else self.settings.stripes
        )

    def copy(self, source: Runs, target: Runs, check: CancelCheck) -> None:
        """Between two of our own caches."""
        self.staging.copy(source, target, check)

    def prepare(self, memory: Memory) -> None:
        try:
            self.staging.prepare(memory)
            for path in self.others:
                path.prepare(memory)
        except BaseException:
            self.forget(memory)
            raise

    def forget(self, memory: Memory) -> None:
        with contextlib.ExitStack() as each:
            each.callback(self.staging.forget, memory)
            for path in self.others:
                each.callback(path.forget, memory)

    def close(self) -> None:
        with self.staging.visit(), contextlib.ExitStack() as each:
            each.callback(self.staging.close)
            for path in self.others:
                each.callback(path.close)
