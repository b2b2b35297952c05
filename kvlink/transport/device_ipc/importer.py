"""The receiver's end: it maps what a peer exports, under its own device, and reads it."""

import contextlib
import os
import socket
import threading
from typing import TYPE_CHECKING

import numpy as np

from kvlink.cache.memory import Addresses, Storage, holders
from kvlink.cache.memory.host import ArrayMemory
from kvlink.cache.runs import Runs
from kvlink.errors import KVLinkError, LinkError, printable
from kvlink.runtime.channel import Channel
from kvlink.transport import offers
from kvlink.transport.base import CancelCheck
from kvlink.transport.copy import trial
from kvlink.transport.copy.staging import Staging
from kvlink.transport.shm import map_segment
from kvlink.wire import ipc
from kvlink.wire.codec import encode
from kvlink.wire.peer import Offer

if TYPE_CHECKING:
    from kvlink.cache.memory.accelerator import Accelerator


class _Import:
    def __init__(self, export: ipc.Export) -> None:
        self.export, self.readers = export, 0
        segment = export.segment
        shared = [segment] if segment else export.storages
        self.theirs = [Storage(each.address, each.nbytes, None) for each in shared]
        self.ours: dict[str, list[Storage]] = {}  # by the device that it is mapped under
        self.whys: dict[str, str] = {}  # by each device that it cannot be
        self.closing = contextlib.ExitStack()


