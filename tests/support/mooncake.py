"""A stand-in for Mooncake's engine, which reaches only this process and opens no port.

It has the rules of the builds for RDMA and for Ascend, which cannot run here.
"""

import ctypes
import itertools
import sys
import types

from kvlink.transport import shm
from kvlink.transport.base import UnprovenError
from kvlink.transport.fabrics import mooncake


def install(monkeypatch, device=lambda: None, ascend=False):
    """Also parts the daemons, as hosts are. `device` gives a thread's current one."""
    engines, ports = {}, itertools.count(1)
    seen = types.SimpleNamespace(reads=[], registered=[], refused=set(), before_read=lambda: 0)

    class TransferEngine:
        def initialize(self, host, metadata, protocol, name):
            self.port, self.device, self.regions = next(ports), device(), {}
            engines[f"{host}:{self.port}"] = self.regions
            return 0

        def get_rpc_port(self):
            return self.port

        def batch_register_memory(self, addresses, sizes, place):
            ((address, nbytes),) = zip(addresses, sizes, strict=True)
            if place != "*":
                assert place.endswith(f":{device()}")
                assert not ascend or (self.device == device() and address % (2 << 20) == 0)
            if place in seen.refused:
                return -1
            self.regions[address] = nbytes, place
            seen.registered.append(place)
            return 0

        def batch_unregister_memory(self, addresses):
            del self.regions[addresses[0]]
            return 0

        def batch_transfer_async_read(self, route, ours, theirs, sizes):
            if seen.before_read():
                return 0
            places = _place(engines[route], *theirs, *sizes), _place(self.regions, *ours, *sizes)
            seen.reads.append((*places, *sizes))
            ctypes.memmove(*ours, *theirs, *sizes)
            return 1

        def transfer_check_status(self, batch):
            return 1

    def apart(*_):
        raise UnprovenError("the peer is on another host")

    module = types.SimpleNamespace(TransferEngine=TransferEngine, SUPPORT_CUDA=not ascend)
    monkeypatch.setitem(sys.modules, "mooncake.engine", module)
    monkeypatch.setattr(mooncake, "has_rdma", lambda: True)
    monkeypatch.setattr(mooncake, "_built_for_ascend", lambda: ascend)
    monkeypatch.delenv("MC_FORCE_TCP", raising=False)
    monkeypatch.setattr(shm.LocalPath, "card", apart)
    return seen


def _place(regions, address, nbytes):
    (place,) = (p for at, (size, p) in regions.copy().items() if 0 <= address - at <= size - nbytes)
    return place
