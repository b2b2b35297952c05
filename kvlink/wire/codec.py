"""Messages as msgpack. A later version may add messages, and append fields that have defaults."""

from typing import Any, Generic, TypeVar

import msgspec

from kvlink.errors import InvalidRequestError
from kvlink.types import LayerIds, Region, TokenRange

T = TypeVar("T")


class _Packed(msgspec.Struct, array_like=True):
    """A `Region`, whose own constructor is for people."""

    target: int | str
    table: bytes | None = None
    tokens: TokenRange | None = None
    layers: LayerIds | None = None


def _pack(region: Any) -> tuple[object, ...]:
    if not isinstance(region, Region):
        raise TypeError(f"{type(region).__name__} is not plain data")
    return region._fields()


def _unpack(kind: type, fields: Any) -> Region:
    packed = msgspec.convert(fields, _Packed, builtin_types=(bytes,))
    region = Region.__new__(Region)
    region._target, region._table, region._tokens, region._layers = msgspec.structs.astuple(packed)
    return region


encode = msgspec.msgpack.Encoder(enc_hook=_pack).encode


class Decoder(Generic[T]):
    def __init__(self, kinds: Any, what: str = "message") -> None:
        self._decode, self._what = msgspec.msgpack.Decoder(kinds, dec_hook=_unpack).decode, what

    def __call__(self, body: bytes | bytearray | msgspec.Raw) -> T:
        try:
            return self._decode(body)  # type: ignore[no-any-return]
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InvalidRequestError(f"malformed {self._what}: {error!s:.300}") from None
