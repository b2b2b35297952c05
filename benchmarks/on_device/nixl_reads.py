"""NIXL between two GPU pools: as vLLM drives it, and with each request packed into one run."""

import importlib
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Client, Listener

import numpy as np
import torch
from peers import NIXL_TUNED_ENV

from on_device.contender import Contender, Landing, fill, finish, new_pool, upload
from on_device.limits import row_ids

# A torch without CUDA can have only the stand-in device, whose memory is the host's.
MEMORY = "VRAM" if torch.version.cuda else "DRAM"
BUILD = f"nixl_cu{(torch.version.cuda or '12').partition('.')[0]}"


def agent_for(pool, *, serves):
    api = importlib.import_module(f"{BUILD}._api")
    agent = api.nixl_agent(secrets.token_hex(8), api.nixl_agent_config(enable_prog_thread=serves))
    agent.register_memory([(pool.data_ptr(), pool.nbytes, pool.device.index, "")], MEMORY)
    return agent


def prepared(agent, owner, address, count, nbytes, device):
    """`count` runs of `nbytes`, end to end, which a read then picks by index."""
    runs = np.empty((count, 3), np.uint64)
    runs[:, 0], runs[:, 1], runs[:, 2] = address + np.arange(count) * nbytes, nbytes, device.index
    return agent.prep_xfer_dlist(owner, runs, MEMORY)


def reader(pool, metadata, remote, count):
    """A function that reads runs of the source's pool, which is like ours, into runs of ours."""
    agent = agent_for(pool, serves=False)
    form = count, pool.nbytes // count, pool.device
    ours = prepared(agent, "NIXL_INIT_AGENT", pool.data_ptr(), *form)
    theirs = prepared(agent, agent.add_remote_agent(metadata), remote, *form)

    def read(src, dst):
        src, dst = np.asarray(src, np.int32), np.asarray(dst, np.int32)
        handle = agent.make_prepped_xfer("READ", ours, dst, theirs, src)
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        handle.release()
        if state != "DONE":
            raise RuntimeError(f"NIXL's read ended in {state}")

    return read


@contextmanager
def source(w, device):
    pool = fill(w, new_pool(w, device))
    agent = agent_for(pool, serves=True)
    yield agent.get_agent_metadata(), pool.data_ptr()


@contextmanager
def destination(w, device, invitation):
    pool = new_pool(w, device)
    read = reader(pool, *invitation, w.tensors * 2 * w.blocks)
    yield Landing(
        lambda request: read(row_ids(w, request.src), row_ids(w, request.dst)), list(pool)
    )


def packing(w, device):
    """The kernel, a buffer for one request, and the ids of its blocks."""
    from on_device.kernel import move

    packed = torch.empty((w.tensors, w.blocks, w.block_bytes), dtype=torch.uint8, device=device)
    return move, packed, upload(device, np.arange(w.blocks))[0]


@contextmanager
def packed_source(w, device):
    pool, (move, packed, in_order) = fill(w, new_pool(w, device)), packing(w, device)
    agent = agent_for(packed, serves=True)

    def serve():
        torch.accelerator.set_device_index(device.index)
        with listener.accept() as asker:
            while (blocks := asker.recv()) is not None:
                move(pool, upload(device, blocks)[0], packed, in_order)
                finish(device)
                asker.send("packed")

    with Listener() as listener, ThreadPoolExecutor(1) as thread:
        thread.submit(serve)
        yield listener.address, agent.get_agent_metadata(), packed.data_ptr()


@contextmanager
def packed_destination(w, device, invitation):
    pool, (move, packed, in_order) = new_pool(w, device), packing(w, device)
    read = reader(packed, *invitation[1:], 1)

    def pull(request):
        packer.send(request.src)
        packer.recv()
        read([0], [0])
        move(packed, in_order, pool, upload(device, request.dst)[0])
        finish(device)

    with Client(invitation[0]) as packer:
        yield Landing(pull, list(pool))
        packer.send(None)


# Without NVLink, UCX reads another process's GPU memory directly only if it is told to.
LOCAL = NIXL_TUNED_ENV | {"UCX_TLS": "all", "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
TCP = NIXL_TUNED_ENV | {"UCX_TLS": "tcp,cuda_copy"}
CONTENDERS = {
    "nixl-local": Contender(destination, source, LOCAL),
    "nixl-local-packed": Contender(packed_destination, packed_source, LOCAL),
    "nixl-tcp-packed": Contender(packed_destination, packed_source, TCP),
}
