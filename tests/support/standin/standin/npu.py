"""The stand-in as torch_npu."""

import sys
import types

from torch.utils import backend_registration

from standin import memory, rules, tensors


def npu_scatter_nd_update_(rows, indices, updates):
    assert str(rows.dtype) in ("torch.int8", "torch.int64") and indices.shape == (len(updates), 1)
    stream, index = rules.working_stream(rows.device.index), indices.host.view(-1)
    target, source = rows.host, updates.host
    used = [rows, indices, updates]
    tensors.queue(stream, "scatter", rows, used, lambda: target.index_copy_(0, index, source))


def npuHostRegister(address, nbytes, flags):
    rules.touch(rules.index_of(None))
    assert address % 4096 == 0 and flags == 0x10000000
    return int(not memory.pin(address, nbytes, writable=True))  # it has no flag for reading only


def npuHostUnregister(address):
    rules.touch(rules.index_of(None))
    memory.unpin(address)
    return 0


_module = backend_registration._DummyBackendModule()
backend_registration._setup_privateuseone_for_python_backend("npu", _module)
_module.npurt = lambda: sys.modules[__name__]
_REDUCTIONS = "torch_npu.multiprocessing.reductions"
tensors.install(_module, "PrivateUse1", (_REDUCTIONS, "rebuild_npu_tensor"))
sys.modules[_REDUCTIONS] = types.SimpleNamespace(rebuild_npu_tensor=tensors.rebuild)
sys.modules["torch_npu"] = torch_npu = types.ModuleType("torch_npu")
vars(torch_npu).update(
    __spec__=__spec__,
    npu_fusion_attention=None,  # transformers imports it
    _C=types.SimpleNamespace(_construct_storage_from_data_pointer=tensors.storage_over),
    get_npu_format=lambda tensor: tensor.format,
    npu_scatter_nd_update_=npu_scatter_nd_update_,
)
