"""A client's blocks. Each element tells its request and place; a free block holds poison."""

import numpy as np
import torch

LAYERS, BLOCKS, BLOCK_SIZE, DIM = 2, 1024, 16, 16
POISON, TAG = -1, "chaos"
_PLACES = np.arange(64 * 2 * BLOCK_SIZE * DIM).reshape(64, 2, BLOCK_SIZE, DIM)


def blocks_for(tokens):
    return -(-tokens // BLOCK_SIZE)


def content(request, layer, tokens):
    """`request` is one number, or one for each block."""
    count = blocks_for(tokens)
    values = _PLACES[:count] + (np.reshape(request, (-1, 1, 1, 1))[:count] << 24 | layer << 20)
    values[-1, :, tokens - (count - 1) * BLOCK_SIZE :] = POISON
    return values


class Pool:
    def __init__(self, node, rng, violation):
        shape = (BLOCKS, 2, BLOCK_SIZE, DIM)
        self.cache = node.allocate(LAYERS, shape, torch.int64, axes="block kv token dim", tag=TAG)
        self.layers = [tensor.numpy() for tensor in self.cache.tensors]
        self.free, self._violation = rng.sample(range(BLOCKS), BLOCKS), violation
        self.poison(self.free)

    def take(self, tokens):
        """The blocks that were released last, or None if there are too few."""
        if (count := blocks_for(tokens)) > len(self.free):
            return None
        blocks = self.free[-count:]
        del self.free[-count:]
        self.check_poison(blocks)
        return blocks

    def fill(self, blocks, request, tokens):
        for index, layer in enumerate(self.layers):
            layer[blocks] = content(request, index, tokens)

    def poison(self, blocks):
        for layer in self.layers:
            layer[blocks] = POISON

    def check_poison(self, blocks):
        for layer in self.layers:
            if (written := layer[blocks] != POISON).any():
                found = int(layer[blocks][written][0])
                self._violation("late write", f"a released block holds request {found >> 24}")

    def compare(self, blocks, request, tokens, what):
        for index, layer in enumerate(self.layers):
            found, wanted = layer[blocks], content(request, index, tokens)
            if (wrong := found != wanted).any():
                first = f"{int(found[wrong][0]):#x} for {int(wanted[wrong][0]):#x}"
                self._violation("wrong byte", f"{what}: {wrong.sum()} elements, first {first}")
