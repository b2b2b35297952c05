"""A caller's arguments, checked and turned into what calls carry."""

import numbers
import re
from collections.abc import Sequence

from kvlink.errors import InvalidRequestError
from kvlink.types import MAX_REGIONS, Link, Prefix, Region, at_most
from kvlink.wire import control
from kvlink.wire import peer as wire
from kvlink.wire.peer import TRACEPARENT

Peers = Link | str | Sequence[Link | str]
Regions = Region | Sequence[Region]
Named = Region | str | Sequence[Region | str]  # a peer's regions, where "key" is Region("key")

_MAX_TAG = 1 << 16


def seconds(name: str, value: float) -> float:
    real = type(value) in (int, float) or (isinstance(value, numbers.Real) and value is not True)
    if not real or not 0 < value <= 1e9:
        raise InvalidRequestError(f"{name} must be seconds, above 0 and up to 1e9: {value!r:.80}")
    return float(value)


def text(name: str, value: str) -> str:
    if not isinstance(value, str):
        raise InvalidRequestError(f"{name} must be a str, not {value!r:.80}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise InvalidRequestError(f"{name} is not valid Unicode: {value!r:.80}") from None
    return str.__str__(value)  # a plain one, since msgspec encodes no subclass, such as numpy's


def tag(value: str) -> str:
    if len(value := text("tag", value)) > _MAX_TAG:
        raise InvalidRequestError(
            f"a tag of {len(value)} characters is over the limit of {_MAX_TAG}: use its hash"
        )
    return value


def prefix(value: Prefix) -> wire.PackedPrefix:
    if not isinstance(value, Prefix):
        raise InvalidRequestError(f"a prefix is a kvlink.Prefix, not {value!r:.80}")
    tag(value.tag)
    return wire.PackedPrefix(*value._fields())


def traceparent(value: str | None) -> str | None:
    if value is None or (isinstance(value, str) and re.match(TRACEPARENT, value)):
        return value and text("traceparent", value)
    raise InvalidRequestError(
        "traceparent must be 00-TRACE-PARENT-FLAGS, of 32, 16 and 2 lower-case hex digits, "
        f"with neither id all zeros: {value!r:.80}"
    )


def data(name: str, value: bytes) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise InvalidRequestError(f"{name} must be bytes, not {type(value).__name__}")
    return bytes(value)


def peer(value: Link | str) -> control.PeerRef:
    if isinstance(value, Link):
        return control.PeerRef(value.address, False)
    if isinstance(value, str):
        return control.PeerRef(text("an address", value), True)
    raise InvalidRequestError(f"a peer is a link or an address, not {value!r:.80}")


def peers(value: Peers) -> control.PeerRefs:
    if isinstance(value, (str, Link)) or not isinstance(value, Sequence):
        return (peer(value),)
    return tuple(map(peer, value))


def _region(value: Region | str) -> Region:
    region = Region(value) if isinstance(value, str) else value
    if not isinstance(region, Region):
        raise InvalidRequestError(f"a region is a kvlink.Region or a key, not {value!r:.80}")
    if isinstance(region._target, str):
        text("the key", region._target)
    return region


def regions(value: Named, count: int = 1) -> control.Regions:
    """A lone key stands for all its `count` regions."""
    if isinstance(value, (str, Region)) or not isinstance(value, Sequence):
        region = _region(value)
        return (region,) * (count if count > 1 and region == Region(region._target) else 1)
    return tuple(map(_region, at_most("a list of regions", value, MAX_REGIONS)))
