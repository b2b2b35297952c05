"""An Ascend NPU, through torch_npu. This module imports torch."""

import collections
import os
import re
import sys
import threading
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from kvlink.cache.memory import sharing
from kvlink.cache.memory.accelerator import Accelerator, Opened
from kvlink.cache.memory.base import Storage
from kvlink.errors import InvalidRequestError
from kvlink.wire.control import Exported

_BASE_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW: all others are tiled or padded
_HOST_REG_PINNED = 0x10000000
_NO_COUNTER = b"/kvlink-counts-nothing"  # torch_npu passes over a counter that it cannot open

# torch_npu opens an allocation once in a process, under the device that asks first.
_opening = threading.Lock()
_opened = collections.Counter[tuple[bytes, str]]()


class Npu(Accelerator):
    alignment = 2 << 20  # which HCCS needs
    words = (torch.int8,)

    def _storage(self, address: int, nbytes: int) -> Any:
        """torch's own lacks the fields that torch_npu takes every storage to have."""
        bindings = sys.modules["torch_npu"]._C
        return bindings._construct_storage_from_data_pointer(address, self._device, nbytes)

    def scatter(self, rows: torch.Tensor, index: torch.Tensor, packed: torch.Tensor) -> None:
        """`index_copy_` has a fallback that copies all rows out and back. This has none."""
        sys.modules["torch_npu"].npu_scatter_nd_update_(rows, index.view(-1, 1), packed)

    def require_plain(self, tensor: torch.Tensor) -> None:
        if int(found := sys.modules["torch_npu"].get_npu_format(tensor)) not in _BASE_FORMATS:
            raise InvalidRequestError(
                f"a tensor in NPU format {found} is not laid out by its strides: "
                "cast it to ND with torch_npu.npu_format_cast(tensor, 2)"
            )

    def pin(self, address: int, nbytes: int, *, writable: bool) -> bool:
        linux = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
        try:  # CANN's docs forbid it up to Linux 5.10, and old releases lack the call
            return linux > (5, 10) and not self.module.npurt().npuHostRegister(
                address, nbytes, _HOST_REG_PINNED
            )
        except (AttributeError, RuntimeError):
            return False

    def unpin(self, address: int) -> None:
        if code := self.module.npurt().npuHostUnregister(address):
            raise RuntimeError(f"npuHostUnregister gives {code}")

    def export(self, storage: Storage) -> bytes:
        """Of an alias, which torch_npu may then count and keep as it likes."""
        exported = sharing.export(self.tensor(storage.address, (storage.nbytes,), torch.uint8))
        sharing.Counter(exported).release()
        plain = replace(exported, ref_counter_handle=_NO_COUNTER, event_sync_required=False)
        return msgspec.msgpack.encode(plain)

    def open(self, handle: bytes) -> Opened:
        exported = msgspec.msgpack.decode(handle, type=Exported)
        ours = exported.storage_handle, self.name
        with _opening:
            if any(theirs[0] == ours[0] and theirs != ours for theirs in _opened):
                raise RuntimeError("it is open under another NPU of this process")
            held = [sharing.attach(exported, self.name)]
            _opened[ours] += 1

        def close() -> None:
            with _opening:
                held.clear()
                _opened[ours] -= 1
                if not _opened[ours]:
                    del _opened[ours]

        return Opened(held[0].data_ptr(), close)
