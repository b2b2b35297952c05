"""Caches whose every element tells its place, and a reference by plain torch indexing.

src, dst = source(p), poisoned(d)
d.pull(p.address, src.remote([3, 1]), dst.region([0, 2])).result()
dst.receives(src, [3, 1], [0, 2])  # what should have happened
dst.verify()                       # ... and that nothing else did
"""

import itertools
import math
from dataclasses import dataclass, replace

import torch

from kvlink.types import Region, Shard

POISON = -91  # 0xA5 as a byte; no element of a source has this value
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ORDER = ("kv", "block", "token", "head", "dim")
_seeds = itertools.count(1)

torch.set_num_threads(1)  # its spinning threads would take the cores from the daemons


@dataclass(frozen=True)
class Spec:
    """A cache's geometry. With no `kv` axis a layer is a tuple of `planes` tensors.

    `order` is the tensors' axes. `axes` is what kvlink is told, where that is less.
    """

    layers: int = 4
    blocks: int = 12
    block_size: int = 8
    heads: int = 2
    dim: int = 128  # a token is then 1 KiB, the shortest run that `local` reads with readv
    order: str = "kv block token head dim"
    axes: str | None = None
    planes: int = 2
    dtype: torch.dtype = torch.int32
    shard: Shard | None = None
    tag: str = ""

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def names(self):
        return self.order.replace("batch", "block").split()

    @property
    def shape(self):
        sizes = (self.planes, self.blocks, self.block_size, self.heads, self.dim)
        return tuple(sizes[_ORDER.index(name)] for name in self.names)

    @property
    def layer_ids(self):
        return list((self.shard and self.shard.layer_ids) or range(self.layers))

    @property
    def head_ids(self):
        shard = self.shard
        first = shard.tp_rank * shard.heads // shard.tp_size if shard else 0
        return range(first, first + self.heads)

    def tensors(self, device="cpu"):
        def one():
            return torch.empty(self.shape, dtype=self.dtype, device=device)

        if "kv" in self.names or self.planes == 1:
            return [one() for _ in range(self.layers)]
        return [tuple(one() for _ in range(self.planes)) for _ in range(self.layers)]


PAGED = Spec()
CONTIGUOUS = Spec(blocks=3, block_size=40, order="kv batch token head dim")
LARGE = Spec(blocks=64, block_size=16, heads=8, dim=64)  # 16 MiB in runs of 32 KiB


