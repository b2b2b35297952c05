"""One rank of a small inference engine: its own heads and layers, over a paged KV cache."""

import random

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from examples.sharded.weights import Affine, Layer, Weights

_AXES = ("kv", "block", "token", "head", "dim")


class Pages:
    """A rank's KV cache, with one request in blocks that are out of order."""

    def __init__(self, weights: Weights, axes: str, block_size: int, tokens: int) -> None:
        needed, heads = -(-tokens // block_size), len(weights.layers[0].key.weight)
        sizes = (2, 2 * needed, block_size, heads // weights.head_size, weights.head_size)
        names = axes.split()
        shape = [sizes[_AXES.index(name)] for name in names]
        self.tensors = [torch.full(shape, torch.nan) for _ in weights.layers]
        self.table = torch.tensor(random.sample(range(2 * needed), needed))
        self._views = [t.permute([names.index(name) for name in _AXES]) for t in self.tensors]
        self._block_size = block_size

    def extend(self, layer: int, start: int, kv: Tensor) -> Tensor:
        """Store [kv, token, head, dim] from token `start` on, and return all tokens so far."""
        at = torch.arange(start + kv.shape[1])
        blocks, slots = self.table[at // self._block_size], at % self._block_size
        self._views[layer][:, blocks[start:], slots[start:]] = kv
        return self._views[layer][:, blocks, slots]


class Engine:
    """All ranks of a deployment make one, and then call `step` together."""

    def __init__(self, weights: Weights, pages: Pages) -> None:
        self._weights, self._pages, self._shard = weights, pages, weights.shard
        tp = self._shard.tp_size
        self._stage = dist.new_subgroups(tp)[0] if tp > 1 else None

    def step(self, start: int, tokens: list[int]) -> int:
        """Run `tokens`, which stand from position `start` on, and choose the next greedily."""
        weights, shard = self._weights, self._shard
        rank, ranks = shard.pp_rank * shard.tp_size + shard.tp_rank, shard.pp_size * shard.tp_size
        at = torch.arange(start, start + len(tokens))
        if weights.embedding is None:
            x = torch.empty(len(tokens), weights.hidden)
            dist.recv(x, rank - shard.tp_size)
        else:
            x = weights.embedding[tokens]
            if weights.positions is not None:
                x += weights.positions[at]
        for index, layer in enumerate(weights.layers):
            x = x + self._sum(self._attend(index, layer, self._norm(x, layer.attention_norm), at))
            x = x + self._sum(_mlp(layer, self._norm(x, layer.mlp_norm)))
        if weights.head is None or weights.final_norm is None:
            dist.send(x, rank + shard.tp_size)
            token = torch.tensor(0)
        else:
            token = (weights.head @ self._norm(x[-1], weights.final_norm)).argmax()
        if ranks > 1:
            dist.broadcast(token, ranks - 1)
        return int(token)

    def _sum(self, partial: Tensor) -> Tensor:
        if self._stage is not None:
            dist.all_reduce(partial, group=self._stage)
        return partial

    def _norm(self, x: Tensor, norm: Affine) -> Tensor:
        if norm.bias is None:
            return functional.rms_norm(x, x.shape[-1:], norm.weight, self._weights.eps)
        return functional.layer_norm(x, x.shape[-1:], *norm, self._weights.eps)

    def _attend(self, index: int, layer: Layer, x: Tensor, at: Tensor) -> Tensor:
        query, key, value = (
            functional.linear(x, *projection).unflatten(1, (-1, self._weights.head_size))
            for projection in (layer.query, layer.key, layer.value)
        )
        if self._weights.frequencies is not None:
            angles = at[:, None, None] * self._weights.frequencies
            query, key = _rotate(query, angles), _rotate(key, angles)
        keys, values = self._pages.extend(index, int(at[0]), torch.stack([key, value]))
        mixed = functional.scaled_dot_product_attention(
            query.transpose(0, 1),
            keys.transpose(0, 1),
            values.transpose(0, 1),
            attn_mask=torch.arange(len(keys)) <= at[:, None],
            scale=layer.scale,
            enable_gqa=True,
        )
        return functional.linear(mixed.transpose(0, 1).flatten(1), *layer.out)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    (a, b), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def _mlp(layer: Layer, x: Tensor) -> Tensor:
    up = functional.linear(x, *layer.up)
    if layer.gate is None:
        return functional.linear(functional.gelu(up, approximate="tanh"), *layer.down)
    return functional.linear(functional.silu(functional.linear(x, *layer.gate)) * up, *layer.down)
