"""Groups of ranks, each with a daemon, and a reference: the whole model's KV, indexed by torch."""

import itertools
import math
import random
from dataclasses import dataclass, replace

import torch

import kvlink
from tests.support.kv import POISON
from tests.support.nodes import WAIT_S, keys

NHD, HND = "kv block token head dim", "kv block head token dim"
AXES = NHD.split()
_GUARD = 64  # bytes of poison around every tensor
_keys = (f"request-{number}" for number in itertools.count())


@dataclass(frozen=True)
class Model:
    """One kind of cache in a model. `dims` has an entry for each of a layer's planes."""

    layers: int = 4
    heads: int = 4
    dims: tuple = (16, 16)
    dtype: torch.dtype = torch.float16
    only: tuple | None = None  # the layers that are of this kind
    seed: int = 0

    def kv(self, layer, plane, tokens):
        """[token, head, dim, byte], random and never poison."""
        generator = torch.Generator().manual_seed((self.seed * 100 + layer) * 10 + plane)
        shape = (tokens, self.heads, self.dims[plane], self.dtype.itemsize)
        return torch.randint(POISON + 1, 128, shape, generator=generator, dtype=torch.int8)


MLA = Model(heads=1, dims=(64, 8))  # latent and rope


@dataclass(frozen=True)
class Deployment:
    """`stages` gives each stage's layers. With no `kv` in `order`, a layer is a tuple."""

    tp: int = 1
    stages: tuple | None = None
    order: str = NHD
    axes: str | None = None  # what kvlink is told, where that is less than `order`
    block_size: int = 8
    allocated: bool = False
    start: int = 0  # where the request's tokens begin
    spare: int = 0  # blocks of the table past the request's end
    sharded: bool = True

    def but(self, **changes):
        return replace(self, **changes)

    def shards(self, model):
        stages = self.stages or (range(model.layers),)
        for (stage, layers), rank in itertools.product(enumerate(stages), range(self.tp)):
            ids = [layer for layer in layers if model.only is None or layer in model.only]
            yield kvlink.Shard(model.layers, model.heads, rank, self.tp, stage, len(stages), ids)


