"""A prompt's way from a prefill process to a decoder, and the decoder's pool."""

import functools
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from transformers import DynamicCache, PreTrainedModel

from kvlink import (
    BlockPool,
    Cache,
    Client,
    DeadlineError,
    Handle,
    IncompatibleError,
    KeyInfo,
    Lease,
    Link,
    NotFoundError,
    Region,
    TransferResult,
)
from kvlink.engines.transformers.model import (
    AXES,
    cannot_carry,
    check_model,
    check_pool,
    check_prompt,
    check_reusable,
    digest,
    generate_inputs,
    layers_of_turn,
    model_tag,
)

_POLL_S = 0.01  # between look-ups of a key that is not there yet


@dataclass(frozen=True, slots=True, kw_only=True)
class Handover:
    """A request that is ready to decode. Its tensors are the caller's own."""

    inputs: dict[str, Any]  # for `generate`: the prompt plus the first new token, a mask, the cache
    cache: DynamicCache  # the prompt's KV
    finished: bool  # the first new token ends the sequence: there is nothing to generate
    transfer: TransferResult


def prefill(
    node: Client,
    key: str,
    model: PreTrainedModel,
    input_ids: torch.Tensor,
    *,
    ttl_s: float = 30,
    device: str | torch.device = "cpu",
    **options: Any,
) -> Handle[str]:
    """Compute a prompt of shape [1, tokens], publish it under `key`, and return the lease.

    The key appears with the first layer's KV, and each layer can be pulled once it is computed.
    `model.generate` chooses the first new token, and is given `options`. The memory goes when the
    key is pulled, released or expired; `ttl_s` counts from the end of the forward pass. The KV
    waits on `device`: name the model's own to keep it off the host.
    """
    check_model(model)
    check_prompt(model, input_ids)
    one_step = {
        "max_new_tokens": 1,
        "forced_eos_token_id": None,  # this token is the first, not the last
        "return_dict_in_generate": False,
    }
    with ExitStack() as stack:
        publisher = _Publisher(node, key, model, input_ids, ttl_s, device, stack)
        inputs = generate_inputs(input_ids.to(model.device), _Watched(publisher.computed))
        try:
            sequences = model.generate(**(options | one_step | inputs))  # type: ignore[operator]
            return publisher.finish(int(sequences[0, -1]))
        except BaseException:
            publisher.abandon()
            raise


def pull(
    node: Client,
    peer: Link | str,
    key: str,
    model: PreTrainedModel,
    input_ids: torch.Tensor,
    *,
    timeout_s: float = 30,
    wait: bool = False,
    pool: BlockPool | None = None,
    salt: str = "",
    device: str | torch.device = "cpu",
) -> Handover:
    """Take what `prefill` published at `peer` under `key`, which consumes the key.

    A key that holds another prompt, or another model's KV, is refused and stays published. With
    `wait`, a key that is not there yet has `timeout_s` to appear. With a `pool` from `make_pool`,
    the tokens that it holds under `salt` do not move, and those that do move stay in it.
    Without one, the KV lands on `device`.
    """
    check_model(model)
    check_prompt(model, input_ids)
    tags = _tags(model, input_ids)
    if pool is not None:
        check_pool(pool, tags[0])
    layouts = _look_up(node, peer, key, timeout_s, wait).layouts
    if (found := layouts[-1]["tag"]) != tags[1]:
        raise IncompatibleError(
            f"key {key!r} holds the KV of {found!r:.200}, but this side needs {tags[1]!r}"
        )
    layout, tokens = layouts[0], input_ids.shape[1]
    dtype = getattr(torch, layout["dtype"])  # under autocast it is not the model's
    pulled = DynamicCache(config=model.config)
    with ExitStack() as stack:
        if pool is None:
            layers, held = len(layout["layers"]), None
            kv = node.allocate(
                layers, layout["shape"], dtype, axes=AXES, tag=tags[0], device=device
            )
            stack.callback(kv.free)
        else:
            kv, held = pool.cache, stack.enter_context(pool.reserve(input_ids[0], salt=salt))
        parcel = _Parcel.around(node, kv, tags[1], stack)
        into = [held.missing if held else kv.batch(0), parcel.regions()[1]]
        pulling = node.pull(peer, key, into, timeout_s=timeout_s)
        if held:
            held.commit(pulling)
        stack.callback(pulling.cancel)  # if we are interrupted
        for layer, tensor in enumerate(kv.tensors):
            pulling.layer(layer).result()
            if held:  # its blocks, end to end, as one batch row
                tensor = tensor[:, held.blocks].transpose(1, 2).flatten(2, 3)[:, None, :, :tokens]
            pulled.update(tensor[0].to(model.device), tensor[1].to(model.device), layer)  # copies
        moved = pulling.result()
        transfer = replace(moved, nbytes=moved.nbytes - torch.int64.itemsize)  # the KV alone
        first_token = int(parcel.token.tensors[-1])
    sequence = torch.cat([input_ids, input_ids.new_full((1, 1), first_token)], dim=1)
    ends = model.generation_config.eos_token_id
    return Handover(
        inputs=generate_inputs(sequence.to(model.device), pulled),
        cache=pulled,
        finished=first_token in (ends if isinstance(ends, list | tuple) else [ends]),
        transfer=transfer,
    )


