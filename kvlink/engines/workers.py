"""The daemon that each worker of a serving engine embeds, with settings as for `kvlink serve`."""

import ipaddress
import logging
import os
import secrets
import socket
from typing import Any, NamedTuple

from msgspec.structs import asdict

import kvlink
from kvlink import address
from kvlink.daemon import config, folder
from kvlink.settings import FABRICS, Role, Settings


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


class _Forward(logging.Handler):
    """To an engine's handlers, whatever their level is: `log_level` has decided."""

    def __init__(self, to: logging.Logger) -> None:
        super().__init__()
        self._to = to

    def emit(self, record: logging.LogRecord) -> None:
        logger: logging.Logger | None = self._to
        while logger is not None:
            for handler in logger.handlers:
                handler.handle(record)
            logger = logger.parent if logger.propagate else None


def load(log: logging.Logger) -> Settings:
    """From here on, the daemon's lines go where those of `log` do."""
    ours = logging.getLogger("kvlink")
    if not ours.hasHandlers() and log.hasHandlers():
        ours.addHandler(_Forward(log))
        ours.propagate = False
    given = config.load()
    ours.setLevel(ours.level or given.log_level.upper())
    return given


def start(rank: Rank, role: Role, host_ip: str | None, log: logging.Logger) -> kvlink.Client:
    """`host_ip` is the address that the engine was told to use, if any."""
    settings = settings_for(load(log), rank, role, host_ip)
    node, transport = kvlink.start(**settings), settings["transport"]
    if transport == "auto":
        transport = f"local on this host, and {settings['fabrics'] or 'tcp'} to others"
    where = settings["name"], node.address, transport, settings["control"]
    log.info("kvlink %s listens on %s; its transport is %s; control at %s", *where)
    return node


def settings_for(given: Settings, rank: Rank, role: Role, host_ip: str | None) -> dict[str, Any]:
    """With ports, sockets and a name of its own for each worker."""
    number, events = rank.number, given.events
    name = given.name[:240] + (f"/{role}" if given.name == socket.gethostname() else "")
    # A process id alone may repeat, in containers that share the folder.
    unique = f"{folder.ENGINE}{os.getpid()}{secrets.randbelow(10**6):06}"
    listen, advertise = _addresses(given, host_ip)
    return asdict(given) | {
        "listen": _shifted(listen, number),
        "advertise": advertise and _shifted(advertise, number),
        "metrics": given.metrics and _shifted(given.metrics, number),
        "control": _own(given.control, number) if given.control else folder.endpoint(unique),
        "events": _own(events, number) if number and events and events != "none" else events,
        "fabrics": given.fabrics or (given.transport if given.transport in FABRICS else None),
        "name": f"{name}/{number}",
        "role": role,
        "store_bytes": 0,  # a store is a `kvlink serve`, which may share the worker's settings
        "store_path": None,
        "store_disk_bytes": 0,
    }


def _addresses(given: Settings, host_ip: str | None) -> tuple[str, str | None]:
    """Of a host's addresses, peers are given the engine's, unless no other host could reach it."""
    host, port = address.split(given.listen)
    useless = not host_ip or _is_wildcard(host_ip) or address.names_loopback(host_ip)
    if given.advertise or useless or not _is_wildcard(host):
        return given.listen, given.advertise
    named = address.join(str(host_ip), port)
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
