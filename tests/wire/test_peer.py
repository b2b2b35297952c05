import msgspec
import pytest

from kvlink.errors import InvalidRequestError
from kvlink.wire import peer as protocol
from tests.support.kv import PAGED
from tests.support.offline import Offline

pack = msgspec.msgpack.encode


def described():
    return protocol.Described((Offline().extent(PAGED, [1, 2], 9, [0]),), 3, b"meta")


def test_a_message_arrives_as_it_was_sent():
    message = described()
    assert protocol.decode(protocol.encode(message)) == message


def test_fields_from_a_later_version_are_ignored():
    later = [*msgspec.msgpack.decode(protocol.encode(protocol.Stat("k"))), "new"]
    assert protocol.decode(pack(later)) == protocol.Stat("k")


def test_every_truncation_of_a_message_is_malformed():
    body = protocol.encode(described())
    for length in range(len(body)):
        with pytest.raises(InvalidRequestError, match="malformed"):
            protocol.decode(body[:length])


@pytest.mark.parametrize(
    "body",
    [
        pack([999]),
        pack({"key": "k"}),
        pack([14, 5]),
        pack([18, "k", -1, [1, 1], [0, 0]]),
        b"\x92\x0e\xa1\xff",
        b"\x92\x0c" + b"\x91" * 100_000,
    ],
    ids=["unknown tag", "a map", "wrong type", "negative", "not UTF-8", "nested deep"],
)
def test_anything_else_is_malformed(body):
    with pytest.raises(InvalidRequestError, match="malformed"):
        protocol.decode(body)
