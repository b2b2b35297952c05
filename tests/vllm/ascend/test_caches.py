"""Caches that vllm-ascend has planned and allocated for real models, on the stand-in NPU."""

import contextlib
import json
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch
from standin.tensors import Tensor
from torch.utils._pytree import tree_map
from vllm import distributed
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed import kv_transfer
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, MambaSpec
from vllm.v1.worker import worker_base
from vllm_ascend import utils
from vllm_ascend.platform import NPUPlatform
from vllm_ascend.worker.utils import prepare_ascend_kernel_block_sizes
from vllm_ascend.worker.v2 import attn_utils

import kvlink
from kvlink.engines.vllm import KVLinkConnector
from kvlink.engines.vllm.caches import Caches
from kvlink.engines.vllm.groups import require_supported
from kvlink.engines.vllm.layouts import Survey
from kvlink.engines.vllm.messages import Names, Orders, Publish, Pull, Span, Ticket
from kvlink.engines.workers import Rank

HEADS, DIM = 4, 128
TINY = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "vocab_size": 256,
    "dtype": "bfloat16",
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "max_position_embeddings": 1024,
}
GQA = {"num_key_value_heads": HEADS, "head_dim": DIM}
MLA = {
    "kv_lora_rank": 512,
    "q_lora_rank": 256,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "num_key_value_heads": 8,
    "first_k_dense_replace": 2,
}
INDEXER = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
MODELS = {
    "Llama": GQA | {"model_type": "llama"},
    "Gemma2": GQA | {"model_type": "gemma2", "sliding_window": 256},
    "DeepseekV3": MLA | {"model_type": "deepseek_v3"},
    "DeepseekV32": MLA | INDEXER | {"model_type": "deepseek_v32"},
    "Qwen3_5": GQA
    | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]},
}


def allocated(folder, model, tp, layout, **args):
    """A rank's config, plan and tensors. A rank of GQA is built as a model with fewer heads."""
    hf = TINY | MODELS[model] | {"architectures": [f"{model}ForCausalLM"]}
    if "head_dim" in hf:
        hf["num_key_value_heads"] //= tp
    (folder / "config.json").write_text(json.dumps(hf))
    config = EngineArgs(
        model=str(folder),
        served_model_name="tiny",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=1024,
        max_num_seqs=4,
        kv_transfer_config=KVTransferConfig(kv_connector="KVLinkConnector", kv_role="kv_consumer"),
        **args,
    ).create_engine_config()
    with set_current_vllm_config(config):
        utils.register_ascend_customop(config)
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        with set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
            initialize_model(config)
        NPUPlatform.update_block_size_for_backend(config)
        layers = attn_utils.get_kv_cache_layer_configs(config)
        backends = worker_base.get_current_attn_backends(config)
        able = [each.name for each in worker_base.get_supported_kv_cache_layouts(backends)]
        chosen = resolve_kv_cache_layout(config, [[layout] if layout else able], [*layers.values()])
        groups = planning.get_global_kv_cache_groups(config, [layers])
        (plan,) = planning.get_kv_cache_configs(config, [layers], [32 << 20], groups)
        plan.kv_cache_layout = chosen.name
        attention = attn_utils._resolve_cache_attention_groups(config, plan, ())[2]
        by_group = [[a for a in attention if a.kv_cache_group_id == n] for n in range(len(groups))]
        sizes = prepare_ascend_kernel_block_sizes(plan, by_group)
        tensors = attn_utils.allocate_kv_cache_main(plan, torch.device("cpu"), chosen, sizes)
    return config, plan, tensors


