"""What a client asks of its daemon. Embedded, these go straight in.

A client on a standalone daemon's host sends them as packets on the unix socket beside the control
path, which also passes descriptors and proves either side's exit. Any other uses ZeroMQ.
"""

import hashlib
import hmac
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec

from kvlink import types
from kvlink.types import MAX_LAYERS, MAX_REGIONS, CheckResult, KeyInfo, Link, Region, TransferResult
from kvlink.wire.codec import Decoder
from kvlink.wire.codec import encode as encode
from kvlink.wire.peer import Layout, MatchPrefix, PackedPrefix, Refusal, Seconds, Traceparent

VERSION = 1
LOCAL_SUFFIX = ".fd"  # of that socket's path
DESCRIPTOR_MARK = b"\0"  # starts a packet that carries only a descriptor, for a client on ZeroMQ
ATTACH_ID = -2
PING_S = 1.0
SILENCE_S = 15.0  # ends a client on another host, at both ends

R = TypeVar("R")

Regions = Annotated[tuple[Region, ...], msgspec.Meta(max_length=MAX_REGIONS)]


class PeerRef(msgspec.Struct, frozen=True, array_like=True):
    address: str
    on_demand: bool


PeerRefs = tuple[PeerRef, ...]


class Attached(msgspec.Struct, frozen=True, tag="attached"):
    token: bytes
    address: str
    local: str = msgspec.field(name="lifeline")  # the unix socket's name, if it has no path
    max_message_bytes: int


class Exported(msgspec.Struct, frozen=True):
    """Device memory for another process: the plain arguments of torch's `rebuild_*_tensor`."""

    storage_handle: bytes
    storage_size_bytes: int
    storage_offset_bytes: int
    ref_counter_handle: bytes
    ref_counter_offset: int
    event_handle: bytes | None
    event_sync_required: bool


class Allocated(msgspec.Struct, frozen=True, tag="allocated"):
    cache_id: int
    memory: Any = None  # embedded, the Allocation itself; standalone, the file of its descriptor
    exported: Exported | None = None  # in place of that descriptor, for device memory


class Report(msgspec.Struct, frozen=True, tag="report"):
    data: dict[str, Any]


class Ack(msgspec.Struct, frozen=True, tag="ack"):
    """Not the answer: the call has taken effect, and goes on."""


class Call(msgspec.Struct, Generic[R], frozen=True, array_like=True, tag=True):
    """It is answered with an `R`, or with an error."""


class Attach(Call[Attached], frozen=True):
    version: int
    proof: bytes


class Alive(Call[None], frozen=True):
    pass


class Detach(Call[None], frozen=True):
    """Answered when all the client's transfers have ended."""


class Status(Call[Report], frozen=True):
    pass


class MakeLink(Call[Link], frozen=True):
    address: str
    transport: str
    timeout_s: Seconds


class Unlink(Call[None], frozen=True):
    address: str
    force: bool
    timeout_s: Seconds


class Check(Call[CheckResult], frozen=True):
    peer: PeerRef
    timeout_s: Seconds


class Stat(Call[KeyInfo], frozen=True):
    key: str
    peer: PeerRef | None
    timeout_s: Seconds


class Borrow(Call[int], frozen=True):
    """Only for an embedded daemon. Answered with the id of a scratch cache at the peer."""

    peer: PeerRef
    layout: Layout
    timeout_s: Seconds


class Allocate(Call[Allocated], frozen=True):
    layout: Layout
    tag: str
    device: str
    export: bool = False  # the caller is in another process, and will map device memory
    uuid: str = ""  # of `device`, which the daemon may number otherwise


class Register(Call[Allocated], frozen=True):
    """Only for an embedded daemon."""

    layout: Layout
    tag: str
    memory: Any


class Alias(Call[Allocated], frozen=True):
    """Registers views of a cache that the daemon allocated."""

    layout: Layout
    tag: str
    cache_id: int
    offsets: bytes


class Free(Call[None], frozen=True):
    cache_id: int


class SetTag(Call[None], frozen=True):
    cache_id: int
    tag: str


class Publish(Call[str], frozen=True):
    """Acknowledged when the key is visible, and answered when the lease ends."""

    key: str
    regions: Regions
    ttl_s: Seconds
    keep: bool
    meta: bytes
    gated: bool  # nothing is touched before `Ready`
    traceparent: Traceparent = None


