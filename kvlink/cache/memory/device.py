"""Memory in torch tensors, on an accelerator above all. This module imports torch."""

import contextlib
import functools
import importlib
import itertools
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.multiprocessing import reductions
from torch.utils.weak import WeakIdKeyDictionary

from kvlink.cache.memory.base import Allocation, Memory, Storage
from kvlink.errors import CapacityError, InvalidRequestError, KVLinkError
from kvlink.types import Ints
from kvlink.wire.control import Exported

_NPU_BASE_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW: all others are tiled or padded
_REBUILDERS = {
    "cuda": ("torch.multiprocessing.reductions", "rebuild_cuda_tensor"),
    "npu": ("torch_npu.multiprocessing.reductions", "rebuild_npu_tensor"),
}

_made_up: Any = WeakIdKeyDictionary()
_unused_addresses = itertools.count(1 << 40, 1 << 40)


def resolve(device: Any) -> str:
    """The full name of a device that this process can use. Without an index, the current one."""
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
    if (index or 0) >= count:
        raise InvalidRequestError(
            f"there is no device {parsed}: torch finds {count} accelerators of that type"
        )
    return f"{parsed.type}:{torch.accelerator.current_device_index() if index is None else index}"


@contextlib.contextmanager
def room_for(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Only torch's own allocator raises the class. A driver's refusal comes as text.
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error).lower():
            raise CapacityError(f"no room for {what}: {error!s:.300}") from None
        raise


def wait(event: torch.Event) -> None:
    if not event.query():
        event.synchronize()


def has_address(tensor: torch.Tensor) -> bool:
    """A backend that keeps its tensors behind handles has no addresses."""
    try:
        return tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:
        return False


def origin(tensor: torch.Tensor) -> int:
    """Where a tensor's storage starts. With no address, a number that its views share."""
    if has_address(tensor):
        return tensor.untyped_storage().data_ptr()
    root = tensor if tensor._base is None else tensor._base
    return int(_made_up.setdefault(root, next(_unused_addresses)))


class TensorMemory(Memory):
    """The engine's own tensors. Our views keep their storages, even if it points its own away."""

    def __init__(self, layers: list[list[torch.Tensor]]) -> None:
        self._bases = np.array(
            [[origin(t) + t.storage_offset() * t.element_size() for t in ts] for ts in layers]
        )
        held = [t.untyped_storage() for t in itertools.chain(*layers) if has_address(t)]
        self._storages = {storage.data_ptr(): storage for storage in held}

    @property
    def bases(self) -> Ints:
        return self._bases

    def storages(self) -> list[Storage]:
        return [Storage(at, storage.nbytes(), storage) for at, storage in self._storages.items()]

    def require_unmoved(self) -> None:
        found = map(torch.UntypedStorage.data_ptr, self._storages.values())
        if list(found) != list(self._storages):
            raise InvalidRequestError(
                "a registered tensor's memory has moved (resize_ and share_memory_ do that): "
                "register it again"
            )


class DeviceMemory(Memory):
    """`flats[layer][part]` is a byte view of a tensor's storage, and `offsets` its start there."""

    flats: list[list[torch.Tensor]]
    offsets: Ints


class RegisteredDeviceMemory(TensorMemory, DeviceMemory):
    def __init__(self, layers: list[list[torch.Tensor]], device: str) -> None:
        super().__init__(layers)
        flats: dict[int, torch.Tensor] = {}
        for tensor in itertools.chain(*layers):
            _require_plain(tensor)
            last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
            start, count = origin(tensor), int(tensor.storage_offset()) + last + 1
            if start not in flats or len(flats[start]) < count * tensor.element_size():
                flats[start] = tensor.detach().as_strided((count,), (1,), 0).view(torch.uint8)
        self.device, self.flats = device, [[flats[origin(t)] for t in ts] for ts in layers]
        self.offsets = self.bases - np.array([[origin(t) for t in ts] for ts in layers])


def _require_plain(tensor: torch.Tensor) -> None:
    if tensor.device.type == "npu" and (npu := sys.modules.get("torch_npu")):
        found = npu.get_npu_format(tensor)
        if int(found) not in _NPU_BASE_FORMATS:
            raise InvalidRequestError(
                f"a tensor in NPU format {found} is not laid out by its strides: "
                "cast it to ND with torch_npu.npu_format_cast(tensor, 2)"
            )


