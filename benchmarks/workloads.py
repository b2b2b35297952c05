"""The four KV workloads."""

from dataclasses import dataclass

import numpy as np

KIB = 1024
BLOCK_TOKENS = 16


@dataclass(frozen=True)
class Workload:
    tensors: int
    block_bytes: int
    blocks: int  # moved per request; each pool holds twice as many
    scattered: bool
    repeats: int

    @property
    def nbytes(self):
        return self.tensors * self.block_bytes * self.blocks

    @property
    def pool_shape(self):
        return (self.tensors, 2 * self.blocks, self.block_bytes)

    def block_lists(self, seed):
        if not self.scattered:
            return np.arange(self.blocks), np.arange(self.blocks)
        rng = np.random.default_rng(seed)
        return tuple(rng.permutation(2 * self.blocks)[: self.blocks] for _ in range(2))

    def runs(self, blocks):
        """Byte offsets into the pool, and their common length; adjacent blocks are merged."""
        starts = blocks if self.scattered else blocks[:1]
        rows = np.arange(self.tensors)[:, None] * 2 * self.blocks + starts[None, :]
        length = self.block_bytes * (1 if self.scattered else self.blocks)
        return (rows * self.block_bytes).ravel(), length

    def tensor(self, index):
        """One tensor of the source. No two words of the pool are alike."""
        count = 2 * self.blocks * self.block_bytes // 4
        words = np.arange(index * count, (index + 1) * count, dtype=np.uint32)
        return (words * np.uint32(2654435761)).view(np.uint8).reshape(self.pool_shape[1:])

    def source(self):
        pool = np.empty(self.pool_shape, np.uint8)
        for index in range(self.tensors):
            pool[index] = self.tensor(index)
        return pool


WORKLOADS = {
    "contiguous": Workload(64, 32 * KIB, 128, False, 9),  # Llama-3-8B, 2,048 tokens
    "paged": Workload(64, 32 * KIB, 128, True, 9),  # the same, 8,192 scattered pieces
    "fine": Workload(160, 4 * KIB, 256, True, 7),  # Llama-3-70B TP8 rank, 4,096 tokens
    "small": Workload(64, 4 * KIB, 1, True, 300),  # one block of one TP8 rank
}
