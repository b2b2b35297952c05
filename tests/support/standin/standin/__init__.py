"""Three stand-in devices on a CPU-only torch: NPUs or CUDA GPUs, as STANDIN says. Process-wide.

With this folder's parent on PYTHONPATH, `import torch` installs them, as it does torch_npu.

They are as awkward as hardware may be, and `rules.broken` lists what hardware would punish:
- Work on a side stream happens only when something waits for it, so a missing wait gives wrong
  bytes. By then its memory must still be mapped, pinned or alive, under that stream's device.
- A thread must have set the device whose tensors, streams or events it touches, or destroys.
- kvlink's threads use no stream that the engine may be given, never spin, never synchronize a
  device, and call nothing unsafe during the engine's graph capture.
- Memory that a peer has mapped is not freed, and a process cannot open its own.
- An NPU's `index_copy_` writes rows that it was not given.
Device 2 has no way to the others' memory. STANDIN_FAULTS breaks more: see `rules.faults`.
"""

import importlib
import os


def install():
    importlib.import_module(f"standin.{os.environ['STANDIN']}")