class KV:
    """Tensors, the cache that holds them if there is one, and what they should hold."""

    def __init__(self, spec, tensors, cache=None):
        self.spec, self.tensors, self.cache = spec, tensors, cache
        self.reference = {}

    def planes(self, layer):
        """Views of a layer's bits, each [block, token, head, dim]."""
        entry, names = self.tensors[self.spec.layer_ids.index(layer)], self.spec.names
        moved = [names.index(name) for name in _ORDER if name in names]
        views = [
            tensor.view(_BITS[tensor.element_size()]).permute(moved)
            for tensor in (entry if isinstance(entry, tuple | list) else [entry])
        ]
        return list(views[0]) if "kv" in names else views

    def fill(self, seed=None):
        """Number every element by its seed, layer, plane, head, block, token and dim."""
        seed, spec = next(_seeds) if seed is None else seed, self.spec
        cells = spec.blocks * spec.block_size * spec.dim
        within = torch.arange(cells).view(spec.blocks, spec.block_size, 1, spec.dim)
        heads = spec.shard.heads if spec.shard else spec.heads
        place = within + torch.tensor(spec.head_ids).view(-1, 1) * cells
        for layer in spec.layer_ids:
            values = []
            for index, plane in enumerate(self.planes(layer)):
                number = place + (
                    (layer * spec.planes + index) * heads * cells + seed * 100_000_007
                )
                values.append(_narrow(number, plane.dtype))
                plane.copy_(values[-1])
            self.reference[layer] = torch.stack(values)
        return self._finished()

    def poison(self):
        for layer in self.spec.layer_ids:
            planes = self.planes(layer)
            for plane in planes:
                plane.fill_(POISON)
            shape = (len(planes), *planes[0].shape)
            self.reference[layer] = torch.full(shape, POISON, dtype=planes[0].dtype)
        return self._finished()

    def _finished(self):
        """Wait for a device, since a peer that names the cache by id does not."""
        for layer in self.spec.layer_ids[:1]:
            for plane in self.planes(layer)[:1]:
                plane[(slice(1),) * plane.dim()].cpu()
        return self

    def region(self, *args, **kwargs):
        return self.cache.region(*args, **kwargs)

    def remote(self, *args, **kwargs):
        """A region as a peer names it."""
        return Region(self.cache.id, *args, **kwargs)

    def receives(self, src, blocks, to_blocks, tokens=None, to=None, layers=None, to_layers=None):
        """Note in the reference that these tokens arrive, in the heads that both sides hold.

        `to` is the destination's tokens. Returns the bytes that this is.
        """
        tokens = len(blocks) * src.spec.block_size if tokens is None else tokens
        tokens = range(tokens) if isinstance(tokens, int) else tokens
        layers = self.spec.layer_ids if layers is None else layers
        heads = [head for head in self.spec.head_ids if head in src.spec.head_ids]
        there = src._cells(blocks, tokens, heads)
        here = self._cells(to_blocks, tokens if to is None else to, heads)
        nbytes = 0
        for layer, to_layer in zip(layers, to_layers or layers, strict=True):
            moved = src.reference[layer][there]
            self.reference[to_layer][here] = moved
            nbytes += moved.numel() * moved.element_size()
        return nbytes

    def _cells(self, blocks, tokens, heads):
        size, table = self.spec.block_size, torch.tensor(list(blocks), dtype=torch.long)
        at = torch.arange(tokens.start, tokens.stop).view(-1, 1)
        local = torch.tensor(heads, dtype=torch.long) - self.spec.head_ids.start
        return slice(None), table[at // size], at % size, local

    def verify(self, layers=None):
        """Every element is what the reference says."""
        for layer in self.spec.layer_ids if layers is None else layers:
            for index, plane in enumerate(self.planes(layer)):
                found, wanted = plane.cpu(), self.reference[layer][index]
                if not torch.equal(found, wanted):
                    wrong = (found != wanted).nonzero()
                    at = tuple(wrong[0].tolist())
                    raise AssertionError(
                        f"layer {layer}, plane {index}: {len(wrong)} wrong elements, the first at "
                        f"(block, token, head, dim) {at}: {found[at]}, not {wanted[at]} "
                        f"(poison is {POISON})"
                    )

    def snapshot(self):
        """Take what is there now as the reference, to show later that it has not changed."""
        for layer in self.spec.layer_ids:
            self.reference[layer] = torch.stack([plane.cpu() for plane in self.planes(layer)])

    @property
    def nbytes(self):
        return sum(math.prod(r.shape) * r.element_size() for r in self.reference.values())


def _narrow(number, dtype):
    """The number itself where it fits, or else a hash of it. Never the poison."""
    if dtype.itemsize >= 4:
        return (number & 0x7FFFFFFF).to(dtype)
    bits = ((number & 0x7FFFFFFF) * 2654435761 >> 15).to(dtype)
    return bits.masked_fill(bits == POISON, 0)


def place(node, spec, *, device="cpu", allocated=None):
    """A cache on `node`, made as is usual in its mode: allocated if standalone, or registered."""
    told = {"axes": spec.axes or spec.order, "shard": spec.shard, "tag": spec.tag}
    told["block_size"] = spec.block_size
    if allocated is None:
        allocated = node.status()["control"] is not None
    if not allocated:
        tensors = spec.tensors(device)
        return KV(spec, tensors, node.register(tensors, **told))
    if "kv" in spec.names or spec.planes == 1:
        cache = node.allocate(spec.layers, spec.shape, spec.dtype, device=device, **told)
        return KV(spec, cache.tensors, cache)
    shape = (spec.planes, *spec.shape)
    whole = node.allocate(spec.layers, shape, spec.dtype, device=device)
    tensors = [tuple(layer) for layer in whole.tensors]
    return KV(spec, tensors, node.register(tensors, **told))


def source(node, spec=PAGED, **how):
    return place(node, spec, **how).fill()


def poisoned(node, spec=PAGED, **how):
    return place(node, spec, **how).poison()
