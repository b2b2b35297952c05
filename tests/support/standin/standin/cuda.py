"""The stand-in as CUDA: torch.cuda, the driver's library, and Triton's launch.

A launch is queued on its stream, and then runs under Triton's own interpreter, with each load and
store checked. It runs as one program of wide tiles: test_kernel.py has real grids. The interpreter
would take seconds over a large launch, so there numpy follows the kernel's table in its place.
"""

import ctypes
import importlib.util
import math
import threading
import types
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.multiprocessing import reductions
from torch.utils._pytree import tree_map

from standin import memory, rules, tensors

_ERRORS = {
    1: b"CUDA_ERROR_INVALID_VALUE",
    201: b"CUDA_ERROR_INVALID_CONTEXT",
    217: b"CUDA_ERROR_PEER_ACCESS_UNSUPPORTED",
    999: b"CUDA_ERROR_UNKNOWN",
}
_library, _streams = types.SimpleNamespace(), {}
_opened = {}  # by address


class Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_char * 64),)


def driver(*arguments, context=True):
    """Makes a C function. One that needs a context finds its device's index in `thread`."""

    def make(function):
        def call(*values):
            try:
                if context and rules.thread.context is None:
                    rules.fail(f"{function.__name__} was called with no context")
                if context:
                    rules.touch(rules.thread.context)
                    rules.unsafe(function.__name__)
                return function(*values) or 0
            except Exception as error:
                rules.broken.append(repr(error))
                return 999

        setattr(_library, function.__name__, ctypes.CFUNCTYPE(c_int, *arguments)(call))

    return make


@driver(c_int, POINTER(c_void_p), context=False)
def cuGetErrorName(code, text):
    text[0] = ctypes.cast(c_char_p(_ERRORS[code]), c_void_p)


@driver(POINTER(c_int), c_int, context=False)
def cuDeviceGet(device, ordinal):
    device[0] = ordinal


@driver(POINTER(c_void_p), c_int, context=False)
def cuDevicePrimaryCtxRetain(context, device):
    rules.contexts.add(device)
    context[0] = 100 + device


@driver(c_void_p, context=False)
def cuCtxSetCurrent(context):
    rules.thread.context = context - 100


@driver(POINTER(c_int), context=False)
def cuThreadExchangeStreamCaptureMode(mode):
    mode[0], rules.thread.relaxed = 2 * rules.thread.relaxed, mode[0] == 2


@driver(POINTER(c_void_p), c_uint, c_int)
def cuStreamCreateWithPriority(stream, flags, priority):
    assert priority < 0
    made = rules.Stream(rules.thread.context, shared=flags != 1)  # or it waits for the default one
    stream[0], _streams[id(made)] = id(made), made


@driver(c_void_p, c_size_t, c_uint)
def cuMemHostRegister_v2(address, nbytes, flags):
    assert flags & ~8 == 3
    rules.counts["pin"] += 1
    return int(not memory.pin(address, nbytes, writable=not flags & 8))


@driver(c_void_p)
def cuMemHostUnregister(address):
    memory.unpin(address)


@driver(POINTER(c_uint64), c_void_p, c_uint)
def cuMemHostGetDevicePointer_v2(found, address, flags):
    found[0] = address
    return int(not memory.reachable(None, address, 1))


@driver(POINTER(c_uint64), POINTER(c_size_t), c_uint64)
def cuMemGetAddressRange_v2(base, nbytes, address):
    if (block := memory.block_at(address)) is None:
        return 1
    base[0], nbytes[0] = block.base, memory.OFFSET + block.size
    return 0


@driver(POINTER(Handle), c_uint64)
def cuIpcGetMemHandle(handle, base):
    block = memory.block_at(base)
    assert block.base == base
    handle[0].reserved = block.handle()
    return int("no-ipc" in rules.faults)


@driver(POINTER(c_uint64), Handle, c_uint)
def cuIpcOpenMemHandle_v2(base, handle, flags):
    assert flags == 1
    rules.counts["mapping"] += 1
    try:
        mapping = memory.Mapping(handle.reserved, rules.thread.context, counted=False)
    except RuntimeError:
        return 217
    _opened[mapping.address] = mapping
    base[0] = mapping.address
    return 0


@driver(c_uint64)
def cuIpcCloseMemHandle(base):
    assert _opened.pop(base).index == rules.thread.context


class _Loader(ctypes.CDLL):
    def __new__(cls, name, *args, **kwargs):
        return _library if name == "libcuda.so.1" else super().__new__(cls)


_MOST_INTERPRETED_UNITS = 1 << 14
_interpreting = threading.Lock()  # the interpreter patches the language for the whole process


