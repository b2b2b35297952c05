"""NIXL, over UCX.

Releasing a request does not stop it, and one that has failed may have parts that still run.
"""

import ctypes
import importlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvlink import address
from kvlink.errors import CapacityError, InvalidRequestError
from kvlink.transport.fabrics.library import Library, Registration, Status, missing
from kvlink.types import Ints
from kvlink.wire.peer import Ticket

_MAX_LEFT_OPEN = 256
_IDLE_POLL_US = 10_000  # events wake the progress thread sooner


def _bindings() -> Any:
    """Beneath `nixl_agent`, whose progress thread always spins."""
    errors = []
    for package in ("nixl_cu12", "nixl_cu13"):
        try:
            return importlib.import_module(f"{package}._bindings")
        except ImportError as error:
            errors.append(error)
    raise missing("nixl", errors[0])


def _without_rdma() -> bool:
    only_tcp = set(os.environ.get("UCX_TLS", "all").split(",")) <= {"tcp", "self"}
    return only_tcp or not os.path.exists("/dev/infiniband")


class Nixl(Library):
    poll_s = 0.0  # over TCP, polling is what moves the bytes
    _left_open = 0

    def __init__(self, name: str, host: str, *, serves: bool) -> None:
        if Nixl._left_open >= _MAX_LEFT_OPEN and not serves:
            raise CapacityError(
                f"nixl over TCP has been stopped in mid-read {_MAX_LEFT_OPEN} times, and each "
                "keeps its sockets: restart this process, or use the transport tcp"
            )
        if _without_rdma():  # the wheel's InfiniBand modules crash the process as it exits
            os.environ.setdefault("UCX_MODULES", "^ib,rdmacm")
        self._api = api = _bindings()
        config = api.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = serves, _IDLE_POLL_US
        self._agent = api.nixlAgent(name, config)
        # UCX's own environment variables override this.
        options = {"engine_config": "NET_DEVICES=lo"} if address.names_loopback(host) else {}
        self._agent.createBackend("UCX", options)
        self._loaded: dict[str, tuple[int, set[bytes]]] = {}  # by server: its epoch, and routes
        self._requests: dict[int, str] = {}  # unfinished, with the device that each fills

    def _place(self, device: str) -> tuple[Any, int]:
        kind, _, index = device.partition(":")
        if kind not in ("cpu", "cuda"):
            raise InvalidRequestError(f"nixl reaches host and CUDA memory, not {device!r:.80}")
        return self._api.DRAM_SEG if kind == "cpu" else self._api.VRAM_SEG, int(index or 0)

    def _listed(self, regions: Sequence[Registration]) -> Any:
        kind, index = self._place(regions[0].device)
        return self._api.nixlRegDList(kind, [(r.address, r.nbytes, index, "") for r in regions])

    def register(self, region: Registration) -> None:
        self._agent.registerMem(self._listed([region]), [])

    def deregister(self, region: Registration) -> None:
        self._agent.deregisterMem(self._listed([region]), [])

    def describe(self, regions: Sequence[Registration]) -> bytes:
        return bytes(self._agent.getLocalPartialMD(self._listed(regions), True, []))

    def connect(self, ticket: Ticket) -> bool:
        # NIXL cannot drop one region of a peer's, and refuses a new key for an old address.
        if ticket.server in self._loaded and self._loaded[ticket.server][0] != ticket.epoch:
            self.forget(ticket.server)
        known = self._loaded.get(ticket.server, (ticket.epoch, set()))
        if ticket.route not in known[1]:
            self._agent.loadRemoteMD(ticket.route)
            known[1].add(ticket.route)
            self._loaded[ticket.server] = known
        return True

    def forget(self, server: str) -> None:
        if self._loaded.pop(server, None):
            self._agent.invalidateRemoteMD(server)

    def _runs(self, starts: Ints, lengths: Ints, device: str) -> Any:
        kind, index = self._place(device)
        rows = np.empty((len(starts), 3), np.uint64)
        rows[:, 0], rows[:, 1], rows[:, 2] = starts, lengths, index
        return self._api.nixlXferDList(kind, rows)

    def start(self, ticket: Ticket, runs: Ints, device: str) -> int:
        theirs = self._runs(runs[:, 0], runs[:, 2], ticket.device)
        ours = self._runs(runs[:, 1], runs[:, 2], device)
        read = self._api.NIXL_READ
        request: int = self._agent.createXferReq(read, ours, theirs, ticket.server, "", [])
        self._agent.postXferReq(request, "")
        self._requests[request] = device
        return request

    def poll(self, read: int) -> Status:
        device = self._requests.pop(read)  # first, as most failures raise
        status = self._agent.getXferStatus(read)
        if status == self._api.NIXL_IN_PROG:
            self._requests[read] = device
            return Status.running
        if status != self._api.NIXL_SUCCESS:
            return Status.lost
        self._agent.releaseXferReq(read)
        return Status.done

    def close(self) -> None:
        try:
            if set(self._requests.values()) == {"cpu"} and _without_rdma():
                # UCX aborts a server whose reader hangs up with replies due. Here bytes land only
                # while the agent is polled, so it is left open, and never touched again.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._agent))
                Nixl._left_open += 1
                return
            for request in self._requests:
                self._agent.releaseXferReq(request)
        finally:
            del self._agent  # the last reference: UCX's worker and connections end here