class Expect(Call[TransferResult], frozen=True):
    key: str
    regions: Regions
    timeout_s: Seconds
    gated: bool
    traceparent: Traceparent = None


class Pull(Call[TransferResult], frozen=True):
    peers: PeerRefs
    sources: Regions
    targets: Regions
    timeout_s: Seconds
    consume: bool
    gated: bool
    traceparent: Traceparent = None
    wait: bool = False  # for the key to be published


class Push(Call[TransferResult], frozen=True):
    peers: PeerRefs
    sources: Regions
    targets: Regions
    timeout_s: Seconds
    meta: bytes
    gated: bool
    traceparent: Traceparent = None
    part_of: str | None = None  # a key of this daemon's


class Copy(Call[TransferResult], frozen=True):
    sources: Regions
    targets: Regions
    timeout_s: Seconds
    gated: bool
    traceparent: Traceparent = None


class Save(Call[TransferResult], frozen=True):
    store: PeerRef
    prefix: PackedPrefix
    region: Region
    timeout_s: Seconds
    gated: bool
    traceparent: Traceparent = None


class Match(Call[types.Match], frozen=True):
    stores: tuple[PeerRef, ...]
    request: MatchPrefix
    timeout_s: Seconds


class ClearStore(Call[Report], frozen=True):
    timeout_s: Seconds
    tag: str | None  # None: all


class Renew(Call[None], frozen=True):
    key: str
    peers: PeerRefs | None
    timeout_s: Seconds


class Release(Call[None], frozen=True):
    key: str
    peers: PeerRefs | None
    timeout_s: Seconds


class Cancel(Call[None], frozen=True):
    call_id: int


class Ready(Call[None], frozen=True):
    call_id: int
    layers: tuple[Annotated[int, msgspec.Meta(ge=0, lt=MAX_LAYERS)], ...] | None


class Layer(Call[None], frozen=True):
    """Answered when one layer of a transfer has landed."""

    call_id: int
    layer: int


class Epoch(Call[Report], frozen=True):
    """Asks how often a cache has slept or changed its tag, on any client's word."""

    cache_id: int


class Emit(Call[None], frozen=True):
    """An event of the client's own, for the daemon's subscribers. It has no answer."""

    kind: Literal["pool.created", "pool.stored", "pool.removed"]
    fields: dict[str, Any]


class Pause(Call[None], frozen=True):
    timeout_s: Seconds
    paused: bool


class Abort(Call[Report], frozen=True):
    timeout_s: Seconds
    keys: tuple[str, ...] | None  # None: every key and transfer


class Drain(Call[Report], frozen=True):
    timeout_s: Seconds
    grace_s: Seconds | None  # None: the daemon's own


class SwitchRole(Call[None], frozen=True):
    timeout_s: Seconds
    role: str


class Sleep(Call[None], frozen=True):
    timeout_s: Seconds
    cache_id: int
    asleep: bool


Transfer = Pull | Push | Copy
_Wire = (
    Attach | Alive | Detach | Status | MakeLink | Unlink | Check | Stat | Allocate | Alias | Free
    | SetTag | Publish | Expect | Pull | Push | Copy | Renew | Release | Cancel | Ready | Layer
    | Epoch | Emit | Save | Match | ClearStore
    | Pause | Abort | Drain | SwitchRole | Sleep
)  # fmt: skip
_Value = Attached | Allocated | Report | Ack | Link | CheckResult | TransferResult | KeyInfo | str


class Envelope(msgspec.Struct, frozen=True, array_like=True):
    token: bytes
    call_id: int
    call: msgspec.Raw  # decoded apart, so that a bad one can be answered


class Answer(msgspec.Struct, frozen=True, array_like=True):
    call_id: int
    value: _Value | types.Match | None = None
    error: Refusal | None = None


decode_envelope = Decoder[Envelope](Envelope)
decode_call = Decoder[Call[Any]](_Wire, "call")
decode_answer = Decoder[Answer](Answer, "answer")


def derive(secret: str, purpose: str) -> bytes:
    """32 bytes that only a holder of the secret knows."""
    return hmac.digest(secret.encode(), f"kvlink control {purpose}".encode(), hashlib.sha256)
