"""Tensors on the stand-in, and the parts of torch that both kinds of it replace."""

import itertools
import os
import types
import weakref

import torch
from torch.multiprocessing import reductions
from torch.utils._pytree import tree_leaves, tree_map

from standin import graphs, memory, rules
from standin.rules import KIND

aten = torch.ops.aten
_empty, _reduce_tensor = torch.empty, reductions.reduce_tensor


class Tensor(torch.Tensor):
    """Reports a device, and keeps its bytes in a host tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    format = 2
    raw = False  # over an address, so nothing keeps its bytes there

    @staticmethod
    def __new__(cls, host, index):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            host.shape,
            strides=host.stride(),
            storage_offset=host.storage_offset(),
            dtype=host.dtype,
            device=f"{KIND}:{index}",
        )
        tensor.host = host
        return tensor

    def data_ptr(self):
        return self.host.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        """Its memory is never reused."""

    def untyped_storage(self):
        storage = self.host.untyped_storage()
        return memory.blocks.get(storage.data_ptr()) or memory.adopt(storage, self.device.index)

    def set_(self, storage, offset, size, stride):
        assert storage.device == self.device
        host = memory.Bytes(storage.address, storage.nbytes).flat().view(self.dtype)
        tensor = Tensor(host.as_strided(size, stride, offset), self.device.index)
        tensor.raw = True
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        index = next(tensor.device.index for tensor in tensors if isinstance(tensor, cls))
        written, to = kwargs.get("out", args[0]), kwargs.get("device")
        if to is not None:
            kwargs["device"] = torch.device("cpu")
        args, kwargs = tree_map(_on_host, (args, kwargs))
        if not op.is_view and (stream := rules.working_stream(index)) not in rules.defaults:
            blocks = op is aten.copy_.default and args[2:] != (True,)
            if op._schema.is_mutable and not blocks:
                queue(
                    stream,
                    op.overloadpacket.__name__,
                    written,
                    tensors,
                    lambda: op(*args, **kwargs),
                )
                return written
            rules.unsafe("a copy that blocks")
            stream.synchronize()
        result = op(*args, **kwargs)
        if op._schema.is_mutable:
            return written
        if to is not None and to.type == "cpu":
            return result
        return tree_map(lambda x: cls(x, index) if isinstance(x, torch.Tensor) else x, result)


def queue(stream, name, written, tensors, work):
    if name == "index_copy_" and KIND == "npu":
        rules.fail("index_copy_ may write back rows that it was not given")
    if name != "copy_" and name.startswith(("index", "scatter")):
        assert len({tensor.device for tensor in tensors}) == 1
        assert all(t.is_contiguous() and not t.is_floating_point() for t in tensors)
    elif name == "copy_":
        name = "copy " + "_to_".join(
            "device" if hasattr(t, "host") else "host" for t in tensors[::-1]
        )
    spans = [(t.data_ptr(), t.nbytes, t is written) for t in tensors if getattr(t, "raw", True)]

    def checked():
        for span in spans:
            memory.require_reachable(stream.index, *span)
        work()

    stream.add(name, checked)


class _Pooled:
    """A class, since transformers names it in annotations."""

    def __new__(cls, *args, **kwargs):
        return rules.pooled(*args, **kwargs)


def storage_over(address, device, nbytes):
    return types.SimpleNamespace(address=address, device=device, nbytes=nbytes)


def _on_host(value):
    return value.host if isinstance(value, Tensor) else value


def _allocate(size, stride, dtype=None, device=None, **_):
    like, index = (
        torch.empty_strided(size, stride, dtype=dtype, device="meta"),
        rules.index_of(device),
    )
    rules.touch(index)
    if not (nbytes := like.untyped_storage().nbytes()):
        return Tensor(_empty(size, dtype=dtype, device="cpu"), index)
    rules.counts["allocation"] += 1
    flat = memory.Block(nbytes, index).flat()
    return Tensor(flat.view(like.dtype).as_strided(size, stride), index)


def _allocate_dense(size, **options):
    return _allocate(size, _empty(size, device="meta").stride(), **options)


def _arange(*bounds, dtype=None, device=None, **_):
    return torch.arange(*bounds, dtype=dtype, device="cpu").to(device)


def _copy_from(source, destination, non_blocking=False):
    _on_host(destination).copy_(_on_host(source))
    return destination


def _empty_perhaps_pinned(*size, pin_memory=False, **options):
    tensor = _empty(*size, **options)
    if pin_memory:
        memory.adopt(tensor.untyped_storage(), None)
    return tensor


# torch's own sharing. A counter is a word in a file of /dev/shm, after a header of 64 bytes.

_counters, _limbo = itertools.count(), []
_opened = weakref.WeakValueDictionary()  # once in a process, under the device that asks first


def _add(name, offset, step):
    with open(b"/dev/shm" + name, "r+b", 0) as file:
        value = int.from_bytes(os.pread(file.fileno(), 8, 64 + 8 * offset), "little") + step
        if step:
            os.pwrite(file.fileno(), (value % (1 << 64)).to_bytes(8, "little"), 64 + 8 * offset)
    return value


def ipc_collect():
    _limbo[:] = [kept for kept in _limbo if _add(*kept[1:], 0)]


def _share(tensor, rebuild):
    if not isinstance(tensor, Tensor):
        return _reduce_tensor(tensor)
    rules.working_stream(tensor.device.index)
    if (block := memory.block_at(tensor.data_ptr())) is None or (
        tensor.raw and "no-ipc" in rules.faults
    ):
        raise RuntimeError("this memory has no IPC")
    name, offset = f"/{os.environ['STANDIN_RUN']}-{os.getpid()}".encode(), next(_counters)
    os.close(os.open(b"/dev/shm" + name, os.O_CREAT, 0o600))
    _add(name, offset, 1)
    _limbo.append((None if tensor.raw else block, name, offset))
    form = torch.Tensor, tensor.size(), tensor.stride(), 0, torch.TypedStorage, tensor.dtype
    where = tensor.device.index, block.handle(), tensor.nbytes, tensor.data_ptr() - block.base
    return rebuild, (*form, *where, False, name, offset, b"event", True)


def rebuild(
    tensor_cls, tensor_size, tensor_stride, tensor_offset, storage_cls, dtype, storage_device,
    storage_handle, storage_size_bytes, storage_offset_bytes, requires_grad,
    ref_counter_handle, ref_counter_offset, event_handle, event_sync_required,
):  # fmt: skip
    rules.touch(storage_device)
    counted = os.path.exists(b"/dev/shm" + ref_counter_handle)
    mapping = _opened.get(storage_handle) or memory.Mapping(
        storage_handle, storage_device, counted=counted
    )
    _opened[storage_handle] = mapping
    storage = memory.Bytes(mapping.address + storage_offset_bytes, storage_size_bytes)
    storage.mapping = mapping
    if counted:
        weakref.finalize(storage, _add, ref_counter_handle, ref_counter_offset, -1).atexit = False
    return Tensor(
        storage.flat().as_strided(tensor_size, tensor_stride, tensor_offset), storage_device
    )


def install(module, dispatch_key, rebuilder):
    """`module` is torch.cuda or torch.npu."""
    global _kernels
    _kernels = torch.library.Library("aten", "IMPL")
    _kernels.impl("empty.memory_format", _allocate_dense, dispatch_key)
    _kernels.impl("empty_strided", _allocate, dispatch_key)
    _kernels.impl("_copy_from", _copy_from, dispatch_key)
    _kernels.impl("copy_", lambda to, source, *_: _copy_from(source, to), dispatch_key)
    for name in ("arange", "arange.start", "arange.start_step"):
        _kernels.impl(name, _arange, dispatch_key)

    def properties(index):
        return types.SimpleNamespace(uuid=f"standin-{rules.PHYSICAL[index]}", name="stand-in")

    shared = {
        "current_stream": rules.current_stream,
        "device_count": lambda: len(rules.PHYSICAL),
        "synchronize": rules.synchronize,
    }
    ours = {"Stream": _Pooled, "Event": rules.Event, "stream": rules.stream}
    ours |= {"device": rules.device, "set_device": rules.set_device, "ipc_collect": ipc_collect}
    ours |= {"get_device_properties": properties, "empty_cache": lambda: None}
    ours |= {
        "current_device": lambda: rules.index_of(None),
        "is_current_stream_capturing": lambda: False,
    }
    ours |= {"mem_get_info": memory.free_and_total, "graph": graphs.capture}
    ours |= {f"{KIND.upper()}Graph": graphs.Graph}
    for name, value in (shared | ours).items():
        setattr(module, name, value)
    vars(torch.accelerator).update(
        shared,
        current_accelerator=lambda check_available=False: torch.device(KIND),
        current_device_index=lambda: rules.index_of(None),
        set_device_index=rules.set_device,
    )
    torch.empty = _empty_perhaps_pinned
    torch.Tensor.is_pinned = lambda tensor: memory.reachable(None, tensor.data_ptr(), 1)
    rebuild.__module__, rebuild.__name__, rebuild.__qualname__ = *rebuilder, rebuilder[1]
    reductions.reduce_tensor = lambda tensor: _share(tensor, rebuild)
