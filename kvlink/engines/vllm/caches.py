"""A worker's KV tensors, as kvlink caches."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

import kvlink
from kvlink.engines.vllm.layouts import Kind, Tensors
from kvlink.engines.vllm.messages import Label, Names, Spans
from kvlink.engines.workers import Rank

Stages = Sequence[Mapping[str, Kind]]  # the kinds of each pipeline stage's layers

_OTHER_NAMES = 8


class _Registered(NamedTuple):
    kind: Kind
    cache: kvlink.Cache
    held: bool  # whether this stage has layers of the kind


class Caches:
    """A cache for each kind of layer in the model, in an order that all ranks agree on.

    A tag names the model and the KV dtype as its server spells them. To pull from a server that
    spells the same things differently, or to use a store, the tensors are registered again under
    other names.
    """

    def __init__(
        self, node: kvlink.Client, names: Names, tensors: Tensors, stages: Stages, rank: Rank
    ) -> None:
        self._node, self._tensors, self._rank = node, tensors, rank
        self._here = stages[rank.pp_rank]
        everywhere = {name: kind for stage in stages for name, kind in stage.items()}
        self._layers: dict[Kind, list[str]] = {}
        for name in sorted(everywhere, key=_in_model_order):
            self._layers.setdefault(everywhere[name], []).append(name)
        self._freed: list[kvlink.Handle[None]] = []
        self.labels = [_label(kind, layers, rank) for kind, layers in self._layers.items()]
        self._names, self._registered = names, {names: self._register(names)}

    def regions(self, spans: Spans, names: Names | None = None) -> list[kvlink.Region]:
        """One for each kind, as a hand-over has them."""
        return [
            _region(cache, kind, spans) if held else cache.region([], layers=[])
            for kind, cache, held in self._under(names or self._names)
        ]

    def shares(self, spans: Spans, names: Names) -> dict[int, kvlink.Region]:
        """By kind, of those that this stage has."""
        return {
            number: _region(cache, kind, spans)
            for number, (kind, cache, held) in enumerate(self._under(names))
            if held and kind.group in spans
        }

    def _under(self, names: Names) -> list[_Registered]:
        if not self._registered:
            raise kvlink.BusyError("the KV cache is asleep")
        if names not in self._registered:
            if len(self._registered) > _OTHER_NAMES:
                oldest = next(each for each in self._registered if each != self._names)
                self._freed += [each.cache.free() for each in self._registered.pop(oldest)]
            self._registered[names] = self._register(names)
            self._freed = [handle for handle in self._freed if not handle.done()]
        return self._registered[names]

    def free(self) -> None:
        """Returns when neither the daemon nor a peer has the tensors."""
        freed = [each.cache.free() for caches in self._registered.values() for each in caches]
        self._registered.clear()
        for handle in (*self._freed, *freed):
            handle.result()

    def restore(self) -> None:
        if not self._registered:
            self._registered[self._names] = self._register(self._names)

    def _register(self, names: Names) -> list[_Registered]:
        kinds = zip(self._layers.items(), self.labels, strict=True)
        return [self._one(kind, layers, label.tag(names)) for (kind, layers), label in kinds]

    def _one(self, kind: Kind, layers: list[str], tag: str) -> _Registered:
        ids = [id for id, name in enumerate(layers) if name in self._here]
        shard = kvlink.Shard(len(layers), kind.heads, *self._rank[:4], layer_ids=ids or [0])
        if ids:
            ours = [kind.views(self._tensors[layers[id]]) for id in ids]
            cache = self._node.register(
                ours, axes=kind.axes, block_size=kind.block_size, shard=shard, tag=tag
            )
        else:  # only its tag is used: this stage's regions of the kind are empty
            cache = self._node.register([torch.zeros(1, 1)], shard=shard, tag=tag)
        return _Registered(kind, cache, bool(ids))


def _label(kind: Kind, layers: list[str], rank: Rank) -> Label:
    digest, axes = hashlib.sha256(" ".join(layers).encode()).hexdigest()[:6], kind.axes.split()
    return Label(
        f"{kind.packing}; {len(layers)} layers ({digest})",
        kind.group,
        page_tokens=0 if "token" in axes else kind.block_size,
        joinable="head" in axes or 1 in (kind.heads, rank.tp_size),
    )


def _in_model_order(name: str) -> list[str]:
    return [word.zfill(9) if word.isdigit() else word for word in re.split(r"(\d+)", name)]


def _region(cache: kvlink.Cache, kind: Kind, spans: Spans) -> kvlink.Region:
    tokens, blocks = spans[kind.group]
    split = np.array(blocks, np.int64)[:, None] * kind.split + np.arange(kind.split)
    unused = np.zeros(tokens.start // kind.block_size, np.int64)
    return cache.region(np.concatenate([unused, split.ravel()]), tokens)
