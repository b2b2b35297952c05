"""The source's end: it tells a peer of each cache as it comes, and takes it back before it goes."""

import contextlib
import functools
import itertools
import math
import queue
import secrets
import socket
import threading
import time

from kvlink.cache.memory import Memory, Storage
from kvlink.cache.memory.host import Segment
from kvlink.errors import KVLinkError
from kvlink.runtime.channel import Channel
from kvlink.transport.copy import trial
from kvlink.transport.shm import mapping_of
from kvlink.wire import ipc
from kvlink.wire.codec import encode

_ids = itertools.count(1)


class Probe:
    """Known bytes on a device, by which a peer tries its way there."""

    def __init__(self, device: str) -> None:
        from kvlink.cache.memory.device import DeviceBuffer  # which imports torch

        self.content = secrets.token_bytes(trial.NBYTES)
        self.memory = DeviceBuffer(trial.NBYTES, device, "a trial")
        self.memory.write(self.content)


class Exportable:
    """An allocation with the caches in it, or one registered cache. It keeps their bytes alive."""

    def __init__(self, memory: Memory, probe: Probe | None) -> None:
        self.id, self.memory, self._probe = next(_ids), memory, probe
        self.users: set[Memory] = set()  # none: it is to be withdrawn

    @functools.cached_property
    def export(self) -> ipc.Export:
        """Made once, when the first peer is there to map it."""
        memory, probe = self.memory, self._probe
        if isinstance(memory.allocation, Segment):
            return ipc.Export(self.id, "cpu", segment=mapping_of(memory.allocation))
        from kvlink.cache.memory.device import accelerator

        assert probe is not None
        device = accelerator(memory.device)

        def shared(storage: Storage) -> ipc.Shared:
            return ipc.Shared(storage.address, storage.nbytes, device.export(storage))

        try:
            with device.queueing("an export"):
                storages = tuple(map(shared, memory.storages()))
                tried = shared(probe.memory.storages()[0])
        except (RuntimeError, KVLinkError) as error:
            return ipc.Export(self.id, memory.device, why=f"{error!s:.300}")
        content = probe.memory.bases.item() - tried.address, probe.content
        return ipc.Export(self.id, memory.device, device.uuid, storages, tried, *content)


class Exporter:
    """One importer's connection. `run` is its thread, so that no call waits on a frozen peer."""

    def __init__(self, channel: Channel, lock: threading.Lock, present: list[Exportable]) -> None:
        """`lock` guards every exportable's users, and is held now."""
        self._channel, self._lock = channel, lock
        self._work = queue.SimpleQueue[Exportable | ipc.UpToDate | threading.Event | None]()
        for exportable in sorted(present, key=lambda each: each.memory.on_host):
            self._work.put(exportable)
        self._work.put(ipc.UpToDate())
        self.told: dict[Exportable, str | None] = {}  # why not; "": mapped; None: no answer yet
        self.stopped_at, self._ended = math.inf, False

    def update(self, exportable: Exportable) -> threading.Event:
        """Set once the peer has mapped or unmapped it, as its users say. The lock is held."""
        done = threading.Event()
        if self._ended:
            done.set()
        self._work.put(exportable)
        self._work.put(done)
        return done

    def stop(self) -> None:
        """The link has gone. What the peer has mapped stays alive until it has let go."""
        self.stopped_at = min(self.stopped_at, time.monotonic())
        self._work.put(None)

    def abandon(self) -> None:
        self.stop()
        with contextlib.suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)

    def run(self) -> None:
        work = None
        try:
            with contextlib.suppress(KVLinkError):
                while work := self._work.get():
                    self._do(work)
                    work = None  # which may be the last reference to a cache
        finally:
            with contextlib.suppress(OSError):
                self._channel.socket.shutdown(socket.SHUT_WR)
            self._channel.await_close()  # an importer unmaps before it closes, or has died
            with self._lock:
                self._ended = True
                for exportable in list(self.told):
                    self._drop(exportable)
            while not self._work.empty():
                if isinstance(work := self._work.get(), threading.Event):
                    work.set()

    def _do(self, work: Exportable | ipc.UpToDate | threading.Event) -> None:
        if isinstance(work, threading.Event):
            work.set()
        elif isinstance(work, ipc.UpToDate):
            self._ask(work)
        else:
            with self._lock:
                wanted, told = bool(work.users), work in self.told
                if wanted and not told:
                    self.told[work] = None
                    if allocation := work.memory.allocation:
                        allocation.mappers.add((self, work))
            if wanted and not told:
                self.told[work] = self._ask(work.export)
            elif told and not wanted:
                self._ask(ipc.Withdraw(work.id))
                with self._lock:
                    self._drop(work)

    def _drop(self, exportable: Exportable) -> None:
        del self.told[exportable]
        if allocation := exportable.memory.allocation:
            allocation.mappers.remove((self, exportable))

    def _ask(self, request: ipc.Export | ipc.Withdraw | ipc.UpToDate) -> str:
        self._channel.send(encode(request))
        return ipc.decode_answer(self._channel.receive(ipc.MAX_BYTES)).why
