"""Engines with no model, for layouts that need a GPU to serve.

The cache groups, tensors, scheduler and aggregation are vLLM's own. The forward pass is ours: it
checks every byte that attention would read, and writes bytes that depend on the tokens so far.
"""

import contextlib
import copy
import dataclasses
import itertools
import pickle
import random
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import SamplingParams, config
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

import kvlink
from kvlink.engines.vllm import options
from kvlink.engines.vllm.layouts import Survey
from kvlink.engines.vllm.releases import RELEASE
from kvlink.engines.vllm.worker import Worker
from kvlink.engines.workers import Rank
from tests.vllm.servers import KV_HEADS, KVLINK

UNWRITTEN, MAX_TOKENS = 255, 512
_ids = itertools.count()


def new_tokens(count):
    return random.Random(next(_ids)).choices(range(512), k=count)


def _planned(policy, name, shape, **params):
    """A layer, as this release's planner takes it."""
    if RELEASE >= "0.35":
        spec = getattr(specs, name or "AttentionSpec")(**shape)
        return getattr(managers, f"{policy}Manager").layer_config(spec, **params)
    return getattr(specs, name or f"{policy}Spec")(**shape, **params)


def spec_of(layer):
    return getattr(layer, "spec", layer)


def full(tp, block, policy="FullAttention", name=None, params=(), heads=KV_HEADS, **more):
    shape = {"num_kv_heads": max(1, heads // tp), "head_size": 8, "dtype": torch.bfloat16}
    return _planned(policy, name, shape | more | {"block_size": block}, **dict(params))


def window(tp, block, tokens=40):
    return full(tp, block, "SlidingWindow", params={"sliding_window": tokens})


def chunked(tp, block):
    return full(tp, block, "ChunkedLocalAttention", params={"attention_chunk_size": 64})


def latent(tp, block, **more):
    return full(tp, block, name="MLAAttentionSpec", heads=1, max_tp_shards=1, **more)


def fp8(tp, block):
    return full(tp, block, dtype=torch.uint8, kv_quant_mode=specs.KVQuantMode.FP8_PER_TENSOR)


def state(tp, block):
    shape = {
        "block_size": block,
        "shapes": ((3, 16 // tp), (4 // tp, 4, 4)),
        "dtypes": (torch.bfloat16, torch.float32),
        "page_size_padded": spec_of(full(tp, block)).page_size_bytes,
    }
    cached = {"enable_prefix_caching": True} if RELEASE >= "0.35" else {"mamba_cache_mode": "align"}
    return _planned("Mamba", "MambaSpec", shape, **cached)


def _layer(backend, scale):
    named = type("Backend", (), {"get_name": staticmethod(lambda: backend)})
    scales = {"_k_scale_float": scale, "_v_scale_float": 1.0}
    return SimpleNamespace(
        get_attn_backend=lambda: named, isa="vec", is_draft_layer=False, **scales
    )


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
        kv_dtype="auto",
        scale=1.0,
        heads=None,
        drafts=False,
        **extra,
    ):
        """`heads` has each layer's KV heads. `drafts` orders a step as with a draft model."""
        super().__init__()
        self.drafts, self.heads = drafts, heads
        self.config = ours = config.VllmConfig(
            model_config=config.ModelConfig(
                model, max_model_len=MAX_TOKENS, enforce_eager=True, served_model_name=served
            ),
            cache_config=config.CacheConfig(block_size=block, enable_prefix_caching=True),
            kv_transfer_config=config.KVTransferConfig(
                **KVLINK,
                kv_role="kv_both",
                kv_load_failure_policy="recompute",
                kv_connector_extra_config=extra,
            ),
        )
        ours.scheduler_config.max_num_batched_tokens = 64
        ours.scheduler_config.disable_hybrid_kv_cache_manager = False
        cache = ours.cache_config
        cache.kv_cache_layout, cache.block_size = layout, block
        cache.num_gpu_blocks = cache.num_gpu_blocks_override = blocks
        cache.cache_dtype = kv_dtype
        if RELEASE < "0.35":
            cache.mamba_cache_mode = "align" if state in layers else "none"
        if heads:
            overrides = [{"total_num_kv_heads": count} for count in heads]
            ours.model_config.model_arch_config.per_layer_overrides = overrides
        self.layers = {f"model.layers.{n}.attn": make(tp, block) for n, make in enumerate(layers)}
        self.specs = {name: spec_of(layer) for name, layer in self.layers.items()}
        for name, spec in self.specs.items():
            kind = "MAMBA2_ATTN" if isinstance(spec, specs.MambaSpec) else backend
            ours.compilation_config.static_forward_context[name] = _layer(kind, scale)

        self.ranks = [Rank(t, tp, p, pp) for p in range(pp) for t in range(tp)]
        held = [
            {
                name: spec
                for n, (name, spec) in enumerate(self.layers.items())
                if n * pp // len(layers) == rank.pp_rank
            }
            for rank in self.ranks
        ]
        groups = planning.get_global_kv_cache_groups(ours, held)
        plans = planning.get_kv_cache_configs(ours, held, [1 << 30] * len(held), groups)
        self.group = {name: n for n, group in enumerate(groups) for name in group.layer_names}
        plan = kv_cache_utils.generate_scheduler_kv_cache_config(plans)
        size, self.hashed = kv_cache_utils.resolve_kv_cache_block_sizes(plan, ours)
        plan.hash_block_size = self.hashed
        if RELEASE >= "0.35":
            plan.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(
                plan, ours, size, self.hashed
            )
        self.scheduler = Scheduler(ours, plan, StructuredOutputManager(ours), size, self.hashed)
        kv_cache_utils.init_none_hash(sha256)

        kernel = kernel_block and [kernel_block] * len(groups)
        self.tensors = [
            allocate_kv_cache(plan, torch.device("cpu"), KVCacheLayout[layout], kernel)
            for plan in plans
        ]
        for memory in self.memories():
            memory.fill_(UNWRITTEN)
        parsed, places = (
            options.parse(extra),
            list(zip(plans, self.ranks, self.tensors, strict=True)),
        )

        def stages(survey):
            return [
                survey._replace(kv_cache_config=plan, rank=rank).kinds(tensors)
                for plan, rank, tensors in places[::tp]
            ]

        self.nodes = [self.enter_context(kvlink.start()) for _ in self.ranks]
        self.workers = [
            Worker(node, Survey(ours, plan, rank, parsed.split_kv), tensors, parsed, stages)
            for node, (plan, rank, tensors) in zip(self.nodes, places, strict=True)
        ]
        for worker in self.workers:
            self.callback(worker.close)
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {(0, n): worker.greeting for n, worker in enumerate(self.workers)}
        )
        self.callback(self.scheduler.connector.shutdown)
        self.aggregator = KVOutputAggregator(len(self.ranks))
        self.blocks, self.used, self.params = blocks, set(), {}
        self.computed, self.stats = 0, Counter()

    def memories(self):
        storages = (next(iter(tensors.values())).untyped_storage() for tensors in self.tensors)
        return [torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages]

    def request(self, tokens, params=None, max_tokens=3, id=None, **more):
        sampling = SamplingParams(max_tokens=max_tokens, extra_args={"kv_transfer_params": params})
        hasher = kv_cache_utils.get_request_block_hasher(self.hashed, sha256)
        id = id or f"r{next(_ids)}"
        return Request(id, list(tokens), sampling, None, block_hasher=hasher, **more)

    def add(self, *args, **more):
        self.scheduler.add_request(request := self.request(*args, **more))
        return request.request_id

    def prefill(self, tokens, max_tokens=1, **more):
        return self.answer(self.add(tokens, {"do_remote_decode": True}, max_tokens, **more))

    def answer(self, id):
        while id not in self.params:
            self.step()
        return self.params[id]

    def decode(self, tokens, params, **more):
        """Returns how many of the prompt's tokens were computed here."""
        self.computed = 0
        self.add(tokens, params, max_tokens=3, **more)
        self.drain()
        return self.computed - 2

    def drain(self):
        deadline = time.monotonic() + 20  # less than a lease
        while self.scheduler.has_requests():
            assert time.monotonic() < deadline, f"{list(self.scheduler.requests)} are left"
            self.step()
            time.sleep(0.001)
        assert self.scheduler.kv_cache_manager.usage == 0

    def step(self, seconds=0):
        """Its forward pass takes `seconds`."""
        step = self.scheduler.schedule()
        orders = pickle.loads(pickle.dumps(step.kv_connector_metadata))
        requests = [self.scheduler.requests[id] for id in step.num_scheduled_tokens]
        for worker in self.workers:
            worker.begin(orders)
        time.sleep(seconds)
        for request in requests:
            self.forward(request, step.num_scheduled_tokens[request.request_id])
        outputs = []
        for worker in self.workers:
            worker.pull(orders)
            if not self.drafts:
                worker.publish()
            ended = KVConnectorOutput(**dataclasses.asdict(worker.results()))
            ended.kv_connector_worker_meta = worker.report()
            worker.publish()
            self.count(worker.stats)
            ids = [request.request_id for request in requests]
            sampled = [[7] * (r.num_computed_tokens == r.num_tokens) for r in requests]
            index = {id: n for n, id in enumerate(ids)}
            rows = (ids, index, sampled) if RELEASE == "0.33" else (ids, sampled)
            outputs.append(ModelRunnerOutput(*rows, kv_connector_output=ended))
        with mock.patch.object(self.scheduler.connector, "get_kv_connector_stats", lambda: None):
            answers = self.scheduler.update_from_output(step, self.aggregator.aggregate(outputs))
        self.count(self.scheduler.connector._stats)
        for answer in answers[0].outputs if answers else ():
            if answer.finished:
                self.params[answer.request_id] = copy.deepcopy(answer.kv_transfer_params)

    def count(self, stats):
        if taken := stats.take():
            self.stats.update(taken.reduce())

    def troubles(self):
        """The counts that stay at zero on healthy traffic."""
        return {k: n for k, n in self.stats.items() if n and ("." in k or k == "expired_leases")}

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
                total = self.heads[int(name.split(".")[2])] if self.heads else total
                first = rank.tp_rank * total // rank.tp_size // share * heads
                cell = 31 * torch.arange(first, first + heads)[:, None] + torch.arange(width)
                right = (history[:, None, None] + cell + 17 * int(name.split(".")[2])) % 251
                right = right.to(torch.uint8)

                at = torch.arange(stop)
                inside = at % spec.block_size
                read, written = at[_first_read(self.layers[name], start) : start], at[start:]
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


def _first_read(layer, token):
    params = layer.manager_config.params if RELEASE >= "0.35" else layer
    if isinstance(spec_of(layer), specs.MambaSpec):
        return max(0, token - 1)
    if size := getattr(params, "sliding_window", None):
        return max(0, token - size + 1)
    if size := getattr(params, "attention_chunk_size", None):
        return token - token % size
    return 0
