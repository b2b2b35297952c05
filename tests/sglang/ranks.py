"""Both sides' managers in one process, over SGLang's own pools, requests and bootstrap server.

It makes the calls that SGLang's schedulers make, with random bytes in place of a model's KV.
"""

import array
import itertools
import logging
import random
import threading
import types

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import KVArgs, KVPoll
from sglang.srt.disaggregation.common.conn import (
    CommonKVBootstrapServer,
    CommonKVReceiver,
    KVTransferError,
)
from sglang.srt.disaggregation.utils import MetadataBuffers
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.sampling.sampling_params import SamplingParams

from kvlink.engines.sglang import decode, prefill
from kvlink.engines.sglang.server import Server
from kvlink.engines.workers import Rank
from tests.sglang.servers import at_once, new_prompt, until

LAYERS, SLOTS, ROWS = 5, 1024, 8
_ports, _rooms = itertools.count(10000), itertools.count(1)
logging.getLogger("asyncio").disabled = True  # a bootstrap server that closes drops a task


class Group:
    """SGLang's collectives, between threads."""

    def __init__(self, size):
        self._values, self._barrier = [None] * size, threading.Barrier(size, timeout=120)

    def member(self, rank):
        def gather(value):
            self._values[rank] = value
            self._barrier.wait()
            values = list(self._values)
            self._barrier.wait()
            return values

        return types.SimpleNamespace(
            all_gather_object=gather, broadcast_object=lambda value, src: gather(value)[src]
        )


