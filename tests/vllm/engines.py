"""Engines with no model, for layouts that need a GPU to serve.

The cache groups, tensors, scheduler and aggregation are vLLM's own. The forward pass is ours: it
checks every byte that attention would read, and writes bytes that depend on the tokens so far.
"""

import contextlib
import itertools
import pickle
import random
import time
from types import SimpleNamespace

import torch
from vllm import SamplingParams, config
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

import kvlink
from kvlink.engines.vllm import layouts
from kvlink.engines.vllm.messages import Address
from kvlink.engines.vllm.options import Options, Rank
from kvlink.engines.vllm.worker import Worker
from tests.vllm.servers import KV_HEADS, KVLINK

UNWRITTEN, MAX_TOKENS = 255, 512
_ids = itertools.count()


def new_tokens(count):
    return random.Random(next(_ids)).choices(range(512), k=count)


def full(tp, block, kind=specs.FullAttentionSpec, **more):
    shape = {"num_kv_heads": max(1, KV_HEADS // tp), "head_size": 8, "dtype": torch.bfloat16}
    return kind(block_size=block, **shape | more)


def window(tp, block):
    return full(tp, block, specs.SlidingWindowSpec, sliding_window=40)


def chunked(tp, block):
    return full(tp, block, specs.ChunkedLocalAttentionSpec, attention_chunk_size=64)


def latent(tp, block, **more):
    return full(tp, block, specs.MLAAttentionSpec, num_kv_heads=1, max_tp_shards=1, **more)


def state(tp, block):
    return specs.MambaSpec(
        block_size=block,
        shapes=((3, 16 // tp), (4 // tp, 4, 4)),
        dtypes=(torch.bfloat16, torch.float32),
        page_size_padded=full(tp, block).page_size_bytes,
        mamba_cache_mode="align",
    )


def _layer(backend):
    named = SimpleNamespace(get_name=lambda: backend)
    return SimpleNamespace(get_attn_backend=lambda: named, isa="vec")


class Engine(contextlib.ExitStack):
    def __init__(
        self,
        model,
        layers=(full,) * 4,
        *,
        tp=1,
        pp=1,
        layout="LBNHC",
        backend="FLASH_ATTN",
        block=16,
        kernel_block=None,
        blocks=160,
        served="tiny",
    ):
        super().__init__()
        self.config = ours = config.VllmConfig(
            model_config=config.ModelConfig(
                model, max_model_len=MAX_TOKENS, enforce_eager=True, served_model_name=served
            ),
            cache_config=config.CacheConfig(block_size=block, enable_prefix_caching=True),
            kv_transfer_config=config.KVTransferConfig(
                **KVLINK, kv_role="kv_both", kv_load_failure_policy="recompute"
            ),
        )
        ours.scheduler_config.max_num_batched_tokens = 64
        ours.scheduler_config.disable_hybrid_kv_cache_manager = False
        cache = ours.cache_config
        cache.kv_cache_layout, cache.block_size = layout, block
        cache.num_gpu_blocks = cache.num_gpu_blocks_override = blocks
        cache.mamba_cache_mode = "align" if state in layers else "none"
        self.specs = {f"model.layers.{n}.attn": make(tp, block) for n, make in enumerate(layers)}
        for name, spec in self.specs.items():
            kind = "MAMBA2_ATTN" if isinstance(spec, specs.MambaSpec) else backend
            ours.compilation_config.static_forward_context[name] = _layer(kind)

        self.ranks = [Rank(t, tp, p, pp) for p in range(pp) for t in range(tp)]
        held = [
            {
                name: spec
                for n, (name, spec) in enumerate(self.specs.items())
                if n * pp // len(layers) == rank.pp_rank
            }
            for rank in self.ranks
        ]
        groups = planning.get_global_kv_cache_groups(ours, held)
        plans = planning.get_kv_cache_configs(ours, held, [1 << 30] * len(held), groups)
        self.group = {name: n for n, group in enumerate(groups) for name in group.layer_names}
        plan = kv_cache_utils.generate_scheduler_kv_cache_config(plans)
        size, self.hashed = kv_cache_utils.resolve_kv_cache_block_sizes(plan, ours)
        self.scheduler = Scheduler(
            ours, plan, StructuredOutputManager(ours), block_size=size, hash_block_size=self.hashed
        )
        kv_cache_utils.init_none_hash(sha256)

        kernel = kernel_block and [kernel_block] * len(groups)
        self.tensors = [
            allocate_kv_cache(plan, torch.device("cpu"), KVCacheLayout[layout], kernel)
            for plan in plans
        ]
        for memory in self.memories():
            memory.fill_(UNWRITTEN)
        surveys = list(map(layouts.survey, [ours] * len(plans), plans, self.tensors, self.ranks))
        stages = surveys[::tp]
        self.nodes = [self.enter_context(kvlink.start()) for _ in self.ranks]
        self.workers = [
            Worker(node, layouts.Caches(node, served, tensors, stages, rank), rank, Options())
            for node, tensors, rank in zip(self.nodes, self.tensors, self.ranks, strict=True)
        ]
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {(0, n): Address(node.address) for n, node in enumerate(self.nodes)}
        )
        self.aggregator = KVOutputAggregator(len(self.ranks))
        self.blocks, self.used, self.params = blocks, set(), {}
        self.computed, self.stats = 0, {}

    def memories(self):
        storages = (next(iter(tensors.values())).untyped_storage() for tensors in self.tensors)
        return [torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages]

    def add(self, tokens, params, max_tokens=3):
        sampling = SamplingParams(max_tokens=max_tokens, extra_args={"kv_transfer_params": params})
        hasher = kv_cache_utils.get_request_block_hasher(self.hashed, sha256)
        request = Request(f"r{next(_ids)}", list(tokens), sampling, None, block_hasher=hasher)
        self.scheduler.add_request(request)
        return request.request_id

    def prefill(self, tokens, max_tokens=1):
        id = self.add(tokens, {"do_remote_decode": True}, max_tokens)
        while id not in self.params:
            self.step()
        return self.params[id]

    def decode(self, tokens, params):
        """Returns how many of the prompt's tokens were computed here."""
        self.computed = 0
        self.add(tokens, params, max_tokens=3)
        self.drain()
        return self.computed - 2

    def drain(self):
        deadline = time.monotonic() + 20  # less than a lease
        while self.scheduler.has_requests():
            assert time.monotonic() < deadline, f"{list(self.scheduler.requests)} are left"
            self.step()
            time.sleep(0.001)
        assert self.scheduler.kv_cache_manager.usage == 0

    def step(self):
        step = self.scheduler.schedule()
        orders = pickle.loads(pickle.dumps(step.kv_connector_metadata))
        requests = [self.scheduler.requests[id] for id in step.num_scheduled_tokens]
        for request in requests:
            self.forward(request, step.num_scheduled_tokens[request.request_id])
        outputs = []
        for worker in self.workers:
            worker.start(orders)
            worker.publish(orders)
            ended = KVConnectorOutput(**vars(worker.results()))
            if stats := worker.stats():
                for name, value in stats.reduce().items():
                    self.stats[name] = self.stats.get(name, 0) + value
            ids = [request.request_id for request in requests]
            sampled = [[7] * (r.num_computed_tokens == r.num_tokens) for r in requests]
            index = {id: n for n, id in enumerate(ids)}
            outputs.append(ModelRunnerOutput(ids, index, sampled, kv_connector_output=ended))
        answers = self.scheduler.update_from_output(step, self.aggregator.aggregate(outputs))
        for answer in answers[0].outputs if answers else ():
            if answer.finished:
                self.params[answer.request_id] = answer.kv_transfer_params

    def forward(self, request, count):
        stop = request.num_computed_tokens
        start, self.computed = stop - count, self.computed + count
        history = torch.tensor(request.all_token_ids[:stop]).cumsum(0)
        tables = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        self.used.update(*tables)
        for rank, tensors in zip(self.ranks, self.tensors, strict=True):
            for name, tensor in tensors.items():
                spec, table = self.specs[name], torch.tensor(tables[self.group[name]])
                pages = tensor.view(torch.uint8).unflatten(0, (self.blocks, -1))
                heads, slots, width = pages.shape[2:]
                share = getattr(spec, "num_kv_heads", 1)
                total = 1 if isinstance(spec, specs.MLAAttentionSpec) else KV_HEADS
                first = rank.tp_rank * total // rank.tp_size // share * heads
                cell = 31 * torch.arange(first, first + heads)[:, None] + torch.arange(width)
                right = (history[:, None, None] + cell + 17 * int(name.split(".")[2])) % 251
                right = right.to(torch.uint8)

                at = torch.arange(stop)
                inside = at % spec.block_size
                read, written = at[_first_read(spec, start) : start], at[start:]
                if isinstance(spec, specs.MambaSpec):
                    inside, written = torch.zeros_like(at), at[-1:]
                place = (table[at // spec.block_size], inside // slots, inside % slots)
                block, part, slot = (index[read] for index in place)
                assert torch.equal(pages[block, part, :, slot], right[read]), f"{name} of {rank}"
                block, part, slot = (index[written] for index in place)
                pages[block, part, :, slot] = right[written]

    def assert_wrote_only_its_blocks(self):
        for tensors in self.tensors:
            for tensor in tensors.values():
                pages = tensor.view(torch.uint8).unflatten(0, (self.blocks, -1))
                pages[sorted(self.used - {0})] = UNWRITTEN
        assert all((memory == UNWRITTEN).all() for memory in self.memories())


def _first_read(spec, token):
    if isinstance(spec, specs.MambaSpec):
        return max(0, token - 1)
    if isinstance(spec, specs.SlidingWindowSpec):
        return max(0, token - spec.sliding_window + 1)
    if isinstance(spec, specs.ChunkedLocalAttentionSpec):
        return token - token % spec.attention_chunk_size
    return 0
