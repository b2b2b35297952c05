"""What a client asks of its daemon. Embedded, these go straight in; standalone, over ZeroMQ.

As on links, a later version may append fields that have defaults, and add tags.
"""

import hashlib
import hmac
from typing import Annotated, Any, Literal

import msgspec

from kvlink.types import MAX_LAYERS, MAX_REGIONS, CheckResult, KeyInfo, Link, Region, TransferResult
from kvlink.wire.codec import Decoder
from kvlink.wire.codec import encode as encode
from kvlink.wire.peer import Layout, Refusal, Seconds, Traceparent

VERSION = 1
LIFELINE_SUFFIX = ".fd"
# A message up to this size takes the lifeline if there is room. That skips ZeroMQ's I/O threads,
# and four wake-ups a call.
SHORTCUT_BYTES = 16 << 10
DESCRIPTOR_MARK = b"\0"  # starts a packet that carries a descriptor, and no message
PING_S = 1.0
SILENCE_S = 15.0  # ends a client that has no lifeline, at both ends

Places = Annotated[tuple[Region, ...], msgspec.Meta(max_length=MAX_REGIONS)]


class PeerRef(msgspec.Struct, frozen=True, array_like=True):
    address: str
    on_demand: bool


Peers = tuple[PeerRef, ...]


class Call(msgspec.Struct, frozen=True, array_like=True, tag=True):
    pass


class Attach(Call, frozen=True):
    version: int
    proof: bytes


class Alive(Call, frozen=True):
    pass


class Detach(Call, frozen=True):
    """Answered when all the client's transfers have ended."""


class Status(Call, frozen=True):
    pass


class MakeLink(Call, frozen=True):
    address: str
    transport: str
    timeout_s: Seconds


class Unlink(Call, frozen=True):
    address: str
    force: bool
    timeout_s: Seconds


class Check(Call, frozen=True):
    peer: PeerRef
    timeout_s: Seconds


class Stat(Call, frozen=True):
    key: str
    peer: PeerRef | None
    timeout_s: Seconds


class Borrow(Call, frozen=True):
    """Only for an embedded daemon. Answered with the id of a scratch cache at the peer."""

    peer: PeerRef
    layout: Layout
    timeout_s: Seconds


class Allocate(Call, frozen=True):
    layout: Layout
    tag: str
    device: str
    export: bool = False  # the caller is in another process, and will map device memory


class Register(Call, frozen=True):
    """Only for an embedded daemon."""

    layout: Layout
    tag: str
    memory: Any


class Alias(Call, frozen=True):
    """Registers views of a cache that the daemon allocated."""

    layout: Layout
    tag: str
    cache_id: int
    offsets: bytes


class Free(Call, frozen=True):
    cache_id: int


class SetTag(Call, frozen=True):
    cache_id: int
    tag: str


class Publish(Call, frozen=True):
    """Acknowledged when the key is visible, and answered when the lease ends."""

    key: str
    places: Places
    ttl_s: Seconds
    keep: bool
    meta: bytes
    gated: bool  # nothing is touched before `Ready`
    traceparent: Traceparent = None


class Expect(Call, frozen=True):
    key: str
    places: Places
    timeout_s: Seconds
    gated: bool
    traceparent: Traceparent = None


class Pull(Call, frozen=True):
    peers: Peers
    sources: Places
    targets: Places
    timeout_s: Seconds
    consume: bool
    gated: bool
    traceparent: Traceparent = None


class Push(Call, frozen=True):
    peers: Peers
    sources: Places
    targets: Places
    timeout_s: Seconds
    meta: bytes
    gated: bool
    traceparent: Traceparent = None


class Copy(Call, frozen=True):
    sources: Places
    targets: Places
    timeout_s: Seconds
    gated: bool
    traceparent: Traceparent = None


class Renew(Call, frozen=True):
    key: str
    peers: Peers | None
    timeout_s: Seconds


class Release(Call, frozen=True):
    key: str
    peers: Peers | None
    timeout_s: Seconds


class Cancel(Call, frozen=True):
    call_id: int


class Ready(Call, frozen=True):
    call_id: int
    layers: tuple[Annotated[int, msgspec.Meta(ge=0, lt=MAX_LAYERS)], ...] | None


class Layer(Call, frozen=True):
    """Answered when one layer of a transfer has landed."""

    call_id: int
    layer: int


class Epoch(Call, frozen=True):
    """Asks how often a cache has slept or changed its tag, on any client's word."""

    cache_id: int


class Emit(Call, frozen=True):
    """An event of the client's own, for the daemon's subscribers. It has no answer."""

    kind: Literal["pool.created", "pool.stored", "pool.removed"]
    fields: dict[str, Any]


class Order(Call, frozen=True):
    """Steers the daemon."""

    timeout_s: Seconds


class Pause(Order, frozen=True):
    paused: bool


class Abort(Order, frozen=True):
    keys: tuple[str, ...] | None  # None: every key and transfer


class Drain(Order, frozen=True):
    grace_s: Seconds | None  # None: the daemon's own


class SwitchRole(Order, frozen=True):
    role: str


class Sleep(Order, frozen=True):
    cache_id: int
    asleep: bool


class Attached(msgspec.Struct, frozen=True, tag="attached"):
    token: bytes
    address: str
    lifeline: str  # its abstract name, where it is not beside an ipc path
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
    memory: Any = None  # embedded, the Memory itself; standalone, a descriptor is on the lifeline
    exported: Exported | None = None  # in place of that descriptor, for device memory


class Report(msgspec.Struct, frozen=True, tag="report"):
    data: dict[str, Any]


class Ack(msgspec.Struct, frozen=True, tag="ack"):
    """Not the answer: the call has taken effect, and goes on."""


_Wire = (
    Attach | Alive | Detach | Status | MakeLink | Unlink | Check | Stat | Allocate | Alias | Free
    | SetTag | Publish | Expect | Pull | Push | Copy | Renew | Release | Cancel | Ready | Layer
    | Epoch | Emit
    | Pause | Abort | Drain | SwitchRole | Sleep
)  # fmt: skip
_Value = Attached | Allocated | Report | Ack | Link | CheckResult | TransferResult | KeyInfo | str


class Envelope(msgspec.Struct, frozen=True, array_like=True):
    token: bytes
    call_id: int
    call: msgspec.Raw  # decoded apart, so that a bad one can be answered
    turn: int = 0  # from 1, for a client whose calls take two roads; 0: as it comes


class Answer(msgspec.Struct, frozen=True, array_like=True):
    call_id: int
    value: _Value | None = None
    error: Refusal | None = None


decode_envelope = Decoder[Envelope](Envelope)
decode_call = Decoder[Call](_Wire, "call")
decode_answer = Decoder[Answer](Answer, "answer")


def derive(secret: str, purpose: str) -> bytes:
    """32 bytes that only a holder of the secret knows."""
    return hmac.digest(secret.encode(), f"kvlink control {purpose}".encode(), hashlib.sha256)
