"""A daemon's settings: the keywords of `kvlink.start` and the keys of a config file."""

import difflib
import os
import re
import socket
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta

from kvlink import address
from kvlink.errors import InvalidRequestError
from kvlink.types import MAX_BLOCKS

KIB, MIB = 1 << 10, 1 << 20
FABRICS = ("nixl", "mooncake")
TRANSPORTS = ("auto", "tcp", "local", *FABRICS)

Role = Literal["prefill", "decode", "mixed"]
ROLES: tuple[str, ...] = get_args(Role)
Count = Annotated[int, Meta(ge=1, le=1 << 40)]
Size = Annotated[int, Meta(ge=0, le=1 << 60)]

SIZES = ("store_bytes", "store_disk_bytes")  # which may have a unit
_UNITS = {"": 1, "B": 1} | {
    f"{prefix}{i}B": base**power
    for power, prefix in enumerate("KMGT", 1)
    for i, base in (("", 1000), ("I", 1024))
}


def size_in_bytes(name: str, text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]{1,9})?) ?([A-Z]*)", text.strip().upper())
    if found is None or found[2] not in _UNITS:
        raise InvalidRequestError(
            f"{name} cannot be {text!r:.80}: give bytes, or a number and a unit such as MB or GiB"
        )
    return int(Fraction(found[1]) * _UNITS[found[2]])


def _stripes() -> int:
    return min(8, len(os.sched_getaffinity(0)))


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    listen: str = "127.0.0.1:0"
    advertise: str | None = None  # the address peers should dial, where it is not `listen`
    control: str | None = None
    control_group: str | None = None  # may use an ipc:// control socket, beside our own user
    name: Annotated[str, Meta(max_length=255)] = msgspec.field(default_factory=socket.gethostname)
    role: Role = "mixed"
    peers: tuple[str, ...] = ()  # linked at the start, and kept linked
    drain_grace_s: Annotated[float, Meta(ge=0, le=1e6)] = 25.0  # Kubernetes kills after 30
    secret: str | None = None
    second_secret: str | None = None  # peers may prove this one instead, while a fleet changes over
    insecure: bool = False  # allow an address other than loopback with no secret
    tls_cert: str | None = None  # PEM files; all three turn on mutual TLS for links
    tls_key: str | None = None
    tls_ca: str | None = None
    checksum: bool = False  # either end of a link turns it on for both
    fabrics: str | None = None  # opened at the start, with commas; None: on demand, on loopback
    transport: str = "auto"  # of links that are made on demand
    devices: str | None = None  # opened at the start, with commas; others at their first cache

    metrics: str | None = None  # host:port of /metrics, /healthz and /readyz
    events: str | None = None  # an endpoint, or "none"; None: beside an ipc:// control socket
    log_format: Literal["plain", "json"] = "plain"  # of `kvlink serve`, like the level
    log_level: Literal["debug", "info", "warning"] = "info"
    log_interval_s: Annotated[float, Meta(ge=0, le=1e6)] = 10.0  # of a busy link's line; 0: none

    store_bytes: Size = 0  # of the store's memory; 0: no store
    store_path: str | None = None  # the folder of its disk tier
    store_disk_bytes: Size = 0
    store_chunk_tokens: Annotated[int, Meta(ge=1, le=1 << 20)] = 256

    stripes: Count = msgspec.field(default_factory=_stripes)  # connections for one transfer
    connections: Count = 8  # a link's, for each of: large transfers, small ones, other requests
    small_bytes: Annotated[int, Meta(ge=0)] = MIB  # up to here a transfer is one socket exchange
    switch_interval_s: Annotated[float, Meta(ge=0, le=60)] = 2.5e-4  # while transfers run; 0: as is
    peer_timeout_s: Annotated[float, Meta(gt=0, le=1e6)] = 6.0  # silence that ends a link

    max_key_bytes: Count = KIB
    max_meta_bytes: Count = 64 * KIB
    max_message_bytes: Annotated[int, Meta(ge=4 * KIB, le=1 << 30)] = 16 * MIB
    max_region_blocks: Annotated[int, Meta(ge=1, le=MAX_BLOCKS)] = MIB
    max_keys: Count = 256 * KIB
    max_queued_transfers: Count = 4096
    max_links: Count = 2048
    max_staging_bytes: Annotated[int, Meta(ge=4 * KIB)] = 256 * MIB
    max_bench_bytes: Annotated[int, Meta(ge=0)] = 1024 * MIB  # 0: peers get no scratch cache

    def __repr__(self) -> str:
        hidden = {name: getattr(self, name) and "..." for name in ("secret", "second_secret")}
        shown = msgspec.structs.asdict(self) | hidden
        return f"Settings({shown})"


def listed(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def fabrics_named(text: str) -> tuple[str, ...]:
    names = listed(text)
    if names == ("none",):
        return ()
    if not set(names) <= set(FABRICS):
        raise InvalidRequestError(
            f"bad setting: fabrics is {text!r:.80}: name {' or '.join(FABRICS)}, both, or none"
        )
    return names


def suggestion(unknown: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(unknown.lower(), known, 1)
    return f"did you mean {close[0]!r}?" if close else f"settings are {', '.join(known)}"


def parse(values: Mapping[str, object]) -> Settings:
    known = Settings.__struct_fields__
    for key in values:
        if key not in known:
            raise InvalidRequestError(f"unknown setting {key!r}: {suggestion(key, known)}")
    values = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in values.items()}
    values |= {k: size_in_bytes(k, v) for k, v in values.items() if k in SIZES and type(v) is str}
    try:
        settings = msgspec.convert(values, Settings)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"bad setting: {str(error).replace('$.', '')}") from None
    address.split(settings.listen)
    for peer in settings.peers:
        try:
            address.canonical(peer)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"bad setting: peers: {error}") from None
    try:
        if settings.metrics is not None:
            address.split(settings.metrics)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"bad setting: metrics: {error}") from None
    if 0 < settings.log_interval_s < 0.01:
        raise InvalidRequestError("bad setting: log_interval_s is 0 for no lines, or at least 0.01")
    fabrics_named(settings.fabrics or "")
    if settings.transport not in TRANSPORTS:
        raise InvalidRequestError(
            f"bad setting: transport is {settings.transport!r:.80}: "
            f"use one of {', '.join(TRANSPORTS)}"
        )
    if settings.secret is not None and not settings.secret.strip():
        raise InvalidRequestError("the secret is empty: give one, or leave it unset")
    if settings.second_secret is not None and not (
        settings.secret and settings.second_secret.strip()
    ):
        raise InvalidRequestError("second_secret needs a secret beside it, and cannot be empty")
    return settings
