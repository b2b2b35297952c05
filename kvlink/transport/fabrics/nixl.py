"""NIXL, over UCX.

Releasing a request does not stop it, and one that has failed may have parts that still run.
"""

import ctypes
import importlib.util
import os
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kvlink import address
from kvlink.errors import CapacityError, InvalidRequestError
from kvlink.transport.fabrics.library import Library, Registration, Status, has_rdma, missing
from kvlink.types import Ints
from kvlink.wire.peer import Ticket

_EXTRAS_BUILD = "12"  # the CUDA of the build that the nixl extra installs
_MAX_LEFT_OPEN = 256
_IDLE_POLL_US = 10_000  # events wake the progress thread sooner
_PCI = Path("/sys/bus/pci/devices")
_CUDA_TLS = {"cuda", "cuda_copy", "cuda_ipc", "gdr_copy"}
_HOST_TLS = {"tcp", "self", "sm", "shm", "mm", "posix", "sysv", "cma"}  # in which no card writes


def _torch_cuda() -> str | None:
    """The version that torch was built for, without importing torch."""
    spec = importlib.util.find_spec("torch")
    version = (
        spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    )
    return version["cuda"] if version else None


def _bindings() -> Any:
    """Beneath `nixl_agent`, whose progress thread always spins. The build must match torch's."""
    cuda, errors = _torch_cuda(), []
    for major in [cuda.partition(".")[0]] if cuda else ("13", _EXTRAS_BUILD):
        try:
            return importlib.import_module(f"nixl_cu{major}._bindings")
        except ImportError as error:
            errors.append(error)
    if major != _EXTRAS_BUILD:
        raise InvalidRequestError(
            f"transport 'nixl' needs the build for torch's CUDA {cuda} "
            f"(pip install nixl-cu{major}): {errors[-1]}"
        )
    raise missing("nixl", errors[-1])


def _transports() -> set[str]:
    return set(os.environ.get("UCX_TLS", "all").replace(" ", "").split(","))


def _without_rdma() -> bool:
    return _transports() <= _HOST_TLS | _CUDA_TLS or not has_rdma()


def _has_nvidia_gpu() -> bool:
    """As NIXL looks for one."""
    return any(
        (device / "vendor").read_text().startswith("0x10de")
        and (device / "class").read_text().startswith(("0x0300", "0x0302"))
        for device in _PCI.glob("*")
    )


def _allow_cuda() -> None:
    """On a host with a GPU, NIXL refuses a list of transports that leaves it out."""
    names = os.environ.get("UCX_TLS", "all")
    listed = not names.strip().startswith("^") and not _transports() & {"all", "cuda", "cuda_copy"}
    if listed and _has_nvidia_gpu():
        os.environ["UCX_TLS"] = f"{names},cuda_copy"


class Nixl(Library):
    poll_s = 0.0  # over TCP, polling is what moves the bytes
    _left_open = 0

    def __init__(self, name: str, host: str, device: str, *, serves: bool) -> None:
        if Nixl._left_open >= _MAX_LEFT_OPEN and not serves:
            raise CapacityError(
                f"nixl over TCP has been stopped in mid-read {_MAX_LEFT_OPEN} times, and each "
                "keeps its sockets: restart this process, or use the transport tcp"
            )
        if _without_rdma():  # the wheel's InfiniBand modules crash the process as it exits
            os.environ.setdefault("UCX_MODULES", "^ib,rdmacm")
        _allow_cuda()
        self._api = api = _bindings()
        config = api.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = serves, _IDLE_POLL_US
        self._agent = api.nixlAgent(name, config)
        # UCX's own environment variables override this.
        options = {"engine_config": "NET_DEVICES=lo"} if address.names_loopback(host) else {}
        self._agent.createBackend("UCX", options)
        self._loaded: dict[str, tuple[int, set[bytes]]] = {}  # by server: its epoch, and routes
        self._requests: set[int] = set()  # unfinished

    def reaches(self, device: str) -> bool:
        """Over TCP, only a read into host memory can be stopped safely: see `close`."""
        return device == "cpu" or (device.startswith("cuda") and not _without_rdma())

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
        self._requests.add(request)
        return request

    def poll(self, read: int) -> Status:
        self._requests.remove(read)  # first, as most failures raise
        status = self._agent.getXferStatus(read)
        if status == self._api.NIXL_IN_PROG:
            self._requests.add(read)
            return Status.running
        if status != self._api.NIXL_SUCCESS:
            return Status.lost
        self._agent.releaseXferReq(read)
        return Status.done

    def close(self) -> None:
        try:
            if self._requests and _without_rdma():
                # UCX aborts a server whose reader hangs up with replies due. Here bytes land only
                # while the agent is polled, so it is left open, and never touched again.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._agent))
                Nixl._left_open += 1
                return
            for request in self._requests:
                self._agent.releaseXferReq(request)
        finally:
            del self._agent  # the last reference: UCX's worker and connections end here
