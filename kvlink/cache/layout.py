"""From tensors and their axis names to a `Layout`, and what a layout means."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from kvlink.errors import InvalidRequestError
from kvlink.types import MAX_LAYERS, Shard, at_most, whole_number
from kvlink.wire.peer import Layout, Part

NAMED_AXES = ("kv", "block", "token", "head")
_MAX_AXES = 28  # numpy 1 has 32, and a copy adds its own
_MAX_PARTS = 64


class Form(NamedTuple):
    """A tensor without its memory. Strides are in bytes."""

    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def dense(cls, dtype: str, itemsize: int, shape: Sequence[int]) -> "Form":
        shape = at_most("shape", shape, _MAX_AXES)
        sizes = tuple(whole_number("an entry of shape", size, 1) for size in shape)
        strides = tuple(itemsize * math.prod(sizes[i + 1 :]) for i in range(len(sizes)))
        return cls(dtype, itemsize, sizes, strides)


def describe(
    forms: Sequence[Form],
    layers: int,
    axes: str | Sequence[str],
    block_size: int | None,
    shard: Shard | None,
) -> Layout:
    """The layout of `layers` layers that each hold tensors of these forms."""
    if whole_number("layers", layers, 1) > MAX_LAYERS:
        raise InvalidRequestError(f"a cache of {layers} layers is over the limit of {MAX_LAYERS}")
    names = [axes] * len(forms) if isinstance(axes, str) else axes
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise InvalidRequestError(f"axes must be a string or a tuple of them, not {axes!r:.80}")
    if not forms or len(names) != len(forms):
        raise InvalidRequestError(f"axes names {len(names)} tensors, but a layer has {len(forms)}")
    if not isinstance(shard, Shard | None):
        raise InvalidRequestError(f"shard must be a kvlink.Shard, not {shard!r:.80}")
    return _assemble(tuple(map(_part, forms, names)), layers, block_size, shard)


def _assemble(
    parts: tuple[Part, ...], layers: int, block_size: int | None, shard: Shard | None
) -> Layout:
    if len(parts) > _MAX_PARTS:
        raise InvalidRequestError(f"a layer of {len(parts)} tensors is over the limit {_MAX_PARTS}")
    for part in parts:
        _require_tensor(part)
    blocks, tokens, heads = (_common_size(parts, axis) for axis in ("block", "token", "head"))
    assert blocks is not None
    if block_size is not None:
        block_size = whole_number("block_size", block_size, 1)
    if tokens is not None:
        if block_size not in (None, tokens):
            raise InvalidRequestError(f"block_size is {block_size}, but the token axis {tokens}")
        if any("token" not in part.axes for part in parts):
            raise InvalidRequestError("only some tensors have a token axis: register them apart")
        block_size = tokens
    layer_ids = tuple(range(layers))
    if shard is not None:
        layer_ids = _shard_layers(shard, layers)
        if heads not in (None, share := max(1, shard.heads // shard.tp_size)):
            raise InvalidRequestError(
                f"the head axis has {heads} heads, but one of {shard.tp_size} ranks "
                f"holds {share} of {shard.heads}"
            )
    return Layout(parts, layer_ids, blocks, block_size, shard)


@functools.lru_cache(maxsize=256)
def require_sound(layout: Layout) -> None:
    """Refuse a layout from another process that `describe` could not have made.

    Bounds are checked against `blocks` and `block_size`, so the tensors must agree with them.
    """
    remade = _assemble(layout.parts, len(layout.layer_ids), layout.block_size, layout.shard)
    if not layout.layer_ids or layout != remade:
        raise InvalidRequestError(f"a layout contradicts itself: {layout!s:.300}")


def _shard_layers(shard: Shard, entries: int) -> tuple[int, ...]:
    count = shard.layers if shard.layer_ids is None else len(shard.layer_ids)
    if count != entries:
        raise InvalidRequestError(
            f"the cache has {entries} layers, but its shard {count}: layer_ids names one an entry"
        )
    return tuple(range(count) if shard.layer_ids is None else shard.layer_ids)


def _common_size(parts: Sequence[Part], axis: str) -> int | None:
    sizes = {size for part in parts if (size := part.size(axis)) is not None}
    if len(sizes) > 1:
        raise InvalidRequestError(f"a layer's tensors differ in their {axis} axis: {sorted(sizes)}")
    return sizes.pop() if sizes else None


def _part(form: Form, axes: str) -> Part:
    words = ["block" if word == "batch" else word for word in axes.split()]
    for word in words:
        if word not in (*NAMED_AXES, "dim", "*"):
            raise InvalidRequestError(
                f"unknown axis {word!r} in {axes!r}: use kv, block, batch, token, head, dim and *"
            )
        if words.count(word) > 1:
            raise InvalidRequestError(f"axes {axes!r} names {word} twice")
    if "block" not in words:
        raise InvalidRequestError(f"axes {axes!r} has no block (or batch) axis")
    if "*" in words and len(form.shape) >= len(words) - 1:
        at = words.index("*")
        words[at : at + 1] = ["*"] * (len(form.shape) - len(words) + 1)
    if len(words) != len(form.shape):
        raise InvalidRequestError(f"axes {axes!r} does not fit a tensor of shape {form.shape}")
    if 0 in form.shape:
        raise InvalidRequestError(f"a tensor of shape {form.shape} is empty")
    opaque = iter(range(len(words)))
    names = tuple(word if word in NAMED_AXES else str(next(opaque)) for word in words)
    return Part(form.dtype, form.itemsize, names, form.shape, form.strides)


def _require_tensor(part: Part) -> None:
    if len(part.axes) > _MAX_AXES:
        raise InvalidRequestError(f"a tensor has up to {_MAX_AXES} axes, not {len(part.axes)}")
    opaque = [axis for axis in part.axes if axis not in NAMED_AXES]
    if opaque != list(map(str, range(len(opaque)))):
        raise InvalidRequestError(f"unknown axes in {part.axes!s:.200}")
    reach = part.itemsize
    for stride, size in sorted(zip(part.strides, part.shape, strict=True)):
        if size > 1 and stride < reach:
            raise InvalidRequestError(
                f"a tensor of shape {part.shape} overlaps itself (byte strides {part.strides})"
            )
        reach += stride * (size - 1)
    if reach >= 1 << 62:
        raise InvalidRequestError(f"a tensor of shape {part.shape} is larger than any memory")


class Plane(NamedTuple):
    """A part, or one index of its `kv` axis."""

    tensor: int  # which of the layer's tensors
    offset: int  # bytes from that tensor's start
    part: Part


def planes(layout: Layout, *, fused: bool) -> list[Plane]:
    """A layer's parts. Unless `fused`, a `kv` axis becomes a tuple of planes."""
    found = []
    for tensor, part in enumerate(layout.parts):
        count = part.size("kv")
        if fused or count is None:
            found.append(Plane(tensor, 0, part))
            continue
        if count > 1024:
            raise InvalidRequestError(f"a kv axis has {count} entries; 2 are usual")
        kept = [at for at in zip(part.axes, part.shape, part.strides, strict=True) if at[0] != "kv"]
        rest = Part(part.dtype, part.itemsize, *zip(*kept, strict=True))
        found += [Plane(tensor, i * part.stride("kv"), rest) for i in range(count)]
    return found


