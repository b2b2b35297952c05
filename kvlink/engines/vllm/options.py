"""The connector's own options, and the settings of each worker's daemon."""

import ipaddress
import logging
import os
import secrets
import socket
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec.structs import asdict

from kvlink import address
from kvlink.daemon import config, folder
from kvlink.engines.vllm.messages import Seconds
from kvlink.errors import InvalidRequestError
from kvlink.settings import FABRICS, Settings


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    lease_s: Seconds = 30
    timeout_s: Seconds = 30
    weights: Annotated[str, msgspec.Meta(max_length=200)] | None = None  # None: their fingerprint
    split_kv: bool = False
    prefill: Any = None  # vllm-ascend's recipes give each side's parallel sizes, which peers tell
    decode: Any = None


class Rank(NamedTuple):
    """A worker's place in its server."""

    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    dp_rank: int = 0

    @property
    def number(self) -> int:
        return (self.dp_rank * self.pp_size + self.pp_rank) * self.tp_size + self.tp_rank


def parse(extra_config: dict[str, Any]) -> Options:
    try:
        return msgspec.convert(extra_config, Options)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(
            f"kv_connector_extra_config: {error}. It takes lease_s, timeout_s, weights and "
            "split_kv; the daemon's settings come from the environment, as in KVLINK_LISTEN"
        ) from None


def load() -> Settings:
    """As for `kvlink serve`. The daemon's log goes where vLLM's does."""
    ours = logging.getLogger("kvlink")
    if not ours.hasHandlers():
        ours.handlers += logging.getLogger("vllm").handlers
    given = config.load()
    ours.setLevel(ours.level or given.log_level.upper())
    return given


def daemon_settings(rank: Rank, kv_role: str) -> dict[str, Any]:
    """With ports, sockets and a name of its own for each worker."""
    given, number = load(), rank.number
    role = {"kv_producer": "prefill", "kv_consumer": "decode"}.get(kv_role, "mixed")
    name = given.name[:240] + (f"/{role}" if given.name == socket.gethostname() else "")
    # A process id alone may repeat, in containers that share the folder.
    unique = f"{folder.ENGINE}{os.getpid()}{secrets.randbelow(10**6):06}"
    listen, advertise = _addresses(given)
    events = given.events
    return asdict(given) | {
        "listen": _shifted(listen, number),
        "advertise": advertise and _shifted(advertise, number),
        "metrics": given.metrics and _shifted(given.metrics, number),
        "control": _own(given.control, number) if given.control else folder.endpoint(unique),
        "events": _own(events, number) if events and events != "none" else events,
        "fabrics": given.fabrics or (given.transport if given.transport in FABRICS else None),
        "name": f"{name}/{number}",
        "role": role,
        "store_bytes": 0,
        "store_path": None,
        "store_disk_bytes": 0,  # `kvlink serve` has those
    }


def _addresses(given: Settings) -> tuple[str, str | None]:
    """Of a host's addresses, tickets name the one that vLLM was told to use."""
    (host, port), vllms = address.split(given.listen), os.environ.get("VLLM_HOST_IP")
    if given.advertise or not vllms or not _is_wildcard(host) or _is_wildcard(vllms):
        return given.listen, given.advertise
    named = address.join(vllms, port)
    return (given.listen, named) if port else (named, None)


def _is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False


def _own(endpoint: str, number: int) -> str:
    if endpoint.startswith("tcp://"):
        return f"tcp://{_shifted(endpoint, number)}"
    return f"{endpoint}-{number}"


def _shifted(where: str, by: int) -> str:
    host, port = address.split(where)
    return address.join(host, port and port + by)
