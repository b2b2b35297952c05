"""What is settled, or refused, before the first request."""

import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest

import kvlink
from kvlink.engines.vllm import connector, options, releases


@pytest.mark.parametrize("version", ["0.32.0", "0.36.0rc1", "1.33.0", "dev"])
def test_an_unknown_release_is_refused_by_name(monkeypatch, version):
    monkeypatch.setattr("vllm.__version__", version)
    with pytest.raises(kvlink.IncompatibleError, match=f"0.33 to 0.35, and not with {version}:"):
        runpy.run_path(releases.__file__)


def test_the_plugin_loads_neither_the_connector_nor_a_daemon():
    code = "import sys, kvlink.engines.vllm_plugin; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"kvlink.engines.vllm", "kvlink.daemon", "torch", "vllm"}


@pytest.mark.parametrize("other", ["NixlPullConnector", "MooncakeConnector"])
def test_two_connectors_that_hand_over_are_refused_and_a_store_is_not(monkeypatch, other):
    children = [type(name, (), {})() for name in ("KVLinkConnector", "MooncakeStoreConnector")]
    multi = SimpleNamespace(_connectors=children)
    monkeypatch.setattr(connector.kv_transfer, "get_kv_transfer_group", lambda: multi)
    connector._require_one_ticket()
    children.append(type(other, (), {})())
    with pytest.raises(kvlink.IncompatibleError, match=f"KVLinkConnector and {other} would"):
        connector._require_one_ticket()


if releases.RELEASE >= "0.34":

    def test_with_no_setting_vllm_is_asked_for_a_cache_that_device_ipc_can_share(monkeypatch):
        assert connector.KVLinkConnector.kv_cache_access(None).name == "LEGACY_IPC"
        monkeypatch.setenv("KVLINK_TRANSPORT", "tcp")
        assert connector.KVLinkConnector.kv_cache_access(None).name == "IN_PROCESS"


def test_another_connectors_handshake_is_refused(engine):
    with pytest.raises(kvlink.IncompatibleError, match="which another connector has taken"):
        engine().scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): object()})


@pytest.mark.parametrize("extra", [{"lease": 5}, {"lease_s": 0}, {"timeout_s": "long"}])
def test_a_wrong_option_is_named(extra):
    with pytest.raises(kvlink.InvalidRequestError, match=f"{next(iter(extra))}`"):
        options.parse(extra)


def test_the_sizes_in_a_recipe_of_vllm_ascend_are_accepted():
    sizes = {"dp_size": 2, "tp_size": 8}
    assert options.parse({"prefill": sizes, "decode": sizes, "lease_s": 5}).lease_s == 5
