"""What of the CUDA code can be checked with no GPU: Triton's kernel, and the driver's header."""

import random
import re
import types
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p, sizeof
from pathlib import Path

import numpy as np
import pytest
import torch

from kvlink.cache import plan as plans
from kvlink.cache.memory import cuda
from tests.support.kv import Spec
from tests.support.offline import Offline

pytestmark = pytest.mark.slow
ORDERS = ["kv block token head dim", "block kv head token dim", "block head token dim"]


@pytest.fixture
def kernel():
    pytest.importorskip("triton")
    from kvlink.transport.copy import kernel

    return kernel


@pytest.mark.parametrize("seed", range(12))
def test_the_interpreted_kernel_reshards_at_once_and_by_chunks(kernel, monkeypatch, seed):
    from triton.runtime.interpreter import InterpretedFunction

    monkeypatch.setattr(kernel, "move", InterpretedFunction(kernel.move.fn))
    monkeypatch.setattr(kernel, "TILE", 32)  # so that these few bytes make several programs loop
    monkeypatch.setattr(kernel, "_FAR_PROGRAMS", 3)
    rng, world = random.Random(seed), Offline()
    dim, dtype = [(8, torch.bfloat16), (3, torch.float32), (3, torch.int8)][seed % 3]
    spec = Spec(layers=3, blocks=6, heads=2, dim=dim, dtype=dtype)
    src, dst = (
        world.add(spec.but(order=rng.choice(ORDERS), block_size=rng.choice([4, 5])))
        for _ in range(2)
    )
    blocks, to = rng.sample(range(6), 4), rng.sample(range(6), 4)
    count = rng.randint(1, 13)
    tokens, to_tokens = (range(at, at + count) for at in (rng.randint(0, 3), rng.randint(0, 3)))
    ours, theirs = (
        world.region(src.fill(), blocks, tokens, [2, 0]),
        world.region(dst, to, to_tokens, [0, 1]),
    )
    (move,) = plans.gather((ours.extent,), theirs.extent).moves
    source, target = ours.runs(move.src), theirs.runs(move.dst)

    def verify():
        dst.receives(src, blocks, to, tokens, to_tokens, [2, 0], [0, 1])
        dst.verify()

    dst.poison()
    plan = kernel.Launch(source, target)
    plan.launch(plan.table.ctypes.data, 0, source.nbytes, far=seed % 2 == 0)
    verify()

    dst.poison()
    step, scratch = 16 * rng.randint(5, 20), torch.full((400,), 7, dtype=torch.uint8)
    packed = source.packed(scratch.data_ptr())
    gather, scatter = kernel.Launch(source, packed), kernel.Launch(packed, target)
    for start in range(0, source.nbytes, step):
        stop = min(start + step, source.nbytes)
        gather.launch(gather.table.ctypes.data, start, stop, (0, -start))
        scatter.launch(scatter.table.ctypes.data, start, stop, (-start, 0))
    assert scratch[step:].unique().tolist() == [7]
    verify()


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernel_compiles_once_for_each_unit(kernel, monkeypatch, tmp_path, capability):
    import triton
    from triton.backends.compiler import GPUTarget

    gpu = types.SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", gpu)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for unit, access in zip(kernel.UNITS, ["v4.b32", "b32", "b8"], strict=True):
        first, *others = (
            kernel.move.warmup(*[value] * 6, unit, kernel.TILE, grid=(1,))
            for value in (0, 1, 16, -4096, 1 << 31, 1 << 47)
        )
        assert all(other is first for other in others)
        assert first.asm["cubin"] and f".target sm_{capability}" in first.asm["ptx"]
        assert set(re.findall(r"st\.global\.(\S+)", first.asm["ptx"])) == {access}
        assert re.findall(r"ld\.param\.\w(\d+)", first.asm["ptx"]) == ["64"] * 6


def test_the_drivers_calls_and_constants_are_those_of_its_header(kernel):
    header = (Path(kernel.triton.__file__).parent / "backends/nvidia/include/cuda.h").read_text()
    plain = {"int": c_int, "unsigned int": c_uint, "size_t": c_size_t, "CUdeviceptr": c_uint64}
    plain |= dict.fromkeys(["CUresult", "CUdevice", "CUstreamCaptureMode"], c_int)
    plain |= dict.fromkeys(["void*", "CUcontext", "CUstream"], c_void_p)
    plain |= {"const char*": c_char_p, "CUipcMemHandle": cuda.IpcHandle}

    def kind(name):
        return plain.get(name) or POINTER(kind(name.removesuffix("*")))

    for symbol, arguments in cuda.SIGNATURES.items():
        name = symbol.removesuffix("_v2")
        renamed = re.search(rf"#define {name} +(\w+)", header)
        assert symbol == (renamed[1] if renamed else name)
        declared = re.search(rf"\nCUresult CUDAAPI {name}\((.*?)\);", header)[1].split(",")
        names = [re.sub(r" ?(\**) ?\w+$", r"\1", each.strip()) for each in declared]
        assert tuple(map(kind, names)) == arguments, symbol
    constants = {name: value for name, value in vars(cuda).items() if name.startswith("CU_")}
    assert len(constants) == 6
    for name, value in (constants | {"CU_IPC_HANDLE_SIZE": sizeof(cuda.IpcHandle)}).items():
        assert int(re.search(rf"{name} +=? *(0x\w+|\d+)", header)[1], 0) == value


def test_torchs_counters_lie_where_they_are_looked_for():
    """Its files of shared host memory have the header of those that count a device's exports."""
    from kvlink.cache.memory.sharing import Counter

    storage = torch.UntypedStorage._new_using_filename_cpu(32)
    words = torch.empty(0, dtype=torch.int64).set_(storage).fill_(1)
    name = storage._share_filename_cpu_()[1]
    counter = Counter(types.SimpleNamespace(ref_counter_handle=name, ref_counter_offset=2))
    assert counter.held()
    counter.release()
    assert not counter.held() and np.array_equal(words, [1, 1, 0, 1])
