"""Between torch tensors and a cache's layout and memory."""

from collections.abc import Sequence
from typing import Any

import torch

from kvlink.cache import layout as layouts
from kvlink.cache.layout import Form
from kvlink.cache.memory import Memory, pack
from kvlink.cache.memory import device as devices
from kvlink.cache.memory.host import Mapped
from kvlink.errors import InvalidRequestError
from kvlink.wire.peer import Layout

Entry = torch.Tensor | Sequence[torch.Tensor]


def dense_form(shape: Sequence[int], dtype: torch.dtype) -> Form:
    if not isinstance(dtype, torch.dtype):
        raise InvalidRequestError(f"dtype must be a torch.dtype, not {dtype!r:.80}")
    if not isinstance(shape, Sequence):
        raise InvalidRequestError(f"shape must be a sequence of sizes, not {shape!r:.80}")
    return Form.dense(_name(dtype), dtype.itemsize, shape)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _form(tensor: torch.Tensor) -> Form:
    if not isinstance(tensor, torch.Tensor):
        raise InvalidRequestError(f"a cache is made of torch tensors, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        raise InvalidRequestError("a cache's tensors must be plain strided ones that have memory")
    if tensor.is_conj() or tensor.is_neg():
        raise InvalidRequestError("a lazily conjugated or negated view does not hold its values")
    size = tensor.element_size()
    # The stride of an axis of one says nothing, and may differ between like tensors.
    strides, inner = [], size
    for count, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        strides.append(stride * size if count > 1 else inner)
        inner = strides[-1] * count
    return Form(_name(tensor.dtype), size, tuple(tensor.shape), tuple(reversed(strides)))


def survey(entries: Sequence[Entry]) -> tuple[list[Form], Memory]:
    """The forms of one layer's tensors, which all layers must share, and where they are."""
    if not entries:
        raise InvalidRequestError("a cache needs at least one layer")
    layers: list[list[Any]] = [list(e) if isinstance(e, tuple | list) else [e] for e in entries]
    forms = [_form(tensor) for tensor in layers[0]]
    for index, layer in enumerate(layers):
        if (found := [_form(tensor) for tensor in layer]) != forms:
            raise InvalidRequestError(
                f"entry {index} differs from entry 0, so register them as two caches: "
                f"{found} against {forms}"
            )
    places = {tensor.device for layer in layers for tensor in layer}
    if len(names := {devices.resolve(place) for place in places}) != 1:
        raise InvalidRequestError(f"a cache's tensors lie on one device, not on {sorted(names)}")
    return forms, devices.TensorMemory(layers, names.pop())


def over(whole: Mapped | torch.Tensor, layout: Layout, dtype: torch.dtype) -> list[torch.Tensor]:
    """An allocated cache's tensors. They keep its memory alive."""
    flat = torch.from_numpy(whole.array()) if isinstance(whole, Mapped) else whole
    part = layout.parts[0]
    return [
        flat[start : start + layouts.reach(part)].view(dtype).view(part.shape)
        for start in pack(layout)[0][:, 0].tolist()
    ]
