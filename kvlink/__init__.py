"""kvlink moves KV caches between LLM prefill and decode workers. See docs/api.md."""

from kvlink.client.cache import Cache
from kvlink.client.client import Client, connect, start
from kvlink.client.handle import Handle
from kvlink.client.pool import BlockPool, Reservation
from kvlink.client.transfers import Lease, Transfer
from kvlink.errors import (
    AuthError,
    BusyError,
    CancelledError,
    CapacityError,
    ClosedError,
    DeadlineError,
    IncompatibleError,
    InvalidRequestError,
    KVLinkError,
    LinkError,
    NotFoundError,
)
from kvlink.types import CheckResult, KeyInfo, Link, Match, Prefix, Region, Shard, TransferResult

__all__ = [
    "AuthError",
    "BlockPool",
    "BusyError",
    "Cache",
    "CancelledError",
    "CapacityError",
    "CheckResult",
    "Client",
    "ClosedError",
    "DeadlineError",
    "Handle",
    "IncompatibleError",
    "InvalidRequestError",
    "KVLinkError",
    "KeyInfo",
    "Lease",
    "Link",
    "LinkError",
    "Match",
    "NotFoundError",
    "Prefix",
    "Region",
    "Reservation",
    "Shard",
    "Transfer",
    "TransferResult",
    "connect",
    "start",
]