def make_pool(
    node: Client,
    model: PreTrainedModel,
    blocks: int,
    block_size: int = 16,
    *,
    device: str | torch.device = "cpu",
) -> BlockPool:
    """A decoder's pool, over a new cache for this model's KV. `pool.cache.free()` ends it."""
    check_model(model)
    check_reusable(model)
    token, probe = torch.zeros((1, 1), dtype=torch.long, device=model.device), DynamicCache()
    plain = {"max_new_tokens": 1, "num_beams": 1, "num_return_sequences": 1}
    model.generate(**generate_inputs(token, probe), **plain)  # type: ignore[operator]
    first: Any = probe.layers[0]
    keys = first.keys
    shape, tag = (2, blocks, keys.shape[1], block_size, keys.shape[3]), model_tag(model)
    cache = node.allocate(len(probe.layers), shape, keys.dtype, axes=AXES, tag=tag, device=device)
    return BlockPool(node, cache)


def store(
    pool: BlockPool,
    model: PreTrainedModel,
    sequence: torch.Tensor,
    cache: DynamicCache,
    *,
    salt: str = "",
) -> None:
    """Keep a finished turn, so that the next need not move it. `generate` gave `sequence`, of
    shape [1, tokens], and left its KV in `cache`.
    """
    check_pool(pool, model_tag(model))
    tokens, size = cache.get_seq_length(), pool.block_size
    layers = layers_of_turn(sequence, cache)
    stop = tokens - tokens % size
    with pool.reserve(sequence[0, :stop], salt=salt) as held:
        if held.cached == stop:
            return
        for tensor, layer in zip(pool.cache.tensors, layers, strict=True):
            dropped = tokens - layer.keys.shape[2]
            if dropped > held.cached:  # a sliding window has lost some of what the pool lacks
                return
            span = slice(held.cached - dropped, stop - dropped)
            kv = torch.stack([layer.keys[0, :, span], layer.values[0, :, span]]).detach()
            fresh = held.blocks[held.cached // size :]
            tensor[:, fresh] = torch.unflatten(kv, 2, (-1, size)).transpose(1, 2).to(tensor.device)
        held.commit()


def _look_up(node: Client, peer: Link | str, key: str, timeout_s: float, wait: bool) -> KeyInfo:
    started, left_s = time.monotonic(), timeout_s
    while True:
        try:
            return node.stat(key, peer, timeout_s=left_s)
        except NotFoundError as error:
            if not wait:
                raise
            time.sleep(_POLL_S)
            if (left_s := started + timeout_s - time.monotonic()) <= 0:
                raise DeadlineError(f"key {key!r} did not appear within {timeout_s:g} s") from error


@dataclass(frozen=True, slots=True)
class _Parcel:
    """What a key holds: the KV, and the first new token as one more layer after the model's.

    The KV's tag names only the model, as a pool's does. The token's names the prompt too, and
    every pull compares both.
    """

    kv: Cache
    token: Cache

    @staticmethod
    def around(node: Client, kv: Cache, tag: str, stack: ExitStack) -> "_Parcel":
        """`stack` frees the token. A key or a transfer holds it for as long as that lives."""
        token = node.allocate(len(kv.tensors) + 1, (1, 1), torch.int64, tag=tag)
        stack.callback(token.free)
        return _Parcel(kv, token)

    def regions(self) -> list[Region]:
        return [self.kv.batch(0), self.token.batch(0, layers=[len(self.kv.tensors)])]


class _Watched(DynamicCache):
    """Tells of each update. With no config, sliding-window layers too keep all their tokens."""

    def __init__(self, tell: Callable[[int, torch.Tensor, torch.Tensor], None]) -> None:
        super().__init__()
        self._tell = tell

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        self._tell(layer_idx, keys, values)
        return keys, values


class _Passed:
    """The event for what the host has written itself."""

    def query(self) -> bool:
        return True


class _Publisher:
    """Publishes a forward pass as it runs. No config tells the KV's form: the first layer does."""

    _parcel: _Parcel

    def __init__(
        self,
        node: Client,
        key: str,
        model: PreTrainedModel,
        input_ids: torch.Tensor,
        ttl_s: float,
        device: str | torch.device,
        stack: ExitStack,
    ) -> None:
        self._node, self._key, self._model, self._stack = node, key, model, stack
        self._allocate = functools.partial(node.allocate, axes=AXES, device=device)
        self._ttl_s, self._tokens, self._tags = ttl_s, input_ids.shape[1], _tags(model, input_ids)
        # The decoder half of a model such as BART counts its encoder's layers as its own.
        halved = getattr(model.config, "decoder_layers", None)
        self._layers: int = halved or len(DynamicCache(config=model.config).layers)
        self._missing = set(range(self._layers))
        self._forms: set[tuple[tuple[int, ...], torch.dtype]] = set()
        self._lease: Lease | None = None

    def computed(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """`keys` and `values` are [1, heads, tokens so far, dim]."""
        if keys.shape[-2] < self._tokens:  # the prompt is computed in chunks
            return
        self._check(layer, keys, values)
        if self._lease is None:
            shape, (tag, token_tag) = (2, *keys.shape), self._tags
            kv = self._allocate(self._layers, shape, keys.dtype, tag=tag)
            self._stack.callback(kv.free)
            self._parcel = _Parcel.around(self._node, kv, token_tag, self._stack)
            self._lease = self._publish(layered=True)
        tensor = self._parcel.kv.tensors[layer]
        tensor[0].copy_(keys)
        tensor[1].copy_(values)
        self._missing.remove(layer)
        self._lease.layer_ready(layer)
        self._node.renew(self._key)

    def finish(self, first_token: int) -> Lease:
        if self._lease is None or self._missing:
            raise cannot_carry(self._model, "it leaves layers of the cache empty")
        self._parcel.token.tensors[-1].fill_(first_token)
        try:
            self._node.renew(self._key).result()
        except NotFoundError:
            if self._lease.result() == "expired":  # one layer took longer than ttl_s
                return self._publish(layered=False)
        self._lease.layer_ready(self._layers, _Passed())  # so the client may close at once
        return self._lease

    def abandon(self) -> None:
        if self._lease is not None:
            self._lease.cancel()

    def _publish(self, *, layered: bool) -> Lease:
        regions = self._parcel.regions()
        return self._node.publish(self._key, regions, ttl_s=self._ttl_s, layered=layered)

    def _check(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        sequences, held = len(keys), keys.shape[-2]
        self._forms |= {(tuple(tensor.shape), tensor.dtype) for tensor in (keys, values)}
        if sequences != 1:
            why = f"num_beams or num_return_sequences makes {sequences} sequences, not one"
        elif held != self._tokens:
            why = f"it caches {held} tokens for a prompt of {self._tokens}"
        elif len(self._forms) > 1:
            found = " and ".join(sorted(f"{list(shape)} {dtype}" for shape, dtype in self._forms))
            why = f"its keys and values are not all alike ({found})"
        elif layer not in self._missing:
            why = f"it caches layer {layer} twice, or beyond the {self._layers} of its config"
        else:
            return
        raise cannot_carry(self._model, why)


def _tags(model: PreTrainedModel, input_ids: torch.Tensor) -> tuple[str, str]:
    """Of a parcel's KV, and of its token."""
    tag = model_tag(model)
    return tag, f"{tag}, prompt {digest(input_ids.long())} of {input_ids.shape[1]} tokens"
