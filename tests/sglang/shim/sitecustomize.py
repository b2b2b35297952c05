"""Lets SGLang's CUDA wheel run on a CPU. Every Python that has this on its path loads it.

SGLang imports `sgl_kernel` in many places, but with attention in plain torch it calls one kernel.
"""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import PathFinder
from importlib.util import spec_from_loader
from types import ModuleType


def assign_req_to_token_pool_cpu(rows, req_to_token, starts, ends, slots, _width):
    parts = slots[: int((ends - starts).sum())].split((ends - starts).tolist())
    for row, start, part in zip(rows.tolist(), starts.tolist(), parts, strict=True):
        req_to_token[row, start : start + len(part)] = part


def kernel(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"the tests have no CPU form of sgl_kernel's {name}")

    return assign_req_to_token_pool_cpu if name == "assign_req_to_token_pool_cpu" else missing


class Kernels(MetaPathFinder, Loader):
    def find_spec(self, name, path=None, target=None):
        ours = name.split(".")[0] == "sgl_kernel" and not name.endswith(".scalar_type")
        return spec_from_loader(name, self, is_package=True) if ours else None

    def exec_module(self, module):
        module.__getattr__ = kernel


class Padding(MetaPathFinder):
    """DP attention pads its batches, with a length that the plain torch backend does not give."""

    def find_spec(self, name, path=None, target=None):
        if name != "sglang.srt.layers.attention.torch_native_backend":
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def exec_module(module):
            run(module)
            module.TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda self: 1

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path[:0] = [Padding(), Kernels()]
# It registers torchvision's C++ operators, which do not load beside a CPU build of torch.
sys.modules["torchvision._meta_registrations"] = ModuleType("_meta_registrations")