def new_pool(heads, page, layers, dtype=torch.bfloat16, head_size=16, **more):
    """With no heads, it is MLA's."""
    common = {"size": SLOTS // page * page, "page_size": page, "dtype": dtype, "device": "cpu"}
    common |= {"layer_num": len(layers), "start_layer": layers.start, "end_layer": layers.stop}
    if heads is None:
        return MLATokenToKVPool(
            kv_lora_rank=24, qk_rope_head_dim=8, enable_memory_saver=False, **common
        )
    return MHATokenToKVPool(
        head_num=heads, head_dim=head_size, enable_memory_saver=False, **common, **more
    )


def kv_args_of(pool, metadata):
    args = KVArgs()
    args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens = pool.get_contiguous_buf_infos()
    args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens = metadata.get_buf_infos()
    args.state_types = []
    return args


def buffers(manager):
    """As bytes: the KV by (layer, K or V), and the small buffers by name."""
    pool, metadata = manager.server.pool, manager.server.metadata
    kinds = [pool.kv_buffer] if hasattr(pool, "kv_buffer") else [pool.k_buffer, pool.v_buffer]
    found = {(pool.start_layer + n, k): t for k, ts in enumerate(kinds) for n, t in enumerate(ts)}
    found |= {name: t for name, t in vars(metadata).items() if isinstance(t, torch.Tensor)}
    return {name: tensor.view(torch.uint8) for name, tensor in found.items()}


class Side:
    """All the workers of one server."""

    def __init__(
        self, role, heads=4, tp=1, pp=1, dp=1, page=16, *, weights="tiny", port=None,
        balance="follow_bootstrap_room", **pool,
    ):  # fmt: skip
        self.heads, self.page, self.port = heads, page, port or next(_ports)
        self.address = f"127.0.0.1:{self.port}"
        self.registry = role == "prefill" and CommonKVBootstrapServer("127.0.0.1", self.port)
        tp_groups = {at: Group(tp) for at in itertools.product(range(dp), range(pp))}
        pp_groups = {at: Group(pp) for at in itertools.product(range(dp), range(tp))}

        def start(place):
            d, p, t = place
            layers = range(LAYERS * p // pp, LAYERS * (p + 1) // pp)
            ours = new_pool(heads and max(1, heads // tp), page, layers, **pool)
            metadata = MetadataBuffers(ROWS, 16, torch.float32, 8)
            groups = tp_groups[d, p].member(t), pp_groups[d, t].member(p)
            server = Server(
                Rank(t, tp, p, pp, d), *groups, ours, heads, metadata, weights, self.address,
                http_port=1, dp_size=dp, load_balance_method=balance, labels={"engine_type": role},
            )  # fmt: skip
            side = prefill if role == "prefill" else decode
            return side.Manager(server, kv_args_of(ours, metadata))

        self.managers = at_once(start, list(itertools.product(range(dp), range(pp), range(tp))))
        for manager in self.managers:
            for tensor in buffers(manager).values():
                tensor.random_(256)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for manager in self.managers:
            manager.teardown()
        if self.registry:
            self.registry.close()

    def group(self, dp_rank):
        return [each for each in self.managers if each.server.rank.dp_rank == dp_rank]

    def keys(self):
        return [key["key"] for each in self.managers for key in each.node.status()["keys"]]

    def snapshot(self):
        return [{k: t.clone() for k, t in buffers(each).items()} for each in self.managers]

    def assert_holds(self, snapshot):
        for manager, wanted in zip(self.managers, snapshot, strict=True):
            for name, tensor in buffers(manager).items():
                assert torch.equal(tensor, wanted[name]), (manager.server.rank, name)

    def scatter(self, tokens):
        """A page table, and each token's slot."""
        pages = random.sample(range(1, SLOTS // self.page), -(-tokens // self.page))
        slots = [page * self.page + at for page in pages for at in range(self.page)]
        return np.array(pages, np.int32), slots[:tokens]


def new_req(prompt, room, output=()):
    req = Req(f"request-{room}", "", array.array("q", prompt), SamplingParams())
    req.bootstrap_room = room
    req.output_ids.extend(output)
    return req


class Request:
    """One request on both sides. Each method is a step of SGLang's."""

    def __init__(self, source, target, tokens=100, prefix=0, room=None, dp_ranks=(0, 0)):
        self.source, self.target, self.prefix = source, target, prefix
        self.prompt, self.room = new_prompt(tokens), room or next(_rooms)
        self.prefill_dp, self.decode_dp = dp_ranks
        self.rows = random.randrange(ROWS), random.randrange(ROWS)
        self.their_pages, self.their_slots = source.scatter(tokens)
        self.pages, self.slots = target.scatter(tokens)
        self.values = {}  # what the model computed, for all heads

    def reaches_prefill(self):
        group = self.source.group(self.prefill_dp)
        self.reqs = [new_req(self.prompt, self.room) for _ in group]
        self.senders = [each.sender(req) for each, req in zip(group, self.reqs, strict=True)]
        return self

    def reaches_decode(self, req=None):
        req, where, self.receivers = req or new_req(self.prompt, self.room), self.source.address, []
        for manager in self.target.group(self.decode_dp):
            self.receivers.append(receiver := manager.receiver(req, where))
            until(lambda: manager.try_ensure_parallel_info(where), pause_s=0.005)  # noqa: B023
            receiver.init(self._prefill_dp_rank(manager.prefill_info_table.latest(where)))
        return self

    def _prefill_dp_rank(self, info):
        if info.dp_size == 1 or info.follow_bootstrap_room:
            return self.room % info.dp_size
        found = until(
            lambda: CommonKVReceiver.query_prefill_dp_ranks(self.source.address, [self.room])
        )
        return found[str(self.room)]

    def allocate(self, receivers=None):
        for receiver in receivers or self.receivers:
            pages = self.pages[self.prefix // self.target.page :]
            receiver.send_metadata(pages, self.rows[1], [], decode_prefix_len=self.prefix)
        return self

    def prefill_polls(self, release=False):
        """What SGLang's ranks agree on."""
        first = [each for each in self.senders if each.kv_mgr.server.rank.pp_rank == 0]
        if len(first) == len(self.senders):
            return min(each.poll() for each in first)
        return min(s.poll_pp_release() if release else s.poll_pp_consensus() for s in first)

    def bootstrap(self):
        until(lambda: self.prefill_polls() != KVPoll.Bootstrapping, pause_s=0.005)
        assert self.prefill_polls() == KVPoll.WaitingForInput
        for sender, req in zip(self.senders, self.reqs, strict=True):
            req.start_send_idx = sender.pop_decode_prefix_len()
            sender.init(
                -(-(len(self.prompt) - req.start_send_idx) // self.source.page), self.rows[0]
            )
            self._lay(sender.kv_mgr, buffers(sender.kv_mgr), self.their_slots, self.rows[0])
        return self

    def begin(self):
        return self.reaches_prefill().reaches_decode().allocate().bootstrap()

    def send(self, stop=None):
        """Up to the page that `stop` is in, or else all the rest."""
        page = self.source.page
        stop = len(self.prompt) if stop is None else stop - stop % page
        for sender, req in zip(self.senders, self.reqs, strict=True):
            if (start := req.start_send_idx) < stop or stop == len(self.prompt):
                pages = self.their_pages[start // page : -(-stop // page)]
                sender.send(pages, None, num_kv_tokens=stop - start)
                req.start_send_idx = stop
        return self

    def prefill_ends(self):
        """The ranks' reasons if it failed."""
        ended = KVPoll.Success, KVPoll.Failed
        until(lambda: self.prefill_polls(release=True) in ended, pause_s=0.005)
        return _conclude(self.senders, self.prefill_polls(release=True))

    def decode_ends(self):
        """Stages end by themselves, and a stage's ranks as soon as one has failed."""

        def stages():
            by_stage = itertools.groupby(self.receivers, lambda r: r.kv_mgr.server.rank.pp_rank)
            polls = [min(each.poll() for each in stage) for _, stage in by_stage]
            return {*polls} <= {KVPoll.Success, KVPoll.Failed} and polls

        return _conclude(self.receivers, min(until(stages, pause_s=0.005)))

    def lands(self, before):
        """It succeeds, and exactly its tokens and its row differ from the snapshot `before`."""
        assert (self.decode_ends(), self.prefill_ends()) == ("", "")
        for manager, wanted in zip(self.target.managers, before, strict=True):
            if manager.server.rank.dp_rank == self.decode_dp:
                self._lay(manager, wanted, self.slots, self.rows[1], self.prefix)
        self.target.assert_holds(before)

    def _lay(self, manager, tensors, slots, row, skip=0):
        rank, heads = manager.server.rank, self.source.heads or 1
        for name, tensor in tensors.items():
            small = isinstance(name, str)
            shape = tensor.shape[1:] if small else (len(slots), heads, tensor.shape[2])
            if name not in self.values:
                self.values[name] = torch.randint(256, shape, dtype=torch.uint8)
            if not small:
                first = rank.tp_rank * heads // rank.tp_size
                tensor[slots[skip:]] = self.values[name][skip:, first : first + tensor.shape[1]]
            elif isinstance(manager, decode.Manager) or rank.pp_rank == rank.pp_size - 1:
                tensor[row] = self.values[name]


def _conclude(ends, poll):
    reasons = []
    for end in ends:
        if poll == KVPoll.Failed:
            try:
                end.failure_exception()
            except KVTransferError as error:
                reasons.append(error.failure_reason)
        end.clear()
    return "\n".join(reasons)
