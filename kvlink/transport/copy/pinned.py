"""A daemon's slots once it has a device, and the host memory that it pins. It imports torch.

Everything is taken, compiled and tried when a device is opened, and nothing inside a transfer.
"""

import contextlib
import itertools
import logging
import secrets

import numpy as np
import torch

from kvlink.cache.memory import Memory, Own
from kvlink.cache.memory.accelerator import Accelerator
from kvlink.cache.memory.device import DeviceBuffer, accelerator
from kvlink.cache.memory.host import ArrayMemory, Segment
from kvlink.errors import CapacityError, InvalidRequestError
from kvlink.transport.copy import trial
from kvlink.transport.copy.device import Kernel, Lane, Upload
from kvlink.transport.copy.slot import Pool, Slot

log = logging.getLogger("kvlink")

SLOTS = 13  # each has two chunks and an eighth, so they take under 28 of the limit's 32
_LEAST_CHUNK_BYTES = 512 << 10  # to which scratch shrinks on a full device


class Pinned:
    def __init__(self, first: str, chunk_bytes: int) -> None:
        self._first, self._chunk_bytes = accelerator(first), chunk_bytes
        self.devices: dict[str, Accelerator] = {}
        self.scratch: dict[str, Memory] = {}
        self._users: dict[Segment, set[Memory]] = {}
        share = 2 * chunk_bytes + chunk_bytes // 8
        self.nbytes = SLOTS * share
        self.memory = self._host_buffer(self.nbytes + -self.nbytes % trial.NBYTES)
        shares = self.memory.array[: self.nbytes].reshape(SLOTS, -1)
        self._slots = [Slot(each[: 2 * chunk_bytes], self.memory) for each in shares]
        self._uploads = [Upload(each[2 * chunk_bytes :].view(np.int64)) for each in shares]
        self.pool = Pool(SLOTS, share, list(self._slots).pop)

    def _host_buffer(self, nbytes: int) -> ArrayMemory:
        """A segment if that can be pinned, since a peer can map it."""
        segment = Segment(f"kvlink-staging-{secrets.token_hex(8)}", nbytes)
        segment.mapped.keep_from_forks()
        memory: ArrayMemory = segment.memory()
        self.pin(memory)
        if not memory.pinned:
            with self._first.queueing("pinned staging buffers"):
                pinned = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
            self.pin(memory := ArrayMemory(pinned.numpy()))
        return memory

    def open(self, name: str) -> None:
        device, memory = accelerator(name), self._scratch(name)
        if why := self._tried(name, None):
            raise InvalidRequestError(f"kvlink cannot move KV on {name}: {why}")
        kernel = None
        if device.runs_triton:
            try:
                from kvlink.transport.copy.kernel import COMPILED, Launch
            except ImportError as error:
                why = str(error)
            else:
                why = self._tried(name, Launch) if COMPILED else "TRITON_INTERPRET is set"
                kernel = None if why else Launch
            if why:
                log.warning("%s uses torch's kernels, which are slower than ours: %s", name, why)
        for number, (slot, upload) in enumerate(zip(self._slots, self._uploads, strict=True)):
            slot.lanes[name] = Lane(memory, number, SLOTS, upload, kernel)
        self.scratch = self.scratch | {name: memory}  # other threads read these two
        self.devices = self.devices | {name: device}

    def _scratch(self, name: str) -> DeviceBuffer:
        chunk = self._chunk_bytes
        while chunk > _LEAST_CHUNK_BYTES:
            with contextlib.suppress(CapacityError):
                return DeviceBuffer(SLOTS * (chunk + chunk // 8), name, "staging buffers")
            chunk //= 2
        return DeviceBuffer(SLOTS * (chunk + chunk // 8), name, "staging buffers")

    def _tried(self, name: str, kernel: Kernel | None) -> str:
        """Why not, unless blocks of each alignment go every way, and nothing else is written."""
        size = trial.NBYTES
        first, second, scratch = (DeviceBuffer(n, name, "a trial") for n in (size, size, 9 * size))
        plain, pinned = ArrayMemory(np.empty(size, np.uint8)), self._host_buffer(size)
        staged = self._host_buffer(17 * size)
        try:
            slot = Slot(staged.array[: 16 * size], staged)
            upload = Upload(staged.array[16 * size :].view(np.int64))
            slot.lanes[name] = Lane(scratch, 0, 1, upload, kernel)
            ways: list[Own] = [plain, first, second, pinned, first, plain]
            for (source, target), block_bytes in zip(
                itertools.pairwise(ways), (48, 20, 7, 64, 32), strict=True
            ):
                if not trial.copies(slot, source, target, block_bytes):
                    return f"a trial from {source.device} to {target.device} moved wrong bytes"
        except CapacityError:
            raise
        except Exception as error:  # Triton needs a C compiler, and has many kinds of error
            return f"a trial raised {type(error).__name__}: {error!s:.300}"
        finally:
            self.unpin(pinned)
            self.unpin(staged)
        return ""

    def pin(self, memory: Memory) -> None:
        """An engine's own tensors are left as they are: their pages may hold other things too,
        and a device would go on using those pages after the engine had let them go.
        """
        device, segment = self._first, memory.allocation
        device.enter()
        if not isinstance(segment, Segment):
            memory.pinned = all(map(device.is_pinned, memory.storages()))
        elif segment in self._users or device.pin(
            segment.mapped.address, segment.nbytes, writable=True
        ):
            self._users.setdefault(segment, set()).add(memory)
            segment.mappers.add(self)
            memory.pinned = True

    def unpin(self, memory: Memory) -> None:
        memory.pinned, segment = False, memory.allocation
        if isinstance(segment, Segment) and (users := self._users.get(segment)):
            users.discard(memory)
            if not users:
                self._first.enter()
                self._first.unpin(segment.mapped.address)
                del self._users[segment]
                segment.mappers.remove(self)

    def close(self) -> None:
        """No slot is in use. Any thread may call it."""
        for name, device in self.devices.items():
            with device.visit():  # for the end of its events
                for slot, upload in zip(self._slots, self._uploads, strict=True):
                    upload.sent = None
                    del slot.lanes[name]
        self.devices, self.scratch = {}, {}
        with self._first.visit():
            for memory in list(itertools.chain(*self._users.values())):
                self.unpin(memory)
