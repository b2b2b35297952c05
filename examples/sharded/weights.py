"""Cut a Hugging Face GPT-2 or Llama into the weights of each rank."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

import kvlink


class Parallel(NamedTuple):
    """A deployment's sizes. Its ranks are numbered stage by stage."""

    tp: int
    pp: int

    @classmethod
    def parse(cls, text: str) -> "Parallel":
        found = re.fullmatch(r"(?:tp([1-9]\d?))?(?:pp([1-9]\d?))?", text)
        if not text or not found:
            raise ValueError(f"{text!r} is not a parallelism such as tp2, pp4 or tp2pp2")
        return cls(int(found[1] or 1), int(found[2] or 1))


class Affine(NamedTuple):
    """A linear map with a weight of [outputs, inputs], or a norm's scale and shift."""

    weight: Tensor
    bias: Tensor | None

    def outputs(self, index: int, count: int) -> "Affine":
        """One of `count` shares of the outputs."""
        bias = None if self.bias is None else self.bias.tensor_split(count)[index].clone()
        return Affine(self.weight.tensor_split(count)[index].clone(), bias)

    def inputs(self, index: int, count: int) -> "Affine":
        """One of `count` shares of the inputs. Their results add up, so one has the bias."""
        weight = self.weight.tensor_split(count, dim=1)[index].clone()
        return Affine(weight, None if index else self.bias)


@dataclass
class Layer:
    attention_norm: Affine
    query: Affine
    key: Affine
    value: Affine
    out: Affine
    mlp_norm: Affine
    up: Affine
    gate: Affine | None
    down: Affine
    scale: float


@dataclass
class Weights:
    """The whole model, or what one rank has of it."""

    shard: kvlink.Shard
    hidden: int
    head_size: int
    eps: float
    layers: list[Layer]
    embedding: Tensor | None  # the first stage's
    positions: Tensor | None  # GPT-2's, on the first stage
    frequencies: Tensor | None  # Llama's rotary ones
    final_norm: Affine | None  # the last stage's, like `head`
    head: Tensor | None

    def split(self, parallel: Parallel) -> list["Weights"]:
        """Each rank's weights. Stages are uneven where the layers do not divide."""
        heads = len(self.layers[0].query.weight) // self.head_size
        if heads % parallel.tp:
            raise ValueError(f"{heads} attention heads do not divide over tp{parallel.tp}")
        if parallel.pp > len(self.layers):
            raise ValueError(f"{len(self.layers)} layers are too few for pp{parallel.pp}")
        return [
            self._of(tp, pp, parallel) for pp in range(parallel.pp) for tp in range(parallel.tp)
        ]

    def _of(self, tp_rank: int, pp_rank: int, parallel: Parallel) -> "Weights":
        (tp, pp), count, heads = parallel, len(self.layers), self.shard.heads
        ids = range(count * pp_rank // pp, count * (pp_rank + 1) // pp)
        shard = kvlink.Shard(count, heads, tp_rank, tp, pp_rank, pp, ids)
        kv_shares = min(tp, heads)  # with more ranks than KV heads, the heads repeat
        kv_share = tp_rank * kv_shares // tp
        layers = [
            replace(
                layer,
                query=layer.query.outputs(tp_rank, tp),
                key=layer.key.outputs(kv_share, kv_shares),
                value=layer.value.outputs(kv_share, kv_shares),
                out=layer.out.inputs(tp_rank, tp),
                up=layer.up.outputs(tp_rank, tp),
                gate=layer.gate and layer.gate.outputs(tp_rank, tp),
                down=layer.down.inputs(tp_rank, tp),
            )
            for layer in self.layers[ids.start : ids.stop]
        ]
        part = replace(self, shard=shard, layers=layers)
        if pp_rank > 0:
            part.embedding = part.positions = None
        if pp_rank < pp - 1:
            part.final_norm = part.head = None
        return part


def read(model: Any) -> Weights:
    """The weights of a float32 GPT2LMHeadModel or LlamaForCausalLM."""
    kind = model.config.model_type
    if kind not in ("gpt2", "llama"):
        raise ValueError(f"this example runs gpt2 and llama models, not {kind!r}")
    return _gpt2(model) if kind == "gpt2" else _llama(model)


def _affine(module: Any, *, transposed: bool = False) -> Affine:
    weight, bias = module.weight.detach(), getattr(module, "bias", None)
    return Affine(weight.T if transposed else weight, None if bias is None else bias.detach())


def _require(name: str, value: str, *known: str) -> None:
    if value not in known:
        raise ValueError(f"this example needs {name} {' or '.join(known)}, not {value!r}")


def _gpt2(model: Any) -> Weights:
    config, body = model.config, model.transformer
    _require("activation_function", config.activation_function, "gelu_new")
    head_size = config.n_embd // config.n_head
    scale = head_size**-0.5 if config.scale_attn_weights else 1.0
    layers = []
    for depth, block in enumerate(body.h, 1):
        fused = _affine(block.attn.c_attn, transposed=True)
        layers.append(
            Layer(
                attention_norm=_affine(block.ln_1),
                query=fused.outputs(0, 3),
                key=fused.outputs(1, 3),
                value=fused.outputs(2, 3),
                out=_affine(block.attn.c_proj, transposed=True),
                mlp_norm=_affine(block.ln_2),
                up=_affine(block.mlp.c_fc, transposed=True),
                gate=None,
                down=_affine(block.mlp.c_proj, transposed=True),
                scale=scale / depth if config.scale_attn_by_inverse_layer_idx else scale,
            )
        )
    return Weights(
        shard=kvlink.Shard(len(layers), config.n_head),
        hidden=config.n_embd,
        head_size=head_size,
        eps=config.layer_norm_epsilon,
        layers=layers,
        embedding=body.wte.weight.detach(),
        positions=body.wpe.weight.detach(),
        frequencies=None,
        final_norm=_affine(body.ln_f),
        head=model.lm_head.weight.detach(),
    )


def _llama(model: Any) -> Weights:
    config, body = model.config, model.model
    _require("hidden_act", config.hidden_act, "silu")
    _require("rope_type", body.rotary_emb.rope_type, "default", "linear", "llama3")
    layers = [
        Layer(
            attention_norm=_affine(block.input_layernorm),
            query=_affine(block.self_attn.q_proj),
            key=_affine(block.self_attn.k_proj),
            value=_affine(block.self_attn.v_proj),
            out=_affine(block.self_attn.o_proj),
            mlp_norm=_affine(block.post_attention_layernorm),
            up=_affine(block.mlp.up_proj),
            gate=_affine(block.mlp.gate_proj),
            down=_affine(block.mlp.down_proj),
            scale=block.self_attn.scaling,
        )
        for block in body.layers
    ]
    return Weights(
        shard=kvlink.Shard(len(layers), config.num_key_value_heads),
        hidden=config.hidden_size,
        head_size=config.head_dim,
        eps=config.rms_norm_eps,
        layers=layers,
        embedding=body.embed_tokens.weight.detach(),
        positions=None,
        frequencies=body.rotary_emb.inv_freq,
        final_norm=_affine(body.norm),
        head=model.lm_head.weight.detach(),
    )
