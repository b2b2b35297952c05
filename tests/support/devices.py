"""The accelerator that `--device` names: a real one, or else the stand-in."""

import atexit
import importlib
import importlib.util
import os
import sys
from pathlib import Path

import torch

STANDIN = str(Path(__file__).with_name("standin"))


def is_real(kind):
    if kind == "npu":
        return importlib.util.find_spec("torch_npu") is not None
    return kind != "cuda" or torch.version.cuda is not None


def standin_environment(kind):
    """In which `import torch` finds the stand-in. What it leaves in /dev/shm goes when we exit."""
    run = f"standin-{os.getpid()}"
    atexit.register(lambda: [left.unlink(True) for left in Path("/dev/shm").glob(f"{run}-*")])
    path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), STANDIN]))
    return {"PYTHONPATH": path, "STANDIN": kind, "STANDIN_RUN": run}


def provide(device):
    """For this process, and for those that it starts."""
    kind = device.partition(":")[0]
    if "standin" not in sys.modules and not is_real(kind):
        os.environ.update(standin_environment(kind))
        sys.path.append(STANDIN)
        importlib.import_module("standin").install()
    elif kind == "npu":
        importlib.import_module("torch_npu")
