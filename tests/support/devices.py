"""The NPU that `--device npu` uses: a real one, or else the stand-in."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path

STANDIN = str(Path(__file__).with_name("standin"))


def provide_npu():
    """For this process, and for the daemons that it starts."""
    if importlib.util.find_spec("torch_npu") is None:
        sys.path.append(STANDIN)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), STANDIN]))
    importlib.import_module("torch_npu")