_allocating = threading.Lock()


@functools.cache
def _allocating_stream(device: str) -> torch.Stream:
    """torch reuses freed memory only on the stream that it was allocated on."""
    return torch.Stream(device)


class DeviceAllocation(Allocation):
    """Zeroed bytes, ready for any stream. It blocks, and changes the thread's current device."""

    def __init__(self, nbytes: int, device: str, *, shared: bool) -> None:
        """`shared`: a client in another process will map it."""
        self.nbytes, self.device = nbytes, resolve(device)
        with self._on_stream():
            if collect := getattr(torch.get_device_module(device), "ipc_collect", None):
                collect()  # freed caches that clients have since let go of
            self.whole = torch.zeros(nbytes, dtype=torch.uint8, device=self.device)
        self.exported = export(self.whole) if shared else None

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        torch.accelerator.set_device_index(self.device)
        room, stream = room_for(f"{self.nbytes} bytes on {self.device}"), _allocating_stream
        # An entered stream remembers the one before it, so only one thread may be in it.
        with _allocating, room, stream(self.device) as entered:
            yield
            wait(entered.record_event())

    def memory(self, offsets: Ints) -> Memory:
        return _AllocatedDeviceMemory(self, offsets)

    def require_returnable(self) -> None:
        if self.exported is not None:
            raise InvalidRequestError(
                f"the cache is on {self.device} and mapped by another process, so its memory "
                "cannot be given back: free it, or embed the daemon with kvlink.start()"
            )

    def give_back(self) -> None:
        torch.accelerator.set_device_index(self.device)
        self.whole.untyped_storage().resize_(0)
        torch.get_device_module(self.device).empty_cache()

    def take_back(self) -> None:
        with self._on_stream():
            self.whole.untyped_storage().resize_(self.nbytes)
            self.whole.zero_()
        adopt(self.whole)


class _AllocatedDeviceMemory(DeviceMemory):
    allocation: DeviceAllocation

    def __init__(self, allocation: DeviceAllocation, offsets: Ints) -> None:
        self.allocation, self.device, self.offsets = allocation, allocation.device, offsets
        self.flats = [[allocation.whole] * len(layer) for layer in offsets]

    @property
    def bases(self) -> Ints:
        return self.offsets + origin(self.allocation.whole)

    def storages(self) -> list[Storage]:
        whole = self.allocation.whole
        return [Storage(origin(whole), len(whole), whole)] if has_address(whole) else []


def adopt(whole: torch.Tensor) -> torch.Tensor:
    """Keep an allocation from being reused while the caller's stream still has work on it."""
    with contextlib.suppress(NotImplementedError):  # a backend with no streams
        whole.record_stream(torch.accelerator.current_stream(whole.device))
    return whole


def export(whole: torch.Tensor) -> Exported:
    """What one other process needs to map an allocation. torch keeps it until that one lets go."""
    with _sharing(whole.device):
        rebuild, arguments = reductions.reduce_tensor(whole)  # type: ignore[no-untyped-call]
        if (rebuild.__module__, rebuild.__name__) != _REBUILDERS.get(whole.device.type):
            raise RuntimeError("torch has no IPC for it")
    return Exported(*arguments[7:10], *arguments[11:])


def attach(exported: Exported, device: str) -> torch.Tensor:
    """Another process's allocation."""
    parsed = torch.device(device)
    with _sharing(parsed):
        module, name = _REBUILDERS[parsed.type]
        whole: torch.Tensor = getattr(importlib.import_module(module), name)(
            tensor_cls=torch.Tensor,
            tensor_size=(exported.storage_size_bytes,),
            tensor_stride=(1,),
            tensor_offset=0,
            storage_cls=torch.TypedStorage,
            dtype=torch.uint8,
            storage_device=parsed.index,
            requires_grad=False,
            **{field: getattr(exported, field) for field in exported.__struct_fields__},
        )
    return whole


@contextlib.contextmanager
def _sharing(device: torch.device) -> Iterator[None]:
    try:
        with room_for(f"a mapping on {device}"):
            yield
    except KVLinkError:
        raise
    except (RuntimeError, TypeError) as error:
        raise InvalidRequestError(
            f"memory on {device} cannot be shared between processes ({error!s:.300}): "
            "embed the daemon with kvlink.start()"
        ) from None
