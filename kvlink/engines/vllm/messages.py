"""What prefill tells decode through the router, and what a scheduler and its workers exchange."""

from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvlink.types import Match, Prefix

Seconds = Annotated[float, Meta(ge=0.1, le=86400)]
_Text = Annotated[str, Meta(min_length=1, max_length=300)]
_Name = Annotated[str, Meta(max_length=4096)]

# Where the first release described a cache in another way, the key holds that description, and
# the key with this suffix holds today's. The two end together.
TWIN = "+"


class Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    """The server that computed some KV. A fingerprint that could not be taken is empty."""

    model: _Name
    kv_dtype: _Name
    weights: _Name = ""
    lora: _Name = ""
    scales: _Name = ""
    network: _Name = ""  # whose loopback addresses the ticket names
    twin: bool = False
    named: bool = False  # its `model` was chosen, and is not just where the weights lie
    updated: bool = False  # its weights may no longer be those of the fingerprint


class Ticket(msgspec.Struct, frozen=True):
    """Where the KV of a prompt's first `tokens` tokens waits. It comes from an API request."""

    key: _Text
    peers: Annotated[tuple[_Text, ...], Meta(min_length=1, max_length=1024)]
    tokens: Annotated[int, Meta(ge=1)]
    lease_s: Seconds
    origin: Origin | None = None  # the first release gives none, and ignores ours


class Names(NamedTuple):
    """What a server calls its model and its KV dtype. They are part of its caches' tags."""

    model: str
    kv_dtype: str


KV_DTYPE = "<kv_dtype>"  # in a label, where a tag has the name of the KV dtype


class Label(NamedTuple):
    """One kind of layer, which is one kvlink cache, as a scheduler knows it."""

    text: str
    group: int
    page_tokens: int  # of a cache that has no token axis; else 0
    joinable: bool  # whether a store can put its ranks' heads together

    def tag(self, names: Names) -> str:
        return f"{self.text.replace(KV_DTYPE, names.kv_dtype)}; {names.model}"


class Span(NamedTuple):
    """Some tokens of one cache group, and the scheduler's blocks that hold just those."""

    tokens: range
    blocks: list[int]


Spans = dict[int, Span]  # by cache group


class Publish(NamedTuple):
    key: str
    spans: Spans
    traceparent: str | None


class Pull(NamedTuple):
    ticket: Ticket
    spans: Spans
    names: Names
    traceparent: str | None


class Load(NamedTuple):
    matches: list[Match]  # by kind of layer
    spans: Spans
    names: Names
    traceparent: str | None


class Save(NamedTuple):
    prefixes: list[Prefix]  # by kind of layer
    spans: Spans
    names: Names
    traceparent: str | None


@dataclass
class Orders(KVConnectorMetadata):
    """One step's work for every worker. The dicts go by request id."""

    publish: dict[str, Publish] = field(default_factory=dict)  # after the forward pass
    lend: dict[str, str] = field(default_factory=dict)  # keys whose end frees a request's blocks
    withdraw: list[str] = field(default_factory=list)  # our keys, to be ended
    pull: dict[str, Pull] = field(default_factory=dict)
    cancel: list[str] = field(default_factory=list)
    keep: list[Ticket] = field(default_factory=list)  # renewed until they are pulled or released
    pulled: list[str] = field(default_factory=list)  # their keys
    release: list[Ticket] = field(default_factory=list)
    load: dict[str, Load] = field(default_factory=dict)
    save: dict[int, Save] = field(default_factory=dict)  # by number; after the forward pass


@dataclass
class Report(KVConnectorWorkerMetadata):
    """What workers tell their scheduler after a step."""

    unpublished: set[str] = field(default_factory=set)  # keys that failed or ended before a loan
    unloaded: set[str] = field(default_factory=set)  # requests whose load failed
    saved: list[tuple[int, bool]] = field(default_factory=list)  # a number, and whether it worked

    def aggregate(self, other: "Report") -> "Report":
        return Report(
            self.unpublished | other.unpublished,
            self.unloaded | other.unloaded,
            self.saved + other.saved,
        )


@dataclass
class Greeting(KVConnectorHandshakeMetadata):
    """What a worker tells its scheduler at the start."""

    address: str
    scales: dict[str, tuple[float, float]]  # of K and V, by fp8 layer
    twin: bool
    labels: list[Label]
