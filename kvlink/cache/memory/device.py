"""Memory in torch tensors, on an accelerator above all. This module imports torch."""

import functools
import importlib
import itertools
from typing import Any

import numpy as np
import torch

from kvlink.cache.memory import sharing
from kvlink.cache.memory.accelerator import Accelerator
from kvlink.cache.memory.base import Allocation, Memory, Own, Storage
from kvlink.cache.memory.cuda import Cuda
from kvlink.cache.memory.npu import Npu
from kvlink.cache.memory.sharing import attach as attach
from kvlink.errors import InvalidRequestError
from kvlink.types import Ints


@functools.cache
def accelerator(name: str) -> Accelerator:
    """Of a device's full name. This opens no context."""
    kinds = {"npu": Npu} if torch.version.hip else {"npu": Npu, "cuda": Cuda}
    kind: type[Accelerator] = kinds.get(name.partition(":")[0], Accelerator)
    return kind(name)


def resolve(device: Any, uuid: str = "") -> str:
    """The full name of a device that this process can use. Without an index, the current one.

    With a `uuid`, the name is another process's, and only its type counts.
    """
    if str(device).partition(":")[0] == "npu" and not hasattr(torch, "npu"):
        try:
            importlib.import_module("torch_npu")
        except ImportError as error:
            raise InvalidRequestError(
                f"device {device!r:.80} needs the npu extra and CANN: {error}"
            ) from None
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        raise InvalidRequestError(f"{device!r:.80} is not a device that torch knows") from None
    if parsed.type == "cpu":
        return "cpu"
    found = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if found and found.type == parsed.type else 0
    index: int | None = parsed.index
    if uuid:
        for each in sorted(range(count), key=lambda each: each != index):
            if accelerator(name := f"{parsed.type}:{each}").uuid == uuid:
                return name
        raise InvalidRequestError(
            f"the client's {parsed} ({uuid:.80}) is not among the daemon's {count} of that type"
        )
    if (index or 0) >= count:
        raise InvalidRequestError(
            f"there is no device {parsed}: torch finds {count} accelerators of that type"
        )
    return f"{parsed.type}:{torch.accelerator.current_device_index() if index is None else index}"


def origin(tensor: torch.Tensor) -> int:
    """Where a tensor's storage starts."""
    return tensor.untyped_storage().data_ptr()


class TensorMemory(Memory):
    """The engine's own tensors. We keep their storages, even if it points its tensors away."""

    def __init__(self, layers: list[list[torch.Tensor]], device: str = "cpu") -> None:
        tensors, self.device = list(itertools.chain(*layers)), device
        for tensor in () if self.on_host else tensors:
            accelerator(device).require_plain(tensor)
        self._bases = np.array([[tensor.data_ptr() for tensor in layer] for layer in layers])
        self._storages = {origin(tensor): tensor.untyped_storage() for tensor in tensors}

    @property
    def bases(self) -> Ints:
        return self._bases

    def storages(self) -> list[Storage]:
        return [Storage(at, storage.nbytes(), storage) for at, storage in self._storages.items()]

    def require_unmoved(self) -> None:
        if [storage.data_ptr() for storage in self._storages.values()] != list(self._storages):
            raise InvalidRequestError(
                "a registered tensor's memory has moved (resize_ and share_memory_ do that): "
                "register it again"
            )


class DeviceBuffer(Own):
    """On a device, at an address that a fabric can register."""

    def __init__(self, nbytes: int, device: str, what: str) -> None:
        self._accelerator = ours = accelerator(device)
        with ours.queueing(what) as stream:
            whole = torch.empty(nbytes + ours.alignment, dtype=torch.uint8, device=device)
            ours.finish(stream)  # with whatever had this memory before
        self.tensor = whole[-whole.data_ptr() % ours.alignment :][:nbytes]
        storage = Storage(origin(whole), len(whole), whole)
        super().__init__(np.array([[self.tensor.data_ptr()]]), device, [storage])

    def write(self, content: bytes) -> None:
        with self._accelerator.queueing("a trial") as stream:
            self.tensor.copy_(torch.frombuffer(bytearray(content), dtype=torch.uint8))
            self._accelerator.finish(stream)

    def read(self) -> bytes:
        with self._accelerator.queueing("a trial"):
            return self.tensor.cpu().numpy().tobytes()


class DeviceAllocation(Allocation):
    """Zeroed bytes, ready for any stream. It blocks, and changes the thread's current device."""

    def __init__(self, nbytes: int, device: str, *, shared: bool) -> None:
        """`shared`: a client in another process will map it."""
        super().__init__(nbytes)
        self.device, self._accelerator = device, accelerator(device)
        with self._accelerator.queueing(f"{nbytes} bytes") as stream:
            if shared:
                self._accelerator.module.ipc_collect()  # what clients have since let go of
            self.whole = torch.zeros(nbytes, dtype=torch.uint8, device=device)
            self._accelerator.finish(stream)
            self.exported = sharing.export(self.whole) if shared else None

    def memory(self, offsets: Ints) -> Memory:
        return _AllocatedMemory(self, offsets)

    def require_returnable(self) -> None:
        if self.exported is not None:
            raise InvalidRequestError(
                f"the cache is on {self.device} and mapped by another process, so its memory "
                "cannot be given back: free it, or embed the daemon with kvlink.start()"
            )

    def give_back(self) -> None:
        self.require_unmapped()
        self._accelerator.enter()
        self.whole.untyped_storage().resize_(0)
        self._accelerator.module.empty_cache()

    def take_back(self) -> None:
        with self._accelerator.queueing(f"{self.nbytes} bytes") as stream:
            if not (storage := self.whole.untyped_storage()).nbytes():
                storage.resize_(self.nbytes)
            self.whole.zero_()
            self._accelerator.finish(stream)
        adopt(self.whole)


class _AllocatedMemory(Memory):
    allocation: DeviceAllocation

    def __init__(self, allocation: DeviceAllocation, offsets: Ints) -> None:
        self.allocation, self.device, self._offsets = allocation, allocation.device, offsets

    @property
    def bases(self) -> Ints:
        return self._offsets + origin(self.allocation.whole)

    def storages(self) -> list[Storage]:
        whole = self.allocation.whole
        return [Storage(origin(whole), len(whole), whole)]


def adopt(whole: torch.Tensor) -> torch.Tensor:
    """Keep an allocation from being reused while the caller's stream still has work on it."""
    ours = accelerator(str(whole.device))
    with ours.visit():
        whole.record_stream(ours.module.current_stream(ours.index))
    return whole
