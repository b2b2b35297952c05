"""The connector's own options, and the settings of each worker's daemon."""

import os
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict

from kvlink import address
from kvlink.daemon import config, folder
from kvlink.engines.vllm.messages import Seconds
from kvlink.errors import InvalidRequestError


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    lease_s: Seconds = 30
    timeout_s: Seconds = 30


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
            f"kv_connector_extra_config: {error}. It takes lease_s and timeout_s; the daemon's "
            "settings come from the environment, as in KVLINK_LISTEN"
        ) from None


def daemon_settings(rank: Rank, kv_role: str) -> dict[str, Any]:
    """As for `kvlink serve`, with a port and a control socket for each worker, and no store."""
    given = config.load()
    if given.control is None:
        control = folder.endpoint(f"{folder.ENGINE}{os.getpid()}")
    elif given.control.startswith("tcp://"):
        control = f"tcp://{_shifted(given.control, rank.number)}"
    else:
        control = f"{given.control}-{rank.number}"
    return asdict(given) | {
        "listen": _shifted(given.listen, rank.number),
        "advertise": given.advertise and _shifted(given.advertise, rank.number),
        "control": control,
        "store_bytes": 0,
        "store_path": None,
        "store_disk_bytes": 0,
        "name": f"{given.name[:240]}/{rank.number}",
        "role": {"kv_producer": "prefill", "kv_consumer": "decode"}.get(kv_role, "mixed"),
    }


def _shifted(where: str, by: int) -> str:
    host, port = address.split(where)
    return address.join(host, port and port + by)
