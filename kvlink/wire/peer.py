"""The messages between daemons.

They are arrays that start with a tag. The handshake settles which VERSION both ends speak.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

from kvlink.errors import InvalidRequestError, KVLinkError
from kvlink.types import MAX_EXTRAS, MAX_REGIONS, KeyInfo, LayerIds, Region, Shard, TokenRange
from kvlink.wire.codec import Decoder
from kvlink.wire.codec import encode as encode

VERSION = 2  # which added Fetch, the store and the heartbeat word `consumed`
OLDEST_VERSION = 1

Index = Annotated[int, Meta(ge=0, le=1 << 62)]
Size = Annotated[int, Meta(ge=1, le=1 << 62)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Text = Annotated[str, Meta(max_length=300)]
Nonce = Annotated[bytes, Meta(min_length=16, max_length=16)]
_TRACE = r"-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
# W3C Trace Context. Versions after 00 may append fields.
TRACEPARENT = rf"\A(?:00{_TRACE}|(?!00|ff)[0-9a-f]{{2}}{_TRACE}(?:-[!-~]{{1,200}})?)\Z"
Traceparent = Annotated[str, Meta(pattern=TRACEPARENT)] | None


class Value(msgspec.Struct, frozen=True, array_like=True):
    pass


class Part(Value, frozen=True):
    """One tensor of a layer. Strides are in bytes.

    Axes are "kv", "block", "token" and "head"; `dim` and the opaque ones are "0", "1" and so on.
    """

    dtype: Text
    itemsize: Size
    axes: tuple[Text, ...]
    shape: tuple[Size, ...]
    strides: tuple[Index, ...]

    def __post_init__(self) -> None:
        if "block" not in self.axes or not (
            len(set(self.axes)) == len(self.axes) == len(self.shape) == len(self.strides)
        ):
            raise InvalidRequestError(f"axes {self.axes} do not describe shape {self.shape}")

    def size(self, axis: str) -> int | None:
        return self.shape[self.axes.index(axis)] if axis in self.axes else None

    def stride(self, axis: str) -> int:
        return self.strides[self.axes.index(axis)]


class Layout(Value, frozen=True, cache_hash=True):
    """The geometry of a cache. Every layer has the same parts."""

    parts: Annotated[tuple[Part, ...], Meta(min_length=1)]
    layer_ids: LayerIds
    blocks: Size
    block_size: Size | None  # tokens a block; None where only blocks are counted
    shard: Shard | None


class Extent(Value, frozen=True):
    """A region as the planner sees it: what was asked for, and what is there."""

    layout: Layout
    tokens: TokenRange | None
    layers: LayerIds | None
    held_tokens: TokenRange
    held_layers: LayerIds


class Slice(Value, frozen=True):
    """One side's part in a move. With its layout and block table, it fixes the order of bytes."""

    layers: LayerIds
    head: Index  # counted within this cache
    heads: Size
    start: Index
    tokens: Size
    other_start: Index  # both sides break the tokens at each other's block boundaries
    other_block_size: Size
    fused: bool  # whether `kv` axes move as axes, or as separate tensors
    orders: tuple[tuple[str, ...], ...]  # each part's axes, outermost first


class Identity(Value, frozen=True):
    name: Text
    role: Text
    incarnation: Text
    address: Text


class Card(Value, frozen=True):
    """Lets a peer prove that it can read our memory: it must find `token` at both places."""

    pid: Annotated[int, Meta(ge=1, le=1 << 30)]
    token: Nonce
    address: Index
    fd: Index


class Mapping(Value, frozen=True):
    """A memfd in the sender's process."""

    name: Text
    fd: Index
    address: Index
    nbytes: Size


class Ticket(Value, frozen=True):
    """How to reach a cache's memory over a fabric."""

    fabric: Text
    server: Text  # one life of the sender's library
    epoch: Index  # changes when that deregisters memory
    device: Text
    route: bytes  # in the library's own form


class Sample(Value, frozen=True):
    """Lets a peer prove that a fabric reaches us: it must read `token` at `address`."""

    ticket: Ticket
    address: Index
    token: Nonce