def has_axis(layout: Layout, axis: str) -> bool:
    return all(axis in part.axes for part in layout.parts)


def width(layout: Layout) -> int:
    """Into how many heads the cache can be cut."""
    return (layout.parts[0].size("head") or 1) if has_axis(layout, "head") else 1


def model_heads(layout: Layout) -> int | None:
    """The whole model's KV heads, if the layout tells."""
    return layout.shard.heads if layout.shard else _common_size(layout.parts, "head")


def held_heads(layout: Layout, total: int) -> range:
    """Which of the model's `total` heads the cache holds."""
    shard = layout.shard
    if shard is None:
        return range(total)
    first = shard.tp_rank * total // shard.tp_size
    return range(first, first + max(1, total // shard.tp_size))


def is_stage(layout: Layout) -> bool:
    return layout.shard is not None and layout.shard.pp_size > 1


def reach(part: Part) -> int:
    """Bytes from a tensor's first to past its last."""
    return part.itemsize + sum((n - 1) * s for n, s in zip(part.shape, part.strides, strict=True))


def nbytes(layout: Layout) -> int:
    return len(layout.layer_ids) * sum(p.itemsize * math.prod(p.shape) for p in layout.parts)


def axes_text(part: Part) -> str:
    return " ".join(axis if axis in NAMED_AXES else "*" for axis in part.axes)


def summary(layout: Layout) -> dict[str, Any]:
    """The layout as plain data. Fields of a layer with several tensors are lists."""

    def each(values: list[Any]) -> Any:
        return values if len(values) > 1 else values[0]

    return {
        "layers": list(layout.layer_ids),
        "blocks": layout.blocks,
        "block_size": layout.block_size,
        "dtype": each([part.dtype for part in layout.parts]),
        "axes": each([axes_text(part) for part in layout.parts]),
        "shape": each([list(part.shape) for part in layout.parts]),
        "shard": msgspec.json.decode(msgspec.json.encode(layout.shard)),
    }
