"""The public value types. None of them needs torch."""

import array
import hashlib
import itertools
import operator
import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvlink.errors import InvalidRequestError

Ints = NDArray[np.int64]
TokenRange = tuple[int, int]  # start and stop
BlockIds = Iterable[int] | Any  # any sequence of integers: a list, a range, an array, a tensor
Tokens = int | range | None

_INT_LIMIT = 1 << 62

# Fixed ceilings, which hold before any daemon's settings are known.
MAX_BLOCKS = 1 << 22  # of a region
MAX_LAYERS = 1 << 16  # of a model; its heads and ranks too
MAX_REGIONS = 1 << 12  # of a key or a transfer
MAX_PREFIX_TOKENS = 1 << 21
MAX_EXTRAS = 1 << 16

LayerIds = Annotated[
    tuple[Annotated[int, msgspec.Meta(ge=0, le=_INT_LIMIT)], ...],
    msgspec.Meta(max_length=MAX_LAYERS),
]


def whole_number(name: str, value: Any, least: int = 0) -> int:
    if type(value) is int and least <= value < _INT_LIMIT:
        return value
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise InvalidRequestError(f"{name} must be a whole number, not {value!r:.80}")
    if not least <= number < _INT_LIMIT:
        shown = number if number.bit_length() < 256 else f"one of {number.bit_length()} bits"
        raise InvalidRequestError(f"{name} must be from {least} to 2**62, not {shown}")
    return number


def at_most(name: str, items: Iterable[Any], most: int) -> list[Any]:
    """`items` as a list. Too many are refused before they are built, even if they never end."""
    if isinstance(items, range):  # whose len() can overflow
        over = bool(items[most:])
    else:
        over = isinstance(items, Sized) and len(items) > most
    found = [] if over else list(itertools.islice(items, most + 1))
    if over or len(found) > most:
        raise InvalidRequestError(f"{name} has more than {most} entries, which is the limit")
    return found


def layer_list(name: str, layers: Iterable[int]) -> tuple[int, ...]:
    try:
        entry = f"an entry of {name}"
        ids = tuple(whole_number(entry, layer) for layer in at_most(name, layers, MAX_LAYERS))
    except TypeError:
        raise InvalidRequestError(
            f"{name} must be a sequence of layer ids, not {layers!r:.80}"
        ) from None
    if len(set(ids)) != len(ids):
        raise InvalidRequestError(f"{name} names a layer twice: {list(ids)!s:.200}")
    return ids


class Shard(msgspec.Struct, frozen=True):
    """Where a cache sits in the whole model, which has `layers` layers and `heads` KV heads.

    Heads repeat when `tp_size > heads`: 2 heads on 4 ranks are 0, 0, 1, 1. MLA is `heads=1`.
    `layer_ids` gives each entry's global layer, and is needed when `pp_size > 1`.
    """

    layers: int
    heads: int
    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    layer_ids: Sequence[int] | None = None

    def __post_init__(self) -> None:
        for name in ("layers", "heads", "tp_rank", "tp_size", "pp_rank", "pp_size"):
            number = whole_number(name, getattr(self, name), 0 if name.endswith("rank") else 1)
            if number > MAX_LAYERS:
                raise InvalidRequestError(f"{name} is {number}, over the limit of {MAX_LAYERS}")
            msgspec.structs.force_setattr(self, name, number)
        ranks = ("tp", self.tp_rank, self.tp_size), ("pp", self.pp_rank, self.pp_size)
        for kind, rank, size in ranks:
            if rank >= size:
                raise InvalidRequestError(f"{kind}_rank {rank} is outside {kind}_size {size}")
        if self.heads % self.tp_size and self.tp_size % self.heads:
            raise InvalidRequestError(
                f"{self.heads} heads neither divide nor repeat evenly over tp_size {self.tp_size}"
            )
        if self.layer_ids is not None:
            ids = layer_list("layer_ids", self.layer_ids)
            msgspec.structs.force_setattr(self, "layer_ids", ids)
            if ids and max(ids) >= self.layers:
                raise InvalidRequestError(
                    f"layer_ids names layer {max(ids)}, but the model has {self.layers} layers"
                )
        elif self.pp_size > 1:
            raise InvalidRequestError(f"pp_size is {self.pp_size}, so layer_ids must be given")


