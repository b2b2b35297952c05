"""Device memory that a client maps comes back when the client exits. This module imports torch.

torch keeps an exported allocation until the other process says that it has let go, which a killed
process never does.
"""

import io
import logging
import os
import select
import threading
import time
import weakref
from typing import NamedTuple

from kvlink.cache.memory.device import DeviceAllocation, accelerator
from kvlink.cache.memory.sharing import Counter
from kvlink.runtime import descriptors

log = logging.getLogger("kvlink")

_LOOK_S = 0.2


class _Mapped(NamedTuple):
    counter: Counter
    device: str
    allocation: "weakref.ref[DeviceAllocation]"


_lock = threading.Lock()
_clients: dict[int, list[_Mapped]] = {}  # by process, while a thread watches it


def after_exit(pid: int, allocation: DeviceAllocation) -> None:
    """Before the client has been told of `allocation`."""
    assert allocation.exported is not None
    mapped = _Mapped(Counter(allocation.exported), allocation.device, weakref.ref(allocation))
    with _lock:
        if pid not in _clients:
            try:
                process = descriptors.own(lambda: io.FileIO(os.pidfd_open(pid)))
                threading.Thread(
                    target=_watch, args=(pid, process), name="kvlink-reclaim", daemon=True
                ).start()
            except ProcessLookupError:
                mapped.counter.release()
                return
            except (OSError, RuntimeError) as error:
                log.warning("if client %d is killed, its device memory will stay: %s", pid, error)
                return
        _clients.setdefault(pid, []).append(mapped)


def _watch(pid: int, process: io.FileIO) -> None:
    with process:
        (poller := select.poll()).register(process, select.POLLIN)
        while True:
            exited = poller.poll(1000 * _LOOK_S)
            with _lock:
                _clients[pid] = left = [each for each in _clients[pid] if each.counter.held()]
                if exited or not left:
                    del _clients[pid]
                    break
    for each in left:
        each.counter.release()
    while any(each.allocation() for each in left):  # its leases outlive a client
        time.sleep(_LOOK_S)
    for device in map(accelerator, {each.device for each in left}):
        device.enter()
        device.module.ipc_collect()
        device.module.empty_cache()
