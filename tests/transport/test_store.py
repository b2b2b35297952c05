"""The store over each path. `--device` and `--fabric` run these too."""

import pytest

from tests.support.store import reshard, settings


@pytest.mark.parametrize("transport", ["tcp", "local"])
def test_what_two_ranks_saved_others_load_from_a_daemon_with_no_device(fleet, device, transport):
    usual = {"small_bytes": 0, "max_staging_bytes": 32 << 20, "peer_timeout_s": 60}
    store, node = fleet.node("standalone", **usual, **settings()), fleet.node(**usual)
    saved = loaded = {"tcp": "socket", "local": "mapped"}.get(transport, transport)
    if transport == "local" and device == "cpu":
        saved = "readv"
    assert reshard(node, store, device, transport) == ({saved}, {loaded})