class Side:
    """One worker. Its memory starts as random bytes."""

    def __init__(self, node, config, plan, tensors, rank, split_kv=False):
        require_supported(config, plan)
        self.node, self.plan, self.rank, self.tensors = node, plan, rank, tensors
        self.config, survey = config, Survey(config, plan, rank, split_kv)
        self.theirs = tensors if split_kv else tree_map(lambda host: Tensor(host, 0), tensors)
        kinds = survey.kinds(self.theirs)
        self.caches = Caches(node, Names("tiny", "auto"), self.theirs, [kinds], rank)
        parts = [t for each in tensors.values() for t in ([each] if split_kv else each)]
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in parts}
        self.memories = [torch.empty(0, dtype=torch.uint8).set_(s) for s in storages.values()]
        for memory in self.memories:
            memory.random_(64)  # which makes no NaN

    def spans(self, first):
        """Each group has blocks of its own, from `first` on, since groups share memory."""
        spans = {}
        for n, group in enumerate(self.plan.kv_cache_groups):
            block = first + 2 * n
            if isinstance(group.distinct_specs[0], MambaSpec):
                spans[n] = Span(range(199, 200), [block])
            else:
                spans[n] = Span(range(200), [block + 1, block][: -(-200 // group.block_size)])
        return spans

    def pages(self, first):
        """Views of the spans, by plain indexing: states, or [token, head, dim] of kernel blocks."""
        spans = self.spans(first)
        for n, group in enumerate(self.plan.kv_cache_groups):
            for name, spec in group.kv_cache_specs.items():
                entry = self.tensors[name]
                if isinstance(spec, MambaSpec):
                    yield from (part[spans[n].blocks[0]] for part in entry)
                    continue
                for part in entry.chunk(2, -1) if torch.is_tensor(entry) else entry:
                    part = part if part.shape[1] == 128 else part.transpose(1, 2)
                    for token, count in ((0, 128), (128, 72)):
                        block, inside = divmod(token, group.block_size)
                        row = (spans[n].blocks[block] * group.block_size + inside) // 128
                        yield part[row, :count]


@pytest.fixture
def side(tmp_path_factory, mocked_npu):
    with contextlib.ExitStack() as stack:

        def make(model, rank=0, tp=1, layout=None, cuda=False, **args):
            with mocked_npu():
                found = allocated(tmp_path_factory.mktemp("model"), model, tp, layout, **args)
            node = stack.enter_context(kvlink.start())
            return Side(node, *(as_on_cuda(*found) if cuda else found), Rank(rank, tp), cuda)

        yield make


def as_on_cuda(config, plan, tensors):
    """The same Llama as FlashAttention keeps it: K and V side by side, with vLLM's own spec."""
    backend = type("Backend", (), {"get_name": staticmethod(lambda: "FLASH_ATTN")})
    spec = AttentionSpec(block_size=128, num_kv_heads=HEADS, head_size=DIM, dtype=torch.bfloat16)
    layers = dict.fromkeys(tensors, FullAttentionManager.layer_config(spec))
    plan.kv_cache_groups = [KVCacheGroup.from_layers(layers)]
    for name in tensors:
        layer = SimpleNamespace(get_attn_backend=lambda: backend)
        config.compilation_config.static_forward_context[name] = layer
    shape = (plan.num_blocks, HEADS, 128, 2 * DIM)
    return config, plan, {name: torch.empty(shape, dtype=torch.bfloat16) for name in tensors}


def assert_hands_over(sources, targets, *, sharded):
    for source in sources:
        source.node.publish("k", source.caches.regions(source.spans(1)))
    wanted = [
        torch.cat(shares, 1) if sharded else shares[0]
        for shares in zip(*(source.pages(1) for source in sources), strict=True)
    ]
    for target in targets:
        before = [memory.clone() for memory in target.memories]
        old = [page.clone() for page in target.pages(2)]
        regions = target.caches.regions(target.spans(2))
        target.node.pull([source.node.address for source in sources], "k", regions).result(30)
        for page, whole, was in zip(target.pages(2), wanted, old, strict=True):
            share = whole.chunk(len(targets), 1)[target.rank.tp_rank] if sharded else whole
            assert torch.equal(page, share) and not torch.equal(page, was)
            page.copy_(was)
        assert all(map(torch.equal, before, target.memories)), "it wrote beside its blocks"


@pytest.mark.parametrize(
    ("model", "source_tp", "target_tp"),
    [
        ("Llama", 1, 2),
        ("Llama", 2, 1),
        ("Gemma2", 1, 2),
        ("DeepseekV3", 2, 1),
        ("DeepseekV32", 1, 2),
        ("Qwen3_5", 1, 1),
    ],
)
def test_every_kind_of_cache_moves(side, model, source_tp, target_tp):
    sources, targets = ([side(model, n, tp) for n in range(tp)] for tp in (source_tp, target_tp))
    assert_hands_over(sources, targets, sharded=model in ("Llama", "Gemma2"))


@pytest.mark.parametrize("model", MODELS)
def test_the_connector_starts_on_both_sides_and_carries_out_a_hand_over(side, model):
    source, target = sides = side(model), side(model)
    with contextlib.ExitStack() as stack:
        workers, schedulers = [], []
        for each in sides:
            for role, made in (("WORKER", workers), ("SCHEDULER", schedulers)):
                made.append(KVLinkConnector(each.config, KVConnectorRole[role], each.plan))
                stack.callback(made[-1].shutdown)
            with patch.object(kv_transfer, "get_kv_transfer_group", lambda: workers[-1]):
                workers[-1].register_kv_caches(each.theirs)
            schedulers[-1].bind_kv_cache_manager(manager_of(each))
            greeting = workers[-1].get_handshake_metadata()
            schedulers[-1].set_xfer_handshake_metadata_pp_aware({(0, 0): greeting})
        prefill, decode = workers
        prefill.bind_connector_metadata(Orders(publish={"r": Publish("k", source.spans(1), None)}))
        prefill.wait_for_save()
        server = schedulers[0]._server
        ticket = Ticket("k", server.peers, 200, 30, server.whole)
        names = schedulers[1]._server.names_for(ticket)
        decode.bind_connector_metadata(
            Orders(pull={"r": Pull(ticket, target.spans(2), names, None)})
        )
        decode.start_load_kv(None)
        decode._worker._pulls["r"][0].exception(30)
        results = decode.get_transfer_results(set())
        assert results.finished_recving == {"r"} and not results.failed_recving
        assert all(map(torch.equal, source.pages(1), target.pages(2)))


def manager_of(side):
    plan = kv_cache_utils.generate_scheduler_kv_cache_config([side.plan])
    size, hashed = kv_cache_utils.resolve_kv_cache_block_sizes(plan, side.config)
    plan.hash_block_size = hashed
    plan.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(
        plan, side.config, size, hashed
    )
    side.config.cache_config.num_gpu_blocks = plan.num_blocks
    with patch.object(side.config, "kv_transfer_config", None):
        return Scheduler(side.config, plan, MagicMock(), size, hashed).kv_cache_manager


def test_token_first_feeds_head_first(side):
    source, target = side("Llama", layout="LBNHC"), side("Llama", layout="LBHNC")
    assert [next(iter(each.tensors.values()))[0].shape[1] for each in (source, target)] == [128, 4]
    assert_hands_over([source], [target], sharded=True)


@pytest.mark.parametrize("prefill", ["Ascend", "CUDA"])
def test_ascend_and_cuda_feed_each_other_with_split_kv(side, prefill):
    sides = [side("Llama", n, 2) for n in range(2)], [side("Llama", cuda=True)]
    assert_hands_over(*(sides if prefill == "Ascend" else sides[::-1]), sharded=True)


def test_a_cache_that_is_tiled_inside_its_tensors_is_refused_at_start_up(side):
    with pytest.raises(kvlink.IncompatibleError, match="enable_kv_nz"):
        side("DeepseekV3", additional_config={"enable_kv_nz": True})