class Importer:
    """One exporter's connection. `run` is its thread."""

    def __init__(self, channel: Channel, pid: int, staging: Staging) -> None:
        self._channel, self._pid, self._staging = channel, pid, staging
        self._changed = threading.Condition()  # of the imports and their readers
        self._mapping = threading.Lock()
        self._imports: dict[int, _Import] = {}
        self._proved: set[tuple[str, str]] = set()  # the peer's device, and ours
        self.refused: dict[int, str] = {}  # why, for each of the peer's device caches
        self.up_to_date, self.ended = threading.Event(), threading.Event()

    def stop(self) -> None:
        """Only our half closes: the peer takes our hang-up to mean that we have let go."""
        with contextlib.suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RD)

    def run(self) -> None:
        try:
            with contextlib.suppress(KVLinkError):
                while True:
                    why = self._do(ipc.decode_request(self._channel.receive(ipc.MAX_BYTES)))
                    self._channel.send(encode(ipc.Answer(why)))
        finally:
            with contextlib.ExitStack() as each:
                for last in (self.ended.set, self.up_to_date.set, self._channel.close):
                    each.callback(last)
                for id in self._imports:
                    each.callback(self._unmap, id)

    def _do(self, request: ipc.Export | ipc.Withdraw | ipc.UpToDate) -> str:
        if isinstance(request, ipc.UpToDate):
            self.up_to_date.set()
        elif isinstance(request, ipc.Withdraw):
            self._unmap(request.id)
        elif why := request.why or self._import(request):
            if request.segment is None:
                self.refused[request.id] = printable(why)
            return why
        return ""

    def _import(self, export: ipc.Export) -> str:
        """Under one device now, the same one if we have it. Others map it when they first read."""
        imported, devices = _Import(export), self._staging.devices.values()
        for device in sorted(devices, key=lambda device: device.uuid != export.uuid):
            if self._map(imported, device):
                with self._changed:
                    self._imports[export.id] = imported
                return ""
        return "; ".join(imported.whys.values()) or "no device is open"

    def _map(self, imported: _Import, device: "Accelerator") -> bool:
        def untried() -> bool:
            return device.name not in imported.ours and device.name not in imported.whys

        # Pinning a large cache holds the lock for seconds, which reads of others must not wait out.
        with self._mapping if untried() else contextlib.nullcontext():
            if untried():
                try:
                    with contextlib.ExitStack() as closing:
                        storages = self._open(imported.export, device, closing)
                        imported.closing.enter_context(closing.pop_all())
                    imported.ours = imported.ours | {device.name: storages}
                except Exception as error:  # each backend has its own kinds
                    imported.whys[device.name] = f"{device.name} cannot map it: {error!s:.300}"
        return device.name in imported.ours

    def _open(
        self, export: ipc.Export, device: "Accelerator", closing: contextlib.ExitStack
    ) -> list[Storage]:
        if export.segment is not None:
            mapped = map_segment(self._pid, export.segment)
            device.enter()
            if not device.pin(mapped.address, mapped.nbytes, writable=False):
                raise RuntimeError("the memory cannot be pinned")
            closing.callback(lambda: device.unpin(mapped.address))
            closing.callback(device.enter)
            return [Storage(mapped.address, mapped.nbytes, mapped)]
        if (export.device, device.name) not in self._proved:
            self._prove(export, device)
            self._proved.add((export.device, device.name))
        return [self._open_one(export, shared, device, closing) for shared in export.storages]

    def _open_one(
        self,
        export: ipc.Export,
        shared: ipc.Shared,
        device: "Accelerator",
        closing: contextlib.ExitStack,
    ) -> Storage:
        if self._pid == os.getpid():  # two daemons in one process, which need no mapping
            if export.device != device.name:
                raise RuntimeError(f"it lies on {export.device} of this same process")
            return Storage(shared.address, shared.nbytes, None)
        with device.queueing("a mapping"):
            opened = device.open(shared.handle)

        @closing.callback
        def close() -> None:
            with device.queueing("a mapping"):
                opened.close()

        return Storage(opened.address, shared.nbytes, None)

    def _prove(self, export: ipc.Export, device: "Accelerator") -> None:
        """Read the peer's probe just as its caches will be read."""
        probe, found = export.probe, ArrayMemory(np.zeros(trial.NBYTES, np.uint8))
        if probe is None or export.probe_offset + trial.NBYTES > probe.nbytes:
            raise RuntimeError("the peer shows no probe")
        wanted = trial.expected(export.content, found.read(), 256)
        with contextlib.ExitStack() as closing:
            storage = self._open_one(export, probe, device, closing)
            bases = np.array([[storage.address + export.probe_offset]])
            source = trial.runs(Addresses(bases, device.name, [storage]), 256, trial.READ)
            self._staging.copy(source, trial.runs(found, 256, trial.WRITTEN), lambda: None)
        if found.read() != wanted:
            raise RuntimeError("a trial moved wrong bytes")

    def _unmap(self, id: int) -> None:
        self.refused.pop(id, None)
        with self._changed:
            if (imported := self._imports.pop(id, None)) is None:
                return
            self._changed.wait_for(lambda: not imported.readers)  # of transfers that were given up
        imported.closing.close()

    def read(self, offer: Offer, target: Runs, check: CancelCheck) -> None:
        with self._changed:
            if (imported := self._imports.get(int.from_bytes(offer.handle, "little"))) is None:
                raise LinkError("the peer has withdrawn the memory that it offered")
            imported.readers += 1
        try:
            self._read(imported, offer, target, check)
        finally:
            with self._changed:
                imported.readers -= 1
                self._changed.notify_all()

    def _read(self, imported: _Import, offer: Offer, target: Runs, check: CancelCheck) -> None:
        export, devices, name = imported.export, self._staging.devices, target.memory.device
        if export.segment or target.memory.on_host or not self._map(imported, devices[name]):
            name = next(iter(imported.ours))
        source, ours = offers.offered_runs(offer, target), imported.ours[name]
        which = holders(imported.theirs, source.bases)
        starts, sizes, mapped = np.array(
            [(*there[:2], here.address) for there, here in zip(imported.theirs, ours, strict=True)]
        ).T[:, which]
        bases = mapped + offers.offsets_within(offer, source, starts, sizes)
        memory = Addresses(bases, "cpu" if export.segment else name, ours, bool(export.segment))
        far = devices[name].uuid != export.uuid
        self._staging.copy(source._replace(memory=memory), target, check, far=far)
