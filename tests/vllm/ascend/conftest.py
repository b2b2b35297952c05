"""Loads vllm-ascend with no NPU. Run these with `RELEASE=ascend tests/vllm/run`.

Its specs, planning and allocation are plain Python, so a mock can stand for torch_npu there. kvlink
then meets the caches on the stand-in NPU.
"""

import contextlib
import importlib
import importlib.machinery
import os
import sys
from unittest.mock import MagicMock, patch

os.environ["VLLM_PLUGINS"] = ""

import pytest
import torch
import vllm.platforms

from tests.support import devices

ABSENT = [
    "torch_npu.op_plugin.atb._atb_ops",
    "torch_npu.profiler",
    "fla_npu.ops.ascendc",
    "transformers.models.qwen2_vl.image_processing_qwen2_vl",  # it needs torchvision
]

torch.npu = MagicMock()
sys.modules |= {name: MagicMock() for name in ABSENT}
sys.modules["torch_npu"] = MagicMock(
    __spec__=importlib.machinery.ModuleSpec("torch_npu", None), __path__=[]
)
vllm.platforms.resolve_current_platform_cls_qualname = lambda: "vllm_ascend.platform.NPUPlatform"
utils = importlib.import_module("vllm_ascend.utils")
importlib.import_module("vllm_ascend.platform").NPUPlatform.device_type = "cpu"
utils.adapt_patch(is_global_patch=True)
for name in ("vllm_ascend.ops", "vllm_ascend.patch.worker"):
    importlib.import_module(name)
# A child process would lack the mocks.
importlib.import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda f: f()

MOCKS = torch.npu, sys.modules["torch_npu"]
del torch.npu, sys.modules["torch_npu"]
sys.modules.pop("torch.npu", None)
devices.provide("npu")


@pytest.fixture
def mocked_npu():
    """For vllm-ascend's own code, which asks an NPU for more than the stand-in has."""

    @contextlib.contextmanager
    def mocked():
        standin, sys.modules["torch_npu"] = sys.modules["torch_npu"], MOCKS[1]
        try:
            with patch.object(torch, "npu", MOCKS[0]):
                yield
        finally:
            sys.modules["torch_npu"] = standin

    return mocked
