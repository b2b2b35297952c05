"""What prefill tells decode through the proxy, and what a scheduler tells its workers."""

from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
)

Seconds = Annotated[float, Meta(ge=0.1, le=86400)]
_Text = Annotated[str, Meta(min_length=1, max_length=300)]


class Ticket(msgspec.Struct, frozen=True):
    """Where the KV of a prompt's first `tokens` tokens waits. It comes from an API request."""

    key: _Text
    peers: Annotated[tuple[_Text, ...], Meta(min_length=1, max_length=1024)]
    tokens: Annotated[int, Meta(ge=1)]
    lease_s: Seconds


class Span(NamedTuple):
    """Some tokens of one cache group, and the scheduler's blocks that hold just those."""

    tokens: range
    blocks: list[int]


Spans = dict[int, Span]  # by cache group


@dataclass
class Orders(KVConnectorMetadata):
    """One step's work for every worker. The dicts go by request id."""

    publish: dict[str, tuple[str, Spans]] = field(default_factory=dict)  # after the forward pass
    withdraw: list[str] = field(default_factory=list)  # keys that nobody was told of
    lend: dict[str, str] = field(default_factory=dict)  # keys whose end frees a request's blocks
    pull: dict[str, tuple[Ticket, Spans]] = field(default_factory=dict)
    cancel: list[str] = field(default_factory=list)
    renew: list[Ticket] = field(default_factory=list)
    release: list[Ticket] = field(default_factory=list)


@dataclass
class Address(KVConnectorHandshakeMetadata):
    """Where peers reach one worker's daemon."""

    address: str
