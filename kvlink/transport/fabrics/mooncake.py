"""Mooncake's transfer engine.

Its calls that wait give up at a timeout, or at a batch's first failure, and leave the rest running.
The one that does not wait reports only a batch's first run. So each run is a batch of its own.
"""

import importlib
import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvlink.errors import CapacityError, LinkError
from kvlink.transport.fabrics.library import Library, Registration, Status, has_rdma, missing
from kvlink.types import Ints
from kvlink.wire.peer import Ticket

_RUNNING, _DONE, _FAILED = 0, 1, -1
_HCCS_ALIGNMENT = 2 << 20


@dataclass(slots=True)
class _Read:
    batches: deque[int]
    failed: bool = False


def _module() -> Any:
    try:
        return importlib.import_module("mooncake.engine")
    except ImportError as error:
        raise missing("mooncake", error) from None


def _built_for_ascend() -> bool:
    """Unlike CUDA's, that build has no flag. It does bring a library of its own."""
    return bool(_module()) and "ascend_transport" in Path("/proc/self/maps").read_text()


class Mooncake(Library):
    poll_s = 0.0002  # its own threads move the bytes

    def __init__(self, name: str, host: str, device: str, *, serves: bool) -> None:
        # Or every run over TCP takes a connection, and a port for a minute after it.
        os.environ.setdefault("MC_TCP_ENABLE_CONNECTION_POOL", "1")
        self._engine, self._device = _module().TransferEngine(), device
        self._host = f"[{host}]" if ":" in host else host
        # The engine picks its protocol from its build and the hardware, whatever is named here.
        protocol = "tcp" if device == "cpu" else "ascend"
        if self._engine.initialize(self._host, "P2PHANDSHAKE", protocol, ""):
            raise LinkError(f"mooncake did not start on {host}: its log says why")
        self._servers: dict[bytes, str] = {}  # by route

    @classmethod
    def is_bound_to(cls, device: str) -> bool:
        return device.startswith("npu") and _built_for_ascend()

    def reaches(self, device: str) -> bool:
        if device.startswith("cuda"):  # over TCP, our own pinned buffers are the faster way
            rdma = has_rdma() and "MC_FORCE_TCP" not in os.environ
            return rdma and bool(getattr(_module(), "SUPPORT_CUDA", True))
        return device in ("cpu", self._device)

    def alignment(self, device: str) -> int:
        return _HCCS_ALIGNMENT if device.startswith("npu") else 1

    def register(self, region: Registration) -> None:
        """The calls for one region keep the GIL, and those for a batch do not."""
        place = "*" if region.device == "cpu" else region.device
        if code := self._engine.batch_register_memory([region.address], [region.nbytes], place):
            raise CapacityError(
                f"mooncake cannot register {region.nbytes} bytes on {region.device}: error {code}"
            )

    def deregister(self, region: Registration) -> None:
        if code := self._engine.batch_unregister_memory([region.address]):
            raise LinkError(f"mooncake cannot deregister memory: error {code}")

    def describe(self, regions: Sequence[Registration]) -> bytes:
        return f"{self._host}:{self._engine.get_rpc_port()}".encode()

    def connect(self, ticket: Ticket) -> bool:
        """An engine never forgets what it learnt of a port, which a new server may have taken."""
        return self._servers.setdefault(ticket.route, ticket.server) == ticket.server

    def forget(self, server: str) -> None:
        """The engine has no call for it."""

    def start(self, ticket: Ticket, runs: Ints, device: str) -> _Read:
        read, route = _Read(deque()), ticket.route.decode()
        for theirs, ours, nbytes in runs.tolist():
            batch = self._engine.batch_transfer_async_read(route, [ours], [theirs], [nbytes])
            if not batch:
                read.failed = True
                break
            read.batches.append(batch)
        return read

    def poll(self, read: _Read) -> Status:
        while read.batches:
            status = self._engine.transfer_check_status(read.batches[0])
            if status == _RUNNING:
                return Status.running
            if status not in (_DONE, _FAILED):
                return Status.lost
            read.batches.popleft()
            read.failed |= status == _FAILED
        return Status.failed if read.failed else Status.done

    def close(self) -> None:
        del self._engine  # the last reference: its threads are joined here