class Region:
    """Part of a cache, named by the cache's id or by a key.

    `blocks` is a block table: token t lives in `blocks[t // block_size]`, and entries outside
    `tokens` are ignored. It is copied, so the caller may reuse it. `tokens` is a range (n means
    `range(n)`). `layers` holds global layer ids.
    """

    __slots__ = ("_layers", "_table", "_target", "_tokens")

    def __init__(
        self,
        cache_id_or_key: int | str,
        blocks: BlockIds | None = None,
        tokens: Tokens = None,
        layers: Iterable[int] | None = None,
    ) -> None:
        of = cache_id_or_key
        self._target = str.__str__(of) if isinstance(of, str) else whole_number("a cache id", of)
        self._table = None if blocks is None else _block_table(blocks)  # little-endian int64
        self._tokens = None if tokens is None else _token_range(tokens)
        self._layers = None if layers is None else layer_list("layers", layers)

    def _fields(self) -> tuple[object, ...]:
        return self._target, self._table, self._tokens, self._layers

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Region) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def __repr__(self) -> str:
        blocks = None if self._table is None else np.frombuffer(self._table, "<i8").tolist()
        tokens = None if self._tokens is None else range(*self._tokens)
        return f"Region({self._target!r}, {blocks=}, {tokens=}, layers={self._layers})"


def _block_table(blocks: BlockIds) -> bytes:
    try:
        table = _integers(blocks)
    except (TypeError, OverflowError, RuntimeError):  # the last is torch's
        table = None
    if table is None:
        shown = reprlib.repr(blocks)
        raise InvalidRequestError(f"blocks must be a flat sequence of integers: {shown:.80}")
    return bytes(table.astype("<i8", copy=False).tobytes())


def _integers(blocks: Any) -> Any:
    if type(blocks) is np.ndarray and blocks.ndim == 1 and len(blocks) <= MAX_BLOCKS:
        return blocks if blocks.dtype.kind in "iu" or not blocks.size else None
    name = "blocks (max_region_blocks at its highest)"
    if type(blocks) is not list or len(blocks) > MAX_BLOCKS:
        # A set has no order to give the tokens, and bytes would be read as one block each.
        if isinstance(blocks, Set | Mapping | str | bytes) or getattr(blocks, "ndim", 1) != 1:
            return None
        if hasattr(blocks, "tolist") and len(blocks) <= MAX_BLOCKS:
            blocks = blocks.tolist()
        else:
            blocks = at_most(name, blocks, MAX_BLOCKS)
    if blocks and isinstance(blocks[0], bool):  # a mask
        return None
    # Unlike numpy, `array` never expands an entry that is itself a sequence.
    return np.frombuffer(array.array("q", blocks), np.int64)


def _token_range(tokens: int | range) -> TokenRange:
    if not isinstance(tokens, range):
        return 0, whole_number("tokens", tokens)
    if tokens.step != 1 or not 0 <= tokens.start <= tokens.stop < _INT_LIMIT:
        raise InvalidRequestError(f"tokens must run upward from 0 or more by 1, not {tokens}")
    return tokens.start, tokens.stop


