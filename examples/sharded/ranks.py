"""What each process does. Every call to kvlink is here, and none depends on the other side's shape.

Prefill keeps NHD blocks of 16 tokens, K apart from V. Decode keeps HND blocks of 8, K beside V.
"""

import os
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

import kvlink
from examples.sharded.engine import Engine, Pages
from examples.sharded.weights import Weights

KEY = "request-1"
TIMEOUT_S = 240


@dataclass
class Report:
    shard: kvlink.Shard
    tokens: list[int]  # the new ones that this rank knows
    nbytes: int | None = None  # of KV that it sent or took in, unless it was pulled from
    lease: str | None = None  # how its lease ended, if it had one


@dataclass
class Prefill:
    prompt: list[int]
    push: bool

    def run(self, node: kvlink.Client, weights: Weights, router: Connection) -> Report:
        axes = "kv block token head dim"
        pages = Pages(weights, axes, 16, len(self.prompt))
        cache = node.register(pages.tensors, axes=axes, shard=weights.shard)
        token = Engine(weights, pages).step(0, self.prompt)

        region, meta = cache.region(pages.table, tokens=len(self.prompt)), str(token).encode()
        if self.push:
            sent = node.push(_meet(node, router), region, KEY, meta=meta, timeout_s=TIMEOUT_S)
            return Report(weights.shard, [token], nbytes=sent.result().nbytes)
        lease = node.publish(KEY, region, meta=meta, ttl_s=TIMEOUT_S)
        _meet(node, router)  # only now, since a pull needs the key on every rank
        return Report(weights.shard, [token], lease=lease.result())


@dataclass
class Decode:
    """It never sees the prompt."""

    prompt_tokens: int
    new_tokens: int
    push: bool

    def run(self, node: kvlink.Client, weights: Weights, router: Connection) -> Report:
        axes = "block kv head token dim"
        pages = Pages(weights, axes, 8, self.prompt_tokens + self.new_tokens)
        cache = node.register(pages.tensors, axes=axes, shard=weights.shard)
        engine = Engine(weights, pages)

        region, peers = cache.region(pages.table, tokens=self.prompt_tokens), _meet(node, router)
        if self.push:
            landed = node.expect(KEY, region, timeout_s=TIMEOUT_S).result()
        else:
            landed = node.pull(peers, KEY, region, timeout_s=TIMEOUT_S).result()

        tokens = [int(landed.meta)]
        while len(tokens) < self.new_tokens:
            tokens.append(engine.step(self.prompt_tokens + len(tokens) - 1, tokens[-1:]))
        return Report(weights.shard, tokens, nbytes=landed.nbytes)


def _meet(node: kvlink.Client, router: Connection) -> list[str]:
    """Give our address, and get those of all ranks of the other side."""
    router.send(node.address)
    peers: list[str] = router.recv()
    return peers


def main(job: Prefill | Decode, folder: Path, rank: int, ranks: int, router: Connection) -> None:
    """`folder` holds the weights of this side's ranks, and their rendezvous."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    weights = torch.load(folder / f"{rank}.pt", weights_only=False)  # written by our parent
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(folder / "store"), ranks),
        rank=rank,
        world_size=ranks,
        timeout=timedelta(seconds=TIMEOUT_S),
    )
    with kvlink.start() as node:
        report = job.run(node, weights, router)
        for link in node.status()["links"]:
            if link["direction"] == "out":
                node.unlink(link["address"])
        router.send(report)
        router.recv()  # the other ranks may still be talking to this daemon
    dist.destroy_process_group()
