"""The bench's caches, and the check of their bytes. This module imports torch."""

import numpy as np
import torch

from kvlink.cache.memory import pack
from kvlink.client.cache import Cache
from kvlink.client.client import Client
from kvlink.errors import KVLinkError
from kvlink.link import scratch
from kvlink.types import Ints
from kvlink.wire.peer import Layout


class Tensors:
    def __init__(self, node: Client, layout: Layout, axes: str, device: str) -> None:
        layers, (part,) = len(layout.layer_ids), layout.parts
        dtype = getattr(torch, part.dtype)
        self.cache: Cache = node.allocate(
            layers, part.shape, dtype, axes=axes, tag=scratch.TAG, device=device
        )
        self._layers = [t.view(torch.uint8).view(2, layout.blocks, -1) for t in self.cache.tensors]
        self._starts = pack(layout)[0][:, 0].tolist()

    def _content(self, layer: int) -> torch.Tensor:
        """What a scratch cache holds."""
        like = self._layers[layer]
        return torch.from_numpy(scratch.content(self._starts[layer], like.nbytes)).view(like.shape)

    def fill(self) -> None:
        for layer, tensor in enumerate(self._layers):
            tensor.copy_(self._content(layer))

    def clear(self) -> None:
        for tensor in self._layers:
            tensor.zero_()
        tensor[0, 0].cpu()  # which waits for the device

    def check(self, theirs: Ints, ours: Ints) -> None:
        """Our blocks hold the source's, and the others are still clear."""
        for layer, tensor in enumerate(self._layers):
            expected = np.zeros(tensor.shape, np.uint8)
            expected[:, ours] = self._content(layer).numpy()[:, theirs]
            if wrong := np.count_nonzero(tensor.cpu().numpy() != expected):
                raise KVLinkError(f"the check failed: {wrong} bytes of layer {layer} are wrong")
