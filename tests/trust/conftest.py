import pytest

from tests.support.certificates import Authority


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def tls(authority):
    return authority.settings()


@pytest.fixture
def tap(fleet):
    """Makes a relay whose `heard[inbound]` is what it has carried that way."""

    def make(address):
        relay = fleet.relay(address)
        relay.heard = {True: bytearray(), False: bytearray()}
        relay.corrupt(lambda chunk, inbound: relay.heard[inbound].extend(chunk) or chunk)
        return relay

    return make