class Offer(Value, frozen=True):
    """KV that the receiver reads for itself, straight from the sender's memory."""

    layout: Layout
    slice: Slice
    blocks: bytes
    bases: bytes  # int64 [layer, part]: where each tensor starts
    mapping: Mapping | None
    ticket: Ticket | None = None
    path: Text = ""  # link protocol 1 names its paths by the two fields above
    handle: bytes = b""  # in that path's own form
    packed: bool = False  # the stream lies end to end, from the one address in `bases`


class Stripe(Value, frozen=True):
    """What a read and a write have in common: one stripe of a transfer, on the server's side."""

    region: Region
    index: Index  # which of a key's regions
    serial: Index  # which life of the key, so that stripes never mix two
    tag: str
    slice: Slice
    transfer: Index
    total_bytes: Index  # of all this transfer's stripes on this link
    timeout_s: Seconds
    traceparent: Traceparent = None


class Claim(Value, frozen=True):
    """All that a push writes to one region, before it is cut into stripes."""

    region: Region | None  # None: that of the stripe which brings it
    index: Index
    slice: Slice


Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]


class PackedPrefix(Value, frozen=True):
    tag: Annotated[str, Meta(min_length=1)]
    salt: Digest
    tokens: bytes  # little-endian uint32
    extras: Annotated[tuple[tuple[Index, Digest], ...], Meta(max_length=MAX_EXTRAS)]

    @property
    def length(self) -> int:
        return len(self.tokens) // 4


class Message(msgspec.Struct, frozen=True, array_like=True):
    pass


class Hello(Message, frozen=True, tag=1):
    version: int
    oldest_version: int
    identity: Identity
    session: Nonce  # shared by the connections of one life of a link
    first: bool  # the first connection carries the link's heartbeat
    nonce: Nonce
    checksum: bool = False  # asked for


class Challenge(Message, frozen=True, tag=2):
    version: int
    nonce: Nonce
    has_secret: bool
    checksum: bool = False  # asked for by either end


class Proof(Message, frozen=True, tag=3):
    mac: bytes


class Welcome(Message, frozen=True, tag=4):
    identity: Identity
    mac: bytes


class Refusal(Message, frozen=True, tag=5):
    kind: str
    text: str

    @classmethod
    def of(cls, error: KVLinkError) -> "Refusal":
        return cls(type(error).__name__, str(error)[:2000])


class Done(Message, frozen=True, tag=6):
    pass


class StartTls(Message, frozen=True, tag=7):
    """Comes before Hello. The server says Done before the TLS handshake, and again after it."""


class Choose(Message, frozen=True, tag=10):
    transport: Text
    card: Card | None
    sample: Sample | None = None
    others: dict[Text, bytes] = {}  # the evidence of further paths, each in its own form
    chunk_bytes: Index = 0  # the most that it packs at once; 0: it neither packs nor unpacks


class Chosen(Message, frozen=True, tag=11):
    card: Card | None
    paths: tuple[Text, ...]  # by which the server can read the asker's memory
    sample: Sample | None = None
    others: dict[Text, bytes] = {}
    chunk_bytes: Index = 0


class Ping(Message, frozen=True, tag=12):
    pass


class Pong(Message, frozen=True, tag=13):
    identity: Identity


class Stat(Message, frozen=True, tag=14):
    key: str


class Stated(Message, frozen=True, tag=15):
    info: KeyInfo


class Renew(Message, frozen=True, tag=16):
    key: str


class Release(Message, frozen=True, tag=17):
    key: str


class Consume(Message, frozen=True, tag=18):
    """One rank of a destination has all that it needs."""

    key: str
    serial: Index
    group: tuple[Size, Size]  # tp_size, pp_size
    rank: tuple[Index, Index]


class Abandon(Message, frozen=True, tag=19):
    """A push has failed, so its expect can never be covered."""

    key: str
    serial: Index
    cause: Refusal


