import pytest

from kvlink import settings
from kvlink.errors import InvalidRequestError


def test_the_defaults_are_closed_and_bounded():
    found = settings.parse({})
    assert (found.listen, found.control, found.insecure) == ("127.0.0.1:0", None, False)
    assert (found.max_key_bytes, found.max_meta_bytes) == (1 << 10, 64 << 10)
    assert (found.max_message_bytes, found.max_staging_bytes) == (16 << 20, 256 << 20)
    assert (found.max_region_blocks, found.max_queued_transfers) == (1 << 20, 4096)
    assert found.max_links == 2048


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"strpes": 2}, "'strpes': did you mean 'stripes'"),
        ({"zzz": 2}, "settings are listen"),
        ({"stripes": 0}, "stripes"),
        ({"stripes": "2"}, "stripes"),
        ({"role": "boss"}, "role"),
        ({"listen": "7000"}, "host:port"),
        ({"secret": " \n"}, "secret is empty"),
    ],
)
def test_a_mistyped_setting_is_named(values, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        settings.parse(values)


def test_the_secret_is_not_shown():
    assert "hunter2" not in repr(settings.parse({"secret": "hunter2"}))
