"""What the managers of both sides have: a daemon, with SGLang's pools as its caches."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from sglang.srt.disaggregation.base.conn import BaseKVManager
from sglang.srt.disaggregation.common.conn import KVTransferError

import kvlink
from kvlink.engines import workers
from kvlink.engines.sglang import messages, pools
from kvlink.engines.sglang.peers import Peers
from kvlink.engines.sglang.server import Server
from kvlink.engines.sglang.stats import Stats, log
from kvlink.errors import printable
from kvlink.settings import Role

_REST_S = 0.001


class Worker(BaseKVManager):
    rooms: dict[Any, Any]

    def __init__(self, server: Server, kv_args: Any, role: Role) -> None:
        self.server, self.kv_args, pool, rank = server, kv_args, server.pool, server.rank
        self._pages, self._rows = pools.pages(pool, kv_args), pools.rows(server.metadata, kv_args)
        ours = range(pool.start_layer, pool.start_layer + pool.layer_num)
        layers = max(server.pp_group.all_gather_object(ours.stop))
        heads = 1 if pools.is_mla(pool) else server.kv_heads
        self.shard = kvlink.Shard(layers, heads, *rank[:4], ours)
        self._tag = (
            f"weights {server.weights}, {layers} layers of {heads} heads, KV in {pool.dtype}"
        )
        host_ip = os.environ.get("SGLANG_HOST_IP") or os.environ.get("HOST_IP")
        self.node = workers.start(rank, role, host_ip, log)
        self.register_buffer_to_engine()
        byte = [torch.zeros(1, 1, dtype=torch.uint8)]
        self.token = self.node.register(byte, tag=self._tag).region([0])  # for keys with no KV
        self.executor = ThreadPoolExecutor(16, "kvlink-sglang")
        self.peers = Peers(self.node, self.executor)
        self.stats = Stats(role, server.labels)
        self._news = threading.Event()

    def rest(self) -> None:
        """A scheduler with no batch spins on its polls, and takes the GIL from the transfers."""
        if self.rooms and self._news.wait(_REST_S):
            self._news.clear()

    def wake(self, _: object = None) -> None:
        """A poll may have something new to say."""
        self._news.set()

    def register_buffer_to_engine(self) -> None:
        """SGLang calls it again when it takes back memory that it has released."""
        register, rows = self.node.register, messages.row_shard(self.shard)
        self.pages = register(self._pages, axes=pools.AXES, shard=self.shard, tag=self._tag)
        self.rows = register(self._rows, axes="batch *", shard=rows, tag=self._tag)

    def deregister_buffer_to_engine(self) -> None:
        """Returns when nothing has the tensors, whose memory SGLang is about to unmap."""
        for cache in (self.pages, self.rows):
            cache.free().result()

    def teardown(self) -> None:
        self.peers.close()
        self.node.close()
        self.executor.shutdown(wait=False, cancel_futures=True)


def failure(room: int, reason: str | None) -> Any:
    """A rank that has no reason has failed because another one did."""
    said = printable(reason or "It failed on another rank.")
    return KVTransferError(room, said, is_from_another_rank=reason is None)