class Describe(Message, frozen=True, tag=20):
    """Asks what regions hold. If the answer will change, the word `changed` will say so."""

    regions: Annotated[tuple[Region, ...], Meta(min_length=1, max_length=MAX_REGIONS)]
    tags: tuple[str, ...]
    write: bool
    serial: Index  # 0: whichever life of the key is there
    transfer: Size
    timeout_s: Seconds
    traceparent: Traceparent = None
    wait: bool = False  # for a key that is not published yet


class Described(Message, frozen=True, tag=21):
    extents: tuple[Extent, ...]
    serial: Index = 0
    meta: bytes = b""
    ready: LayerIds | None = None  # the layers that may be read; None: all
    live: bool = True  # False: not there yet; `extents` are those of its last expect, if any
    traceparent: Traceparent = None  # the key's
    devices: tuple[Text, ...] = ()  # where each region lies; none: on the host

    def device(self, index: int) -> str:
        return self.devices[index] if index < len(self.devices) else "cpu"


class Data(Message, frozen=True, tag=22):
    """Heads KV. Without an offer, the bytes follow, and then a Confirm."""

    nbytes: Index
    offer: Offer | None = None


class Read(Message, frozen=True, tag=23):
    stripe: Stripe
    paths: tuple[Text, ...]  # by which the asker can read the server's memory


class Write(Message, frozen=True, tag=24):
    stripe: Stripe
    data: Data
    tokens: TokenRange | None  # the range that an expect with none of its own takes on
    meta: bytes
    # The whole push, on its first stripes if it has several.
    share: Annotated[tuple[Claim, ...], Meta(max_length=MAX_REGIONS)] = ()


class Landed(Message, frozen=True, tag=25):
    path: Text


class Confirm(Message, frozen=True, tag=26):
    """The sender held the blocks until their last byte was read."""

    digest: bytes = b""  # with `checksum`, of the KV that crossed the socket


class Borrow(Message, frozen=True, tag=27):
    """Asks for a scratch cache of known content, to measure the link with."""

    layout: Layout


class Lent(Message, frozen=True, tag=28):
    cache_id: Index


class Fence(Message, frozen=True, tag=29):
    """Gives a transfer up. Answered with Done once it writes no more, and until then refused."""

    transfer: Index


class Fetch(Message, frozen=True, tag=30):
    """A whole pull by key. Where the KV is large or not ready, it is answered as a Describe."""

    describe: Describe
    into: tuple[Extent, ...]
    max_bytes: Index
    transfer: Index
    consume: Consume | None  # takes effect, for the key's own serial, on the word `consumed`


class Fetched(Message, frozen=True, tag=31):
    """The KV of each region follows, as both ends have planned it, and then a Confirm."""

    described: Described
    data: Data


class Reserve(Message, frozen=True, tag=32):
    """Offers a store one rank's share of some tokens of a prefix."""

    key: str  # for the expect, so that the saver can release it even if it hears no reply
    prefix: PackedPrefix
    layout: Layout
    tokens: tuple[Index, Index]
    timeout_s: Seconds
    traceparent: Traceparent = None


class Reserved(Message, frozen=True, tag=33):
    """The store expects a push, with a region for each range that it lacks."""

    lacking: Annotated[tuple[TokenRange, ...], Meta(max_length=MAX_REGIONS)]


class MatchPrefix(Message, frozen=True, tag=34):
    prefix: PackedPrefix
    window: Size | None  # only so many tokens before the match's end are needed
    ttl_s: Seconds
    traceparent: Traceparent = None


class Matched(Message, frozen=True, tag=35):
    key: str  # of a lease, unless there are no tokens
    tokens: Index
    chunk_tokens: Size


Request = (
    Choose | Ping | Stat | Renew | Release | Consume | Abandon | Describe | Read | Write | Borrow
    | Fence | Fetch | Reserve | MatchPrefix
)  # fmt: skip
_Greeting = StartTls | Hello | Challenge | Proof | Welcome
_Reply = Refusal | Done | Chosen | Pong | Stated | Described | Data | Landed | Confirm | Lent

decode = Decoder[Message](Request | _Greeting | _Reply | Fetched | Reserved | Matched)