class Held:
    """One rank's cache of one kind. All that is not the request's is poison."""

    def __init__(self, cluster, node, model, deployment, shard, tokens):
        self.model, self.deployment, self.shard, self.tokens = model, deployment, shard, tokens
        self.span = range(deployment.start, deployment.start + tokens)
        size = deployment.block_size
        used = -(-self.span.stop // size) + deployment.spare
        self.table = cluster.random.sample(range(used + 2), used)
        if used > 1 and cluster.random.random() < 0.3:
            self.table.sort()  # neighbours merge into runs
        if shard.tp_size <= model.heads:
            self.heads = torch.arange(model.heads).chunk(shard.tp_size)[shard.tp_rank]
        else:
            repeated = torch.arange(model.heads).repeat_interleave(shard.tp_size // model.heads)
            self.heads = repeated[shard.tp_rank, None]
        sizes = {"kv": len(model.dims), "block": used + 2, "token": size, "head": len(self.heads)}
        self.names = deployment.order.split()
        self.shapes = [
            [(sizes | {"dim": dim})[name] for name in self.names]
            for dim in (model.dims[:1] if "kv" in self.names else model.dims)
        ]
        self.lengths = [math.prod(shape) * model.dtype.itemsize for shape in self.shapes]
        nbytes = _GUARD + sum(length + _GUARD for length in self.lengths)
        if deployment.allocated:
            cluster.caches.append(node.allocate(len(shard.layer_ids), (nbytes,), torch.int8))
            self.memory = cluster.caches[-1].tensors
        else:
            self.memory = [torch.empty(nbytes, dtype=torch.int8) for _ in shard.layer_ids]
        self.expected = [memory.fill_(POISON).clone() for memory in self.memory]
        entries = [tuple(self._tensors(memory)) for memory in self.memory]
        self.cache = node.register(
            [entry if len(entry) > 1 else entry[0] for entry in entries],
            axes=deployment.axes or deployment.order,
            block_size=size,
            shard=shard if deployment.sharded else None,
        )
        cluster.caches.append(self.cache)

    def _tensors(self, memory):
        at = _GUARD
        for shape, length in zip(self.shapes, self.lengths, strict=True):
            yield memory[at : at + length].view(self.model.dtype).view(shape)
            at += length + _GUARD

    def _planes(self, memory):
        """Views of [block, token, head, dim, byte]."""
        order = [self.names.index(name) for name in AXES if name in self.names]
        for tensor in self._tensors(memory):
            view = tensor.unsqueeze(-1).view(torch.int8).permute(*order, -1)
            for plane in view if "kv" in self.names else [view]:
                yield plane if "head" in self.names else plane.unsqueeze(2)

    def should_hold(self, layers=None):
        """Put this rank's share in the reference. Returns its bytes."""
        at, size, nbytes = torch.tensor(self.span).long(), self.deployment.block_size, 0
        blocks = torch.tensor(self.table).long()[at // size]
        for layer, expected in zip(self.shard.layer_ids, self.expected, strict=True):
            if layers is None or layer in layers:
                for index, plane in enumerate(self._planes(expected)):
                    share = self.model.kv(layer, index, self.tokens)[:, self.heads]
                    plane[blocks, at % size] = share
                    nbytes += share.numel()
        return nbytes

    def fill(self):
        self.should_hold()
        for memory, expected in zip(self.memory, self.expected, strict=True):
            memory.copy_(expected)

    def verify(self):
        for layer, found, wanted in zip(
            self.shard.layer_ids, self.memory, self.expected, strict=True
        ):
            wrong = int((found != wanted).sum())
            assert not wrong, f"layer {layer} of {self.shard} in {self.deployment}"

    def region(self, layers=None):
        return self.cache.region(self.table, self.span, layers)


class Rank:
    """`held` has a cache of each kind, or None where the rank has no layer of it."""

    def __init__(self, node, held):
        self.node, self.held = node, held
        self.caches = [one for one in held if one]

    def regions(self, layers=None):
        nothing = self.caches[0].cache.region([], layers=[])
        return [one.region(layers) if one else nothing for one in self.held]

    def should_hold(self, layers=None):
        return sum(one.should_hold(layers) for one in self.caches)

    def verify(self):
        for one in self.caches:
            one.verify()


class Cluster:
    """Embedded daemons that tests share. Even a tiny transfer takes the path of a large one."""

    def __init__(self, fleet, transport):
        self.fleet, self.transport = fleet, transport
        self.nodes, self.caches, self.random = {}, [], random.Random(0)

    def sources(self, *kinds):
        """Ranks that hold a request. A kind is a model, a deployment and a count of tokens."""
        ranks = self._ranks("prefill", kinds)
        for rank in ranks:
            for one in rank.caches:
                one.fill()
        return ranks

    def destinations(self, *kinds):
        return self._ranks("decode", kinds)

    def _ranks(self, role, kinds):
        ranks, shards = [], [deployment.shards(model) for model, deployment, _ in kinds]
        for index, own in enumerate(zip(*shards, strict=True)):
            if (role, index) not in self.nodes:
                self.nodes[role, index] = self.fleet.node(role=role, small_bytes=0, stripes=2)
            node = self.nodes[role, index]
            held = [
                Held(self, node, model, deployment, shard, tokens) if shard.layer_ids else None
                for (model, deployment, tokens), shard in zip(kinds, own, strict=True)
            ]
            ranks.append(Rank(node, held))
        return ranks

    def links(self, rank, peers):
        return [rank.node.link(peer.node.address, transport=self.transport) for peer in peers]

    def publish(self, sources):
        key = next(_keys)
        return key, [rank.node.publish(key, rank.regions(), ttl_s=600) for rank in sources]

    def expect(self, destinations, layers=None):
        key = next(_keys)
        return key, [rank.node.expect(key, rank.regions(layers)) for rank in destinations]

    def pull(self, rank, sources, key, layers=None):
        named = [kvlink.Region(key, tokens=_span_of(sources, i)) for i in range(len(rank.held))]
        return rank.node.pull(self.links(rank, sources), named, rank.regions(layers))

    def push(self, rank, destinations, key, layers=None):
        return rank.node.push(self.links(rank, destinations), rank.regions(layers), key)

    def move(self, verb, sources, destinations, layers=None, pushed=None):
        """Move the request and check every byte of both sides. Returns the askers' results."""
        sources, destinations = list(sources), list(destinations)
        if verb == "pull":
            key, leases = self.publish(sources)
            peers = self.random.sample(sources, len(sources))
            asked = landed = results([self.pull(rank, peers, key, layers) for rank in destinations])
            assert results(leases) == ["pulled"] * len(sources)
        else:
            key, expects = self.expect(destinations, layers)
            asked = results([self.push(rank, destinations, key, pushed) for rank in sources])
            landed = results(expects)
        shares = [rank.should_hold(layers) for rank in destinations]
        for rank in sources + destinations:
            rank.verify()
        assert [result.nbytes for result in landed] == shares
        assert sum(result.nbytes for result in asked) == sum(shares)
        assert {result.transport for result in asked if result.nbytes} <= {self.transport}
        return asked

    def refusal(self, verb, sources, destinations):
        """Why the first rank is refused. No byte has moved, and every key is as it was."""
        if verb == "pull":
            key, handles = self.publish(sources)
            transfer = self.pull(destinations[0], sources, key)
        else:
            key, handles = self.expect(destinations)
            transfer = self.push(sources[0], destinations, key)
        try:
            transfer.result(WAIT_S)
        except kvlink.KVLinkError as error:
            for rank in sources + destinations:
                rank.verify()
            assert not any(handle.done() for handle in handles)
            return error
        finally:
            results([rank.node.release(key) for rank in sources + destinations])
        raise AssertionError("it was not refused")

    def clear(self):
        try:
            self.fleet.assert_clean()
        finally:
            for node in self.nodes.values():
                results([node.release(key) for key in keys(node)])
            results([cache.free() for cache in reversed(self.caches)])
            self.caches.clear()
            self.random.seed(0)


def _span_of(sources, index):
    return next((rank.held[index].span for rank in sources if rank.held[index]), None)


def results(handles):
    return [handle.result(WAIT_S) for handle in handles]
