"""A pull over each fabric, against its library used bare. Both in their TCP modes.

    unshare -rn sh -c 'ip link set lo up; python benchmarks/fabrics.py [--json] [NAME ...]'

8,192 scattered blocks of 32 KiB, between two processes. Block lists change on every request,
and the two contenders take turns. Registering memory is not timed.
"""

import argparse
import json
import socket
import statistics
import sys
import time

import numpy as np
import torch
from harness import Child

import kvlink

TENSORS, POOL, BLOCKS, BLOCK_BYTES = 64, 256, 128, 32 << 10
ROUNDS, REPEATS = 3, 3
ENV = {
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "lo",
    "NIXL_LOG_LEVEL": "ERROR",
    "MC_FORCE_TCP": "1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "GLOG_minloglevel": "2",
}


def pieces(blocks):
    return (np.arange(TENSORS)[:, None] * POOL + blocks).ravel()


class End:
    """Each word of the source holds its own index."""

    def __init__(self, name, source):
        words = TENSORS * POOL * BLOCK_BYTES // 4
        pool = np.arange(words, dtype=np.int32) if source else np.full(words, -1, np.int32)
        self.pool, self.address = pool.reshape(TENSORS * POOL, -1), pool.ctypes.data
        self.name, self.rng = name, np.random.default_rng(0)
        self.open(source)

    def seconds(self):
        src, dst = (self.rng.permutation(POOL)[:BLOCKS] for _ in range(2))
        start = time.perf_counter()
        self.pull(src, dst)
        seconds = time.perf_counter() - start
        words = self.pool.shape[1]
        for theirs, ours in zip(pieces(src), pieces(dst), strict=True):
            if (self.pool[ours] != np.arange(theirs * words, (theirs + 1) * words)).any():
                raise RuntimeError("wrong bytes")
        return seconds


class Ours(End):
    def open(self, source):
        self.node = kvlink.start()
        self.cache = self.node.register(list(torch.from_numpy(self.pool).view(TENSORS, POOL, -1)))

    def card(self):
        return self.node.address, self.cache.id

    def meet(self, address, id):
        self.link, self.id = self.node.link(address, transport=self.name), id

    def pull(self, src, dst):
        pull = self.node.pull(self.link, kvlink.Region(self.id, src), self.cache.region(dst))
        if pull.result().paths != (self.name,):
            raise RuntimeError(f"the bytes went over {pull.result().paths}")


class BareNixl(End):
    """Descriptors are prepared once, and one request picks them by index."""

    def open(self, source):
        from nixl_cu12 import nixl_agent, nixl_agent_config

        self.agent = nixl_agent(str(source), nixl_agent_config(enable_prog_thread=source))
        self.agent.register_memory([(self.address, self.pool.nbytes, 0, "")], "DRAM")

    def card(self):
        return self.agent.get_agent_metadata(), self.address

    def meet(self, metadata, address):
        peer, self.lists = self.agent.add_remote_agent(metadata), []
        for agent, base in (("NIXL_INIT_AGENT", self.address), (peer, address)):
            rows = np.zeros((len(self.pool), 3), np.uint64)
            rows[:, 0], rows[:, 1] = base + np.arange(len(rows)) * BLOCK_BYTES, BLOCK_BYTES
            self.lists.append(self.agent.prep_xfer_dlist(agent, rows, "DRAM"))

    def pull(self, src, dst):
        ours, theirs = (pieces(blocks).astype(np.int32) for blocks in (dst, src))
        request = self.agent.make_prepped_xfer("READ", self.lists[0], ours, self.lists[1], theirs)
        state = self.agent.transfer(request)
        while state == "PROC":
            state = self.agent.check_xfer_state(request)
        request.release()


class BareMooncake(End):
    """One batch."""

    def open(self, source):
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        self.engine.register_memory(self.address, self.pool.nbytes)

    def card(self):
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.address

    def meet(self, peer, address):
        self.peer, self.theirs = peer, address

    def pull(self, src, dst):
        ours = (self.address + pieces(dst) * BLOCK_BYTES).tolist()
        theirs = (self.theirs + pieces(src) * BLOCK_BYTES).tolist()
        self.engine.batch_transfer_sync_read(self.peer, ours, theirs, [BLOCK_BYTES] * len(ours))


BARE = {"nixl": BareNixl, "mooncake": BareMooncake}


def gbps(kind, name):
    """In new processes, because an idle NIXL agent spins."""
    with Child(kind, name, True, env=ENV) as source, Child(kind, name, False, env=ENV) as reader:
        reader.meet(*source.card())
        seconds = [reader.seconds() for _ in range(1 + REPEATS)][1:]
    return TENSORS * BLOCKS * BLOCK_BYTES / statistics.median(seconds) / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(BARE))
    parser.add_argument("--json", action="store_true")
    options, results = parser.parse_args(), {}
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("the libraries open unauthenticated ports: run this where there is only loopback")
    for name in options.names:
        rounds = [(gbps(BARE[name], name), gbps(Ours, name)) for _ in range(ROUNDS)]
        bare, ours = map(statistics.median, zip(*rounds, strict=True))
        results[name] = {"bare_gbps": bare, "kvlink_gbps": ours, "ratio": ours / bare}
        if not options.json:
            print(f"{name}: bare {bare:.2f} GB/s, kvlink {ours:.2f} GB/s, ratio {ours / bare:.2f}")
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
