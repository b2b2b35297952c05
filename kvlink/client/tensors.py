"""Between torch tensors and a cache's layout and memory."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from kvlink.cache import layout as layouts
from kvlink.cache.layout import Form
from kvlink.cache.memory import Memory, pack
from kvlink.cache.memory import device as devices
from kvlink.cache.memory.host import Mapped
from kvlink.errors import InvalidRequestError
from kvlink.types import MAX_LAYERS, at_most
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


def entries_of(tensors: object) -> list[Entry]:
    """A dict goes by its keys, numbers in them counting as numbers, so that all ends agree."""
    if isinstance(tensors, Mapping):
        tensors = [tensors[key] for key in sorted(tensors, key=_natural)]
    if not isinstance(tensors, Iterable) or getattr(tensors, "ndim", 2) < 2:
        raise InvalidRequestError("tensors must be a list, a dict or a stack, one entry a layer")
    return at_most("tensors", tensors, MAX_LAYERS)


def _natural(key: object) -> list[int | str]:
    return [int(s) if at % 2 else s for at, s in enumerate(re.split(r"([0-9]+)", str(key)))]


def survey(entries: Sequence[Entry]) -> tuple[list[Form], Memory, list[bool]]:
    """The forms of one layer's tensors, which all layers must share, and where they are.

    Empty tensors are left out, so it also says which were kept.
    """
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
    if not any(kept := [0 not in form.shape for form in forms]):
        raise InvalidRequestError(f"a layer's tensors are all empty: {forms}")
    forms = list(itertools.compress(forms, kept))
    layers = [list(itertools.compress(layer, kept)) for layer in layers]
    places = {tensor.device for layer in layers for tensor in layer}
    if len(names := {devices.resolve(place) for place in places}) != 1:
        raise InvalidRequestError(f"a cache's tensors lie on one device, not on {sorted(names)}")
    return forms, devices.TensorMemory(layers, names.pop()), kept


def over(whole: Mapped | torch.Tensor, layout: Layout, dtype: torch.dtype) -> list[torch.Tensor]:
    """An allocated cache's tensors. They keep its memory alive."""
    flat = torch.from_numpy(whole.array()) if isinstance(whole, Mapped) else whole
    part = layout.parts[0]
    return [
        flat[start : start + layouts.reach(part)].view(dtype).view(part.shape)
        for start in pack(layout)[0][:, 0].tolist()
    ]
