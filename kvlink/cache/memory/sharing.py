"""torch's own way to share device memory between processes. This module imports torch."""

import contextlib
import importlib
import os
from collections.abc import Iterator

import torch
from torch.multiprocessing import reductions

from kvlink.cache.memory.accelerator import room_for
from kvlink.errors import InvalidRequestError
from kvlink.wire.control import Exported

_REBUILDERS = {
    "cuda": ("torch.multiprocessing.reductions", "rebuild_cuda_tensor"),
    "npu": ("torch_npu.multiprocessing.reductions", "rebuild_npu_tensor"),
}
_HEADER_BYTES = 64  # of a file of torch's RefcountedMapAllocator


def export(whole: torch.Tensor) -> Exported:
    """What one other process needs to map an allocation. torch keeps it until that one lets go."""
    with _explained(whole.device):
        rebuild, arguments = reductions.reduce_tensor(whole)  # type: ignore[no-untyped-call]
        if (rebuild.__module__, rebuild.__name__) != _REBUILDERS.get(whole.device.type):
            raise RuntimeError("torch has no IPC for it")
    return Exported(*arguments[7:10], *arguments[11:])


def attach(exported: Exported, device: str) -> torch.Tensor:
    """Another process's allocation."""
    parsed = torch.device(device)
    with _explained(parsed):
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


class Counter:
    """The word in shared memory by which torch knows that an export is still mapped.

    torch's own call subtracts one, which is wrong if the other process already has. So we write 0.
    """

    def __init__(self, exported: Exported) -> None:
        """Before any other process has seen `exported`."""
        self._path = b"/dev/shm/" + exported.ref_counter_handle.lstrip(b"/")
        self._at = _HEADER_BYTES + 8 * exported.ref_counter_offset
        self._found = False
        self._found = self.held()  # if not, torch keeps it elsewhere, and we write nothing

    def held(self) -> bool:
        try:
            with open(self._path, "rb", 0) as file:
                return os.pread(file.fileno(), 8, self._at) == (1).to_bytes(8, "little")
        except OSError as error:
            return self._found and not isinstance(error, FileNotFoundError)

    def release(self) -> None:
        if self._found:
            with contextlib.suppress(FileNotFoundError), open(self._path, "r+b", 0) as file:
                os.pwrite(file.fileno(), bytes(8), self._at)


@contextlib.contextmanager
def _explained(device: torch.device) -> Iterator[None]:
    try:
        with room_for(f"a mapping on {device}"):
            yield
    except (RuntimeError, TypeError) as error:
        raise InvalidRequestError(
            f"memory on {device} cannot be shared between processes ({error!s:.300}): "
            "embed the daemon with kvlink.start()"
        ) from None
