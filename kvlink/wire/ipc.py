"""What two daemons on one host say on `device_ipc`'s own socket.

The importer dials, and sends the token of its link. From then on it only answers.
"""

from kvlink.wire.codec import Decoder
from kvlink.wire.peer import Index, Mapping, Message, Nonce, Size, Text, Value

MAX_BYTES = 64 << 20


class Invitation(Value, frozen=True):
    """Shown on the link."""

    socket: Nonce  # names the daemon's listener
    token: Nonce


class Shared(Value, frozen=True):
    """A storage, at its owner's address."""

    address: Index
    nbytes: Size
    handle: bytes


class Export(Message, frozen=True, tag=1):
    """A device's storages, or a segment of the host's. An id never comes again."""

    id: Index
    device: Text
    uuid: Text = ""
    storages: tuple[Shared, ...] = ()
    probe: Shared | None = None  # on the same device, to be read before any cache is
    probe_offset: Index = 0  # where `content` lies in it
    content: bytes = b""
    segment: Mapping | None = None
    why: str = ""  # it could not be exported


class Withdraw(Message, frozen=True, tag=2):
    """Answered once it is unmapped."""

    id: Index


class UpToDate(Message, frozen=True, tag=3):
    """What there was when the importer dialled may now be offered."""


class Answer(Message, frozen=True, tag=4):
    why: str = ""  # an export was not mapped


decode_invitation = Decoder[Invitation](Invitation)
decode_request = Decoder[Export | Withdraw | UpToDate](Export | Withdraw | UpToDate)
decode_answer = Decoder[Answer](Answer)
