"""What a contender is, and the pools that it moves KV between."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch


class Request(NamedTuple):
    key: str
    src: np.ndarray
    dst: np.ndarray


class Landing(NamedTuple):
    pull: Callable[[Request], object]  # it returns once the bytes have landed
    tensors: list[torch.Tensor]  # where they land
    facts: Callable[[], dict] = dict  # more for the contender's row


@dataclass(frozen=True)
class Contender:
    """Two context managers, each for a process of its own.

    `source(w, device)` yields an invitation, and `destination(w, device, invitation)` a `Landing`.
    """

    destination: Callable
    source: Callable = lambda w, device: nullcontext()
    env: dict[str, str] = field(default_factory=dict)
    one_piece: bool = False  # it moves as many bytes as the workload, but in a single run


def requests(w):
    """The first, which is timed apart, and then `w.repeats` more."""
    return [Request(f"{w} {seed}", *w.block_lists(seed)) for seed in range(w.repeats + 1)]


def new_pool(w, device, **options):
    return torch.empty(w.pool_shape, dtype=torch.uint8, device=device, **options)


def content(w, index, device):
    """One tensor of the source. No two words of the pool are alike, and none is zero."""
    count = 2 * w.blocks * w.block_bytes // 4
    words = torch.arange(
        index * count + 1, (index + 1) * count + 1, dtype=torch.int32, device=device
    )
    return words.view(torch.uint8).view(w.pool_shape[1:])


def fill(w, tensors):
    for index, tensor in enumerate(tensors):
        tensor.copy_(content(w, index, tensor.device))
    torch.accelerator.synchronize()
    return tensors


def clear(tensors):
    for tensor in tensors:
        tensor.zero_()
    torch.accelerator.synchronize()


def check(w, tensors, request):
    """The request's blocks have landed in cleared tensors, and no other has been written."""
    src, dst = upload(tensors[0].device, request.src, request.dst)
    for index, tensor in enumerate(tensors):
        expected = torch.zeros_like(tensor)
        expected[dst] = content(w, index, tensor.device)[src]
        if not torch.equal(tensor, expected):
            raise AssertionError(
                f"{int((tensor != expected).sum())} bytes of tensor {index} are wrong"
            )


def upload(device, *lists):
    return torch.from_numpy(np.stack(lists)).to(device)


def finish(device):
    """Wait for this thread's stream alone."""
    torch.get_device_module(device).current_stream().synchronize()
