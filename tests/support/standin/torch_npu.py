"""A stand-in for torch_npu: npu:0 and npu:1 on a CPU-only torch. Importing it is process-wide.

It is as awkward as hardware may be. Work on a side stream happens only when something waits for
it, so a missing wait gives wrong bytes. Tensors refuse `.numpy()`. Indexing takes only contiguous
integer tensors on dim 0, a thread must set its device, and a device-wide synchronize raises.
"""

import collections
import mmap
import os
import sys
import threading
import types
import weakref

import torch
from torch.multiprocessing import reductions
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
streams = weakref.WeakSet()
launched = collections.Counter()  # on side streams, by operator
allocations = weakref.WeakKeyDictionary()  # each live mapping's bytes
room_bytes = 1 << 32  # the largest allocation that succeeds
shareable = True  # False: new allocations cannot be exported, but their storage can be resized
_paths = {}
_empty, _reduce_tensor = torch.empty, reductions.reduce_tensor


class _Thread(threading.local):
    device = None
    stream = None


_thread = _Thread()


def _index(device):
    index = device if isinstance(device, int) else torch.device(device or "npu").index
    return (_thread.device or 0) if index is None else index


class Event:
    def __init__(self, stream):
        self._stream, self._count = stream, stream.queued

    def query(self):
        return self._stream.done >= self._count

    def synchronize(self):
        self._stream.run(self._count)


class Stream:
    def __init__(self, device=None):
        self.index, self.queued, self.done = _index(device), 0, 0
        self._work, self._lock = collections.deque(), threading.Lock()
        streams.add(self)

    def add(self, work):
        self._work.append(work)
        self.queued += 1

    def run(self, count):
        with self._lock, torch.inference_mode():
            while self.done < count:
                self._work.popleft()()
                self.done += 1

    def record_event(self):
        return Event(self)

    def synchronize(self):
        self.run(self.queued)

    def __enter__(self):
        assert threading.current_thread() is threading.main_thread() or _thread.device == self.index
        self._outer, _thread.stream = _thread.stream, self
        return self

    def __exit__(self, *_):
        _thread.stream = self._outer