def _launch_another(kernel, arguments, grid):
    """A kernel that is not kvlink's, and takes tensors."""
    from triton.runtime import interpreter

    assert rules.working_stream(rules.index_of(None)) in rules.defaults
    with _interpreting:
        on_host = [getattr(argument, "host", argument) for argument in arguments]
        interpreter.InterpretedFunction(kernel.fn)[grid](*on_host)


def _by_runs(index, groups, table, layer, start, stop, read_shift, write_shift, unit):
    memory.require_reachable(index, table, 80 * groups)
    words = np.asarray(memory.Bytes(table, 1 << 30)).view(np.int64)
    for at, group, box, run, *lists in words[: 10 * groups].reshape(-1, 10).tolist():
        first, last = (
            end // layer * group + min(max(end % layer - at, 0), group) for end in (start, stop)
        )
        step, sides = math.gcd(run, first, last), []
        if not len(units := np.arange(first, last, step)):
            continue
        which = np.array([units // group, units % group // box, units % box // run])
        for write, shift in enumerate((read_shift, write_shift)):
            found = words[which + np.array(lists[3 * write :][:3])[:, None]].sum(0)
            found += units % run * unit + shift
            memory.require_reachable(index, found, step * unit, write)
            span = memory.Bytes(low := int(found.min()), int(np.ptp(found)) + step * unit)
            sides += sliding_window_view(np.asarray(span), step * unit, writeable=True), found - low
        source, read, target, written = sides
        target[written] = source[read]


def _launch(kernel, *arguments, grid, warmup, num_warps=4):
    from triton.runtime import interpreter

    if not kernel.fn.__module__.startswith("kvlink."):
        _launch_another(kernel, arguments, grid)
        return
    if "no-compiler" in rules.faults:
        raise RuntimeError("Failed to find C compiler")
    stream = rules.working_stream(rules.index_of(None))
    assert rules.thread.context == stream.index and min(grid) > 0
    table, layer, start, stop, read_shift, write_shift, unit, tile = arguments
    stop -= "wrong-kernel" in rules.faults
    tile = min(1 << 14, 1 << ((stop - start) // grid[1]).bit_length())
    builder = interpreter.interpreter_builder

    def checked(real, write):
        def access(pointers, *rest):
            mask = rest[write].data
            used = pointers.data.ravel() if mask.all() else pointers.data[mask]
            size = pointers.get_element_ty().primitive_bitwidth // 8
            if size == 4:  # a thread's words lie side by side
                used, size = used[:: unit // 4], unit
            memory.require_reachable(stream.index, used, size, write)
            if (used % size).any():
                rules.fail("a kernel's access is not aligned")
            return real(builder, pointers, *rest)

        return access

    def run():
        if stop - start > _MOST_INTERPRETED_UNITS:
            _by_runs(stream.index, grid[1], *arguments[:-1])
            return
        with _interpreting:
            builder.create_masked_load = checked(type(builder).create_masked_load, False)
            builder.create_masked_store = checked(type(builder).create_masked_store, True)
            try:
                interpreter.InterpretedFunction(kernel.fn)[1, grid[1]](
                    table, layer, start, stop, read_shift, write_shift, unit, tile
                )
            finally:
                del builder.create_masked_load, builder.create_masked_store

    stream.add("kernel", run)


def _attention(*args, real=torch.nn.functional.scaled_dot_product_attention, **kwargs):
    """torch would ask its CUDA build which kernel to use."""
    if not isinstance(args[0], tensors.Tensor):
        return real(*args, **kwargs)
    on_host, named = tree_map(lambda value: getattr(value, "host", value), (args, kwargs))
    return tensors.Tensor(real(*on_host, **named), args[0].device.index)


# A CPU-only torch has no guard for CUDA devices. That of "meta" does nothing, which will do.
_c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
_guards = (c_void_p * 15).in_dll(_c10, "_ZN3c104impl26device_guard_impl_registryE")
_guards[1] = _guards[14]
ctypes.CDLL = _Loader
torch.nn.functional.scaled_dot_product_attention = _attention
torch.__future__.set_overwrite_module_params_on_conversion(True)  # a plain one cannot hold ours
torch._C._construct_storage_from_data_pointer = tensors.storage_over
torch.cuda._lazy_init = lambda: None
torch.cuda.ExternalStream = lambda pointer, device: _streams[pointer]
tensors.install(torch.cuda, "CUDA", (reductions.__name__, "rebuild_cuda_tensor"))
reductions.rebuild_cuda_tensor = tensors.rebuild
if importlib.util.find_spec("triton"):
    import triton

    triton.JITFunction.run = _launch