class Prefix:
    """The tokens that some KV was computed from, and all else that it depends on.

    `tag` is its cache's. Prefixes with different salts share nothing. `extras` maps a token's
    position to what first matters there, such as an image's hash.
    """

    __slots__ = ("_extras", "_salt", "_tag", "_tokens")

    def __init__(
        self,
        token_ids: Iterable[int],
        *,
        tag: str,
        salt: str | bytes = "",
        extras: Mapping[int, str | bytes] | None = None,
    ) -> None:
        if not isinstance(tag, str) or not tag:
            raise InvalidRequestError(
                f"a prefix's tag must be text that names its model: {tag!r:.80}"
            )
        if not isinstance(extras, Mapping | None):
            raise InvalidRequestError(f"extras must map positions to text or bytes: {extras!r:.80}")
        self._tag = str.__str__(tag)
        self._tokens, self._salt = _token_ids(token_ids), _digest("salt", salt)
        self._extras = tuple(sorted(
            (whole_number("a position in extras", at), _digest("an extra", extra))
            for at, extra in at_most("extras", (extras or {}).items(), MAX_EXTRAS)
        ))  # fmt: skip

    @property
    def tag(self) -> str:
        return self._tag

    def _fields(self) -> tuple[str, bytes, bytes, tuple[tuple[int, bytes], ...]]:
        return self.tag, self._salt, self._tokens, self._extras

    def __len__(self) -> int:
        return len(self._tokens) // 4

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prefix) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def __repr__(self) -> str:
        return f"Prefix({len(self)} tokens, tag={self.tag!r})"


def _token_ids(ids: Any) -> bytes:
    """As little-endian uint32."""
    try:
        if isinstance(ids, Set | Mapping | str | bytes):
            raise TypeError
        if type(ids) is not list or len(ids) > MAX_PREFIX_TOKENS:
            short = hasattr(ids, "tolist") and len(ids) <= MAX_PREFIX_TOKENS
            ids = ids.tolist() if short else at_most("token_ids", ids, MAX_PREFIX_TOKENS)
        if ids and isinstance(ids[0], bool):  # a mask
            raise TypeError
        return np.frombuffer(array.array("I", ids), np.uint32).astype("<u4", copy=False).tobytes()
    except (TypeError, OverflowError):
        raise InvalidRequestError(
            f"token_ids must be a flat sequence of 32-bit token numbers: {reprlib.repr(ids):.80}"
        ) from None


def _digest(name: str, value: str | bytes) -> bytes:
    if not isinstance(value, str | bytes):
        raise InvalidRequestError(f"{name} must be text or bytes, not {value!r:.80}")
    data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
    return hashlib.sha256(data).digest()


class Match(msgspec.Struct, frozen=True, tag="match"):
    """How many leading tokens a store has, and the lease to pull them by. A miss has none."""

    tokens: int
    peer: str | None
    key: str | None
    chunk_tokens: int = 0  # of the first store, if it answered
    errors: dict[str, str] = {}  # the error's name, for each store that gave no answer


class Link(msgspec.Struct, frozen=True, tag="link"):
    """A link, and what the peer said of itself when it came up."""

    address: str
    name: str
    role: str
    transport: str


class CheckResult(msgspec.Struct, frozen=True, tag="check"):
    """A peer's answer to a check. `why` says why a faster transport was not chosen."""

    address: str
    name: str
    role: str
    transport: str
    why: str
    seconds: float


class TransferResult(msgspec.Struct, frozen=True, tag="transfer"):
    """What a transfer moved. `tokens` is None for a cache that counts only blocks.

    `transport` is the link's, or "copy". `paths` says how the bytes really went: a small transfer
    rides the "socket" on any link, and a large one may be "mapped" or read by "readv".

    `seconds` is the sum of `wire_s` (bytes moved), `queue_s` (in line for a connection or a thread)
    and `wait_s` (for a peer's answer, a key or a layer).
    """

    nbytes: int
    tokens: int | None
    seconds: float
    transport: str
    meta: bytes
    paths: tuple[str, ...]
    queue_s: float = 0.0
    wait_s: float = 0.0
    wire_s: float = 0.0


class KeyInfo(msgspec.Struct, frozen=True, tag="key"):
    """What a key holds. `tokens` and `layout` describe its first region, `layouts` all of them.

    A layout is plain data: dtype, axes, shape, block_size, layers, shard, tag and token range.
    """

    key: str
    tokens: int | None
    layouts: tuple[dict[str, Any], ...]
    meta: bytes
    expires_s: float

    @property
    def layout(self) -> dict[str, Any]:
        return self.layouts[0]
