"""An NVIDIA GPU. The driver is called where torch has no way, or one that would touch the engine's
tensors and streams. This module imports torch.
"""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import torch

from kvlink.cache.memory.accelerator import Accelerator, Opened
from kvlink.cache.memory.base import Storage


class IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxSetCurrent": (c_void_p,),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuStreamCreateWithPriority": (POINTER(c_void_p), c_uint, c_int),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemHostUnregister": (c_void_p,),
    "cuMemHostGetDevicePointer_v2": (POINTER(c_uint64), c_void_p, c_uint),
    "cuMemGetAddressRange_v2": (POINTER(c_uint64), POINTER(c_size_t), c_uint64),
    "cuIpcGetMemHandle": (POINTER(IpcHandle), c_uint64),
    "cuIpcOpenMemHandle_v2": (POINTER(c_uint64), IpcHandle, c_uint),
    "cuIpcCloseMemHandle": (c_uint64,),
}
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_STREAM_NON_BLOCKING = 1
CU_MEMHOSTREGISTER_PORTABLE, CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_READ_ONLY = 1, 2, 8
CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1

_HIGHEST_PRIORITY = -100  # the driver clamps it
_EXPORT = struct.Struct("<64sQ")  # an allocation's handle, and where the storage starts in it


class DriverError(RuntimeError):
    pass


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("libcuda.so.1")
    for name, arguments in SIGNATURES.items():
        getattr(driver, name).argtypes = arguments
    return driver


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_driver(), name)(*arguments):
        _driver().cuGetErrorName(code, byref(text := c_char_p()))
        raise DriverError(f"{name} gives {text.value.decode() if text.value else code}")


def _swap_capture_mode(mode: int) -> int:
    _call("cuThreadExchangeStreamCaptureMode", byref(swapped := c_int(mode)))
    return swapped.value


class Cuda(Accelerator):
    words = (torch.int64, *Accelerator.words)
    runs_triton = True

    @functools.cached_property
    def _context(self) -> c_void_p:
        """The one that torch uses."""
        _call("cuDeviceGet", byref(device := c_int()), self.index)
        _call("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), device)
        return context

    def enter(self) -> None:
        super().enter()
        _call("cuCtxSetCurrent", self._context)  # torch may do nothing for device 0
        # Or a wait on this thread would ruin a graph that the engine is capturing.
        _swap_capture_mode(CU_STREAM_CAPTURE_MODE_RELAXED)

    @contextlib.contextmanager
    def visit(self) -> Iterator[None]:
        with super().visit():
            _call("cuCtxSetCurrent", self._context)
            before = _swap_capture_mode(CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                yield
            finally:
                _swap_capture_mode(before)

    def _new_stream(self) -> Any:
        """torch's own come from pools, and so may be the engine's too."""
        stream, flags = c_void_p(), CU_STREAM_NON_BLOCKING
        _call("cuStreamCreateWithPriority", byref(stream), flags, _HIGHEST_PRIORITY)
        return self.module.ExternalStream(stream.value, self.index)

    def pin(self, address: int, nbytes: int, *, writable: bool) -> bool:
        flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP
        flags |= 0 if writable else CU_MEMHOSTREGISTER_READ_ONLY
        try:
            _call("cuMemHostRegister_v2", address, nbytes, flags)
        except DriverError:
            return False
        if not (pinned := self.is_pinned(Storage(address, nbytes, None))):
            self.unpin(address)
        return pinned

    def unpin(self, address: int) -> None:
        _call("cuMemHostUnregister", address)

    def is_pinned(self, storage: Storage) -> bool:
        """And at the host's own addresses, which then hold for every GPU."""
        found = c_uint64()
        return all(
            not _driver().cuMemHostGetDevicePointer_v2(byref(found), at, 0) and found.value == at
            for at in (storage.address, storage.address + storage.nbytes - 1)
        )

    def export(self, storage: Storage) -> bytes:
        base, nbytes, handle = c_uint64(), c_size_t(), IpcHandle()
        try:
            _call("cuMemGetAddressRange_v2", byref(base), byref(nbytes), storage.address)
            if storage.address + storage.nbytes > base.value + nbytes.value:
                raise DriverError("a storage spans allocations")
            _call("cuIpcGetMemHandle", byref(handle), base)
        except DriverError as error:
            raise DriverError(
                f"{error}, as it does for expandable_segments and other allocators than cudaMalloc"
            ) from None
        return _EXPORT.pack(bytes(handle), storage.address - base.value)

    def open(self, handle: bytes) -> Opened:
        raw, offset = _EXPORT.unpack(handle)
        base, flags = c_uint64(), CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        _call("cuIpcOpenMemHandle_v2", byref(base), IpcHandle.from_buffer_copy(raw), flags)
        return Opened(base.value + offset, lambda: _call("cuIpcCloseMemHandle", base))
