"""What the hardware can do with no protocol: the contenders named limit-*.

They handle no failure or cancel, and hold no blocks.
"""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch.multiprocessing import reductions

from on_device.contender import Contender, Landing, fill, finish, new_pool, upload

MIB = 1 << 20


def rows_of(pool):
    """A row of words for each block of each tensor."""
    return pool.view(torch.int32).flatten(0, 1)


def row_ids(w, blocks):
    return (np.arange(w.tensors)[:, None] * 2 * w.blocks + blocks).ravel()


@contextmanager
def sharing(w, device):
    pool = fill(w, new_pool(w, device))
    yield reductions.reduce_tensor(pool)


def mapped(invitation):
    rebuild, arguments = invitation
    return rebuild(*arguments)


@contextmanager
def ipc_kernel(w, device, invitation):
    from on_device.kernel import move  # only now: Triton comes with CUDA alone

    theirs, pool = mapped(invitation), new_pool(w, device)

    def pull(request):
        src, dst = upload(device, request.src, request.dst)
        move(theirs, src, pool, dst)
        finish(device)

    yield Landing(pull, list(pool))


@contextmanager
def ipc_torch(w, device, invitation):
    """With torch's own kernels, which any accelerator has, through scratch."""
    theirs, pool = rows_of(mapped(invitation)), new_pool(w, device)
    ours = rows_of(pool)
    scratch = torch.empty_like(ours[: w.tensors * w.blocks])

    def pull(request):
        src, dst = upload(device, row_ids(w, request.src), row_ids(w, request.dst))
        ours.index_put_((dst,), torch.index_select(theirs, 0, src, out=scratch))
        finish(device)

    yield Landing(pull, list(pool))


@contextmanager
def pinned_copy(w, device, invitation, *, to_host):
    on_host, on_device = new_pool(w, "cpu", pin_memory=True), new_pool(w, device)
    source, pool = (on_device, on_host) if to_host else (on_host, on_device)
    fill(w, source)

    def pull(request):
        pool[0, 0].copy_(source[0, 0], non_blocking=True)
        finish(device)

    yield Landing(pull, list(pool))


class Lane:
    """One connection's share of each request. A chunk is copied while another is on the wire."""

    def __init__(self, w, pool, number, lanes, chunk_bytes):
        self._w, self._rows, self._share = w, rows_of(pool), (number, lanes)
        self._module = torch.get_device_module(pool.device)
        self._stream = self._module.Stream()
        self._scratch = torch.empty_like(self._rows[: chunk_bytes // w.block_bytes])
        self._buffers = torch.empty((2, *self._scratch.shape), dtype=torch.int32, pin_memory=True)

    @contextmanager
    def _chunks(self, blocks):
        """For each chunk: its rows' ids, its scratch and its pinned buffer."""
        (number, lanes), device = self._share, self._rows.device
        self._module.set_device(device)
        with self._module.stream(self._stream):
            (ids,) = upload(device, np.array_split(row_ids(self._w, blocks), lanes)[number])
            yield [
                (part, self._scratch[: len(part)], self._buffers[turn % 2, : len(part)])
                for turn, part in enumerate(ids.split(len(self._scratch)))
            ]

    def _mark(self):
        return self._stream.record_event(self._module.Event(blocking=True))

    def serve(self, sock):
        def gather(ids, scratch, buffer):
            buffer.copy_(torch.index_select(self._rows, 0, ids, out=scratch), non_blocking=True)
            return self._mark(), buffer

        while asked := sock.recv(8 * self._w.blocks, socket.MSG_WAITALL):
            with self._chunks(np.frombuffer(asked, np.int64)) as chunks:
                ahead = gather(*chunks[0])
                for chunk in [*chunks[1:], None]:
                    (gathered, buffer), ahead = ahead, chunk and gather(*chunk)
                    gathered.synchronize()
                    sock.sendall(buffer.numpy())

    def pull(self, sock, request):
        sock.sendall(request.src.astype(np.int64))
        with self._chunks(request.dst) as chunks:
            emptied = []
            for ids, scratch, buffer in chunks:
                if len(emptied) > 1:
                    emptied[-2].synchronize()
                sock.recv_into(buffer.numpy(), 0, socket.MSG_WAITALL)
                self._rows.index_put_((ids,), scratch.copy_(buffer, non_blocking=True))
                emptied.append(self._mark())
            emptied[-1].synchronize()


def unpaced(sock):
    """As kvlink sets its sockets on loopback."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    return sock


@contextmanager
def tcp_source(w, device, lanes, chunk_bytes):
    def serve(lane, listener):
        with listener, unpaced(listener.accept()[0]) as sock:
            lane.serve(sock)

    pool = fill(w, new_pool(w, device))
    listeners = [unpaced(socket.create_server(("127.0.0.1", 0))) for _ in range(lanes)]
    with ThreadPoolExecutor(lanes) as threads:
        for number, listener in enumerate(listeners):
            threads.submit(serve, Lane(w, pool, number, lanes, chunk_bytes), listener)
        yield [listener.getsockname() for listener in listeners]


@contextmanager
def tcp_destination(w, device, addresses, lanes, chunk_bytes):
    pool = new_pool(w, device)
    ours = [Lane(w, pool, number, lanes, chunk_bytes) for number in range(lanes)]
    with ExitStack() as stack, ThreadPoolExecutor(lanes) as threads:
        socks = [stack.enter_context(unpaced(socket.create_connection(at))) for at in addresses]

        def pull(request):
            list(threads.map(Lane.pull, ours, socks, [request] * lanes))

        yield Landing(pull, list(pool))


CONTENDERS = {
    "limit-ipc-kernel": Contender(ipc_kernel, sharing),
    "limit-ipc-torch": Contender(ipc_torch, sharing),
    "limit-to-host": Contender(partial(pinned_copy, to_host=True), one_piece=True),
    "limit-from-host": Contender(partial(pinned_copy, to_host=False), one_piece=True),
}
for lanes, mib in [(4, 16), (8, 4), (8, 16)]:
    CONTENDERS[f"limit-tcp-{lanes}x{mib}"] = Contender(
        *(partial(end, lanes=lanes, chunk_bytes=mib * MIB) for end in (tcp_destination, tcp_source))
    )
