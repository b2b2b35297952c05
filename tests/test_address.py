import pytest

from kvlink import address
from kvlink.errors import InvalidRequestError


@pytest.mark.parametrize(
    ("typed", "known_as"),
    [
        ("127.0.0.1:7000", "127.0.0.1:7000"),
        (" TCP://LocalHost:07000/\n", "localhost:7000"),
        ("localhost : 7000", "localhost:7000"),
        ("[0:0::1]:7000", "[::1]:7000"),
    ],
)
def test_an_address_has_one_spelling(typed, known_as):
    assert address.canonical(typed) == known_as


@pytest.mark.parametrize("typed", [":7000", "*:7000"])
def test_no_host_means_every_interface(typed):
    assert address.split(typed) == ("0.0.0.0", 7000)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("localhost", "host:port"),
        ("::1:7000", "IPv6"),
        ("[nope]:7000", "not an IPv6 address"),
        ("http://localhost:7000", "not an address"),
        ("localhost:65536", "above 65535"),
        ("localhost:0", "port 0"),
        (7000, "not an address"),
        (["localhost:7000"], "not an address"),
    ],
)
def test_a_mistyped_address_is_refused_by_name(typed, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        address.canonical(typed)


def test_loopback_is_known_in_both_families():
    assert all(map(address.is_loopback, ["127.0.0.1", "127.8.8.8", "::1", "::ffff:127.0.0.1"]))
    assert not any(map(address.is_loopback, ["0.0.0.0", "::", "192.0.2.1"]))
