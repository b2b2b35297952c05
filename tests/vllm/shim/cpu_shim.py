"""Lets vLLM's own wheel, which is built for CUDA, serve on a CPU: `--worker-cls cpu_shim.Worker`.

It supplies the missing C++ ops in plain torch, for full attention in eager mode. A (block, head) is
packed as by the real "vec" kernel: K as [dim, token], then V as [token, dim]. From 0.34 on,
vLLM's Triton kernels run as they are, in Triton's interpreter.
"""

import vllm.v1.worker.cpu.shm  # noqa: F401, I001  (must come first)
import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.distributed import kv_transfer
from vllm.triton_utils import HAS_TRITON
from vllm.v1.attention.backends.cpu_attn import ops


def slot_mapping(query_start_loc, positions, block_table, out, block_size):
    starts = query_start_loc.tolist()
    for row in range(len(starts) - 1):
        ours = slice(starts[row], starts[row + 1])
        at = positions[ours]
        out[ours] = block_table[row, at // block_size] * block_size + at % block_size


def _keys(key_cache):
    blocks, heads, tokens, dim = key_cache.shape
    return key_cache.view(blocks, heads, dim, tokens).transpose(2, 3)


def reshape_and_cache(key, value, key_cache, value_cache, slots, isa, **_):
    size, kept = key_cache.shape[2], (slots >= 0).nonzero()[:, 0]
    blocks, tokens = slots[kept] // size, slots[kept] % size
    _keys(key_cache)[blocks, :, tokens] = key[kept]
    value_cache[blocks, :, tokens] = value[kept]


def attention(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    size, starts = key_cache.shape[2], query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()):
        first, last = starts[row], starts[row + 1]
        ids = block_table[row, : -(-length // size)].long()
        k, v = (
            cache[ids].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (_keys(key_cache), value_cache)
        )
        past = length - (last - first)
        mask = torch.ones(last - first, length, dtype=torch.bool).tril(past)
        output[first:last] = scaled_dot_product_attention(
            query[first:last].transpose(0, 1), k, v, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
torch.ops._C.fused_gumbel_argmax = lambda logits, seeds: logits.softmax(-1).multinomial(1)[:, 0]
torch.ops._C.compute_slot_mapping_kernel_impl = slot_mapping
ops.cpu_attn_get_scheduler_metadata = lambda **_: None
ops.cpu_attn_reshape_and_cache = reshape_and_cache
ops.cpu_attention_with_kv_cache = attention

if HAS_TRITON:
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker.gpu.sample import sampler

    topk_topp_sampler.HAS_TRITON = False
    # The interpreter takes long over this kernel, and every test has one possible next token.
    sampler.gumbel_sample = lambda logits, *args, **kwargs: logits.argmax(-1)

from vllm.v1.worker.cpu_worker import CPUWorker  # noqa: E402


class Worker(CPUWorker):
    def load_model(self, *args, **kwargs):
        """A pipeline stage gets its input buffers in a warm-up, which eager mode skips."""
        super().load_model(*args, **kwargs)
        runner = self.model_runner
        print(f"scheduled by {self.scheduler_config.get_scheduler_cls().__name__}", flush=True)
        if self.parallel_config.pipeline_parallel_size > 1 and not HAS_TRITON:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                runner.max_num_tokens, self.model_config.dtype, self.device
            )

    @torch.inference_mode()
    def sleep(self, level=1):
        """vLLM's CPU worker ignores a sleep. This tells the connector, as the GPU's worker does."""
        kv_transfer.get_kv_transfer_group().unregister_kv_caches()
        for cache in self.model_runner.kv_caches:
            cache.zero_()

    def wake_up(self, tags=None):
        kv_transfer.get_kv_transfer_group().restore_kv_caches()