class Tensor(torch.Tensor):
    """Reports an npu device, and keeps its bytes in a host tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    format = 2

    @staticmethod
    def __new__(cls, host, index):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            host.shape,
            strides=host.stride(),
            storage_offset=host.storage_offset(),
            dtype=host.dtype,
            device=f"npu:{index}",
        )
        tensor.host = host
        return tensor

    def data_ptr(self):
        return self.host.data_ptr()

    def record_stream(self, stream):
        """Its memory is never reused."""

    def untyped_storage(self):
        return self.host.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        index = next(tensor.device.index for tensor in tensors if isinstance(tensor, cls))
        if op in (aten.index_copy_.default, aten.index_select.out):
            assert args[1] == 0 and len({tensor.device for tensor in tensors}) == 1
            assert all(t.is_contiguous() and not t.is_floating_point() for t in tensors)
        written, to = kwargs.get("out", args[0]), kwargs.get("device")
        if to is not None:
            kwargs["device"] = torch.device("cpu")
        args, kwargs = tree_map(_on_host, (args, kwargs))
        stream = _thread.stream
        if stream is not None and not op.is_view:
            assert stream.index == index
            launched[op.overloadpacket.__name__] += 1
            blocks = op is aten.copy_.default and args[2:] != (True,)
            if op._schema.is_mutable and not blocks:
                stream.add(lambda: op(*args, **kwargs))
                return written
            stream.synchronize()
        result = op(*args, **kwargs)
        if op._schema.is_mutable:
            return written
        if to is not None and to.type == "cpu":
            return result
        return tree_map(lambda x: cls(x, index) if isinstance(x, torch.Tensor) else x, result)


def _on_host(value):
    return value.host if isinstance(value, Tensor) else value


def _allocate(size, stride, dtype=None, device=None, **_):
    """In a memfd, which another process can open. Its bytes start as rubbish."""
    like = torch.empty_strided(size, stride, dtype=dtype, device="meta")
    nbytes = max(16, like.untyped_storage().nbytes())
    if nbytes > room_bytes:
        raise torch.OutOfMemoryError(f"NPU out of memory. Tried to allocate {nbytes} bytes")
    if not shareable:
        flat = _empty(nbytes, dtype=torch.uint8).fill_(0x5A)
        return Tensor(flat.view(like.dtype).as_strided(size, stride), _index(device))
    fd = os.memfd_create("npu")
    os.ftruncate(fd, nbytes)
    mapping = mmap.mmap(fd, nbytes)
    weakref.finalize(mapping, os.close, fd)
    allocations[mapping] = nbytes
    flat = torch.frombuffer(mapping, dtype=torch.uint8).fill_(0x5A)
    _paths[flat.data_ptr()] = f"/proc/{os.getpid()}/fd/{fd}".encode()
    return Tensor(flat.view(like.dtype).as_strided(size, stride), _index(device))


def _allocate_dense(size, **options):
    return _allocate(size, _empty(size, device="meta").stride(), **options)


def _copy_from(source, destination, non_blocking=False):
    _on_host(destination).copy_(_on_host(source))
    return destination


def get_npu_format(tensor):
    return tensor.format


def npu_format_cast(tensor, format):
    cast = tensor.clone()
    cast.format = format
    return cast


def reduce_tensor(tensor):
    if not isinstance(tensor, Tensor):
        return _reduce_tensor(tensor)
    storage, index = tensor.untyped_storage(), tensor.device.index
    form = torch.Tensor, tensor.size(), tensor.stride(), tensor.storage_offset()
    where = index, _paths[storage.data_ptr()], storage.nbytes(), 0
    rest = False, b"counter", 0, b"event", True
    return rebuild_npu_tensor, (*form, torch.TypedStorage, tensor.dtype, *where, *rest)


def rebuild_npu_tensor(
    tensor_cls, tensor_size, tensor_stride, tensor_offset, storage_cls, dtype, storage_device,
    storage_handle, storage_size_bytes, storage_offset_bytes, requires_grad,
    ref_counter_handle, ref_counter_offset, event_handle, event_sync_required,
):  # fmt: skip
    assert (ref_counter_handle, event_handle, event_sync_required) == (b"counter", b"event", True)
    with open(storage_handle, "r+b") as file:
        flat = torch.frombuffer(mmap.mmap(file.fileno(), storage_size_bytes), dtype=dtype)
    return Tensor(flat.as_strided(tensor_size, tensor_stride, tensor_offset), storage_device)


def _synchronize(*_):
    raise AssertionError("a device-wide synchronize stalls the engine")


class _Module(backend_registration._DummyBackendModule):
    synchronize = _synchronize

    def empty_cache(self):
        """It keeps none."""

    def device_count(self):
        return 2


backend_registration._setup_privateuseone_for_python_backend("npu", _Module())
_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("empty.memory_format", _allocate_dense, "PrivateUse1")
_kernels.impl("empty_strided", _allocate, "PrivateUse1")
_kernels.impl("_copy_from", _copy_from, "PrivateUse1")

_default = Stream(0)  # its work is done at once
torch.Stream = Stream
torch.empty = lambda *size, pin_memory=False, **options: _empty(*size, **options)
torch.accelerator.current_stream = lambda device=None: _thread.stream or _default
torch.accelerator.current_device_index = lambda: _thread.device or 0
torch.accelerator.set_device_index = lambda device: setattr(_thread, "device", _index(device))
torch.accelerator.synchronize = _synchronize
reductions.reduce_tensor = reduce_tensor
rebuild_npu_tensor.__module__ = "torch_npu.multiprocessing.reductions"
sys.modules[rebuild_npu_tensor.__module__] = types.SimpleNamespace(
    rebuild_npu_tensor=rebuild_npu_tensor
)
