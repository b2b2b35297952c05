"""Cache memory on an accelerator, and sharing it between processes. This module imports torch."""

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

from kvlink.cache.memory import Memory
from kvlink.cache.window import Ints
from kvlink.calls import Exported
from kvlink.errors import CapacityError, InvalidRequestError, KVLinkError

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


def registered(layers: list[list[torch.Tensor]], device: str) -> Memory:
    """Each tensor as an offset into a byte view of its storage. Tensors of one storage share it."""
    origins = [[origin(tensor) for tensor in layer] for layer in layers]
    flats: dict[int, torch.Tensor] = {}
    for tensor, start in zip(itertools.chain(*layers), itertools.chain(*origins), strict=True):
        _require_plain(tensor)
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        count = int(tensor.storage_offset()) + last + 1
        if start not in flats or len(flats[start]) < count * tensor.element_size():
            flats[start] = tensor.detach().as_strided((count,), (1,), 0).view(torch.uint8)
    offsets = np.array([[t.storage_offset() * t.element_size() for t in ts] for ts in layers])
    views = [[flats[start] for start in starts] for starts in origins]
    return Memory(offsets + origins, views, device, offsets=offsets)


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


def allocate(nbytes: int, device: str) -> torch.Tensor:
    """Zeroed bytes, ready for any stream. Blocks, and changes the thread's current device."""
    device = resolve(device)
    torch.accelerator.set_device_index(device)
    if collect := getattr(torch.get_device_module(device), "ipc_collect", None):
        collect()  # freed caches that clients have since let go of
    # An entered stream remembers the one before it, so only one thread may be in it.
    with _allocating, room_for(f"{nbytes} bytes on {device}"), _allocating_stream(device) as stream:
        whole = torch.zeros(nbytes, dtype=torch.uint8, device=device)
        wait(stream.record_event())
    return whole


def give_back(whole: torch.Tensor) -> None:
    """Return an allocation to the driver. Its views are unusable until `take_back`. Blocks."""
    torch.accelerator.set_device_index(whole.device)
    whole.untyped_storage().resize_(0)
    torch.get_device_module(whole.device).empty_cache()


def take_back(whole: torch.Tensor) -> None:
    """Zeroed bytes under the same views, perhaps at another address. Blocks."""
    device, nbytes = str(whole.device), len(whole)
    torch.accelerator.set_device_index(device)
    with _allocating, room_for(f"{nbytes} bytes on {device}"), _allocating_stream(device) as stream:
        whole.untyped_storage().resize_(nbytes)
        whole.zero_()
        wait(stream.record_event())
    adopt(whole)


def adopt(whole: torch.Tensor) -> torch.Tensor:
    """Keep an allocation from being reused while the caller's stream still has work on it."""
    with contextlib.suppress(NotImplementedError):  # a backend with no streams
        whole.record_stream(torch.accelerator.current_stream(whole.device))
    return whole


def inside(whole: torch.Tensor, offsets: Ints) -> Memory:
    """Tensors at `offsets` in an allocation."""
    views = [[whole] * len(layer) for layer in offsets]
    return Memory(offsets + origin(whole), views, str(whole.device), offsets=offsets, whole=whole)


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
