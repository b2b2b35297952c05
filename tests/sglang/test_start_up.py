"""What the plug-in changes, and what it refuses."""

import json
import os
import subprocess
import sys

import pytest
import sglang
import torch
from sglang.srt.disaggregation import decode, prefill, utils
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.disaggregation.utils import MetadataBuffers
from sglang.srt.mem_cache.memory_pool import NoOpMHATokenToKVPool

from kvlink import IncompatibleError
from kvlink.engines.sglang import pools, releases
from tests.sglang.ranks import kv_args_of, new_pool
from tests.sglang.servers import START_S, Server, save_model

LAUNCH = """
import json, sys
import sglang.launch_server
sglang.launch_server.load_plugins()
import sglang.srt.entrypoints.http_server
from sglang.srt.plugins.hook_registry import HookRegistry
assert not HookRegistry._patched
print(json.dumps(list(sys.modules)))
"""
FLAG = "--disaggregation-transfer-backend"


def python(code, *args, **env):
    command = [sys.executable, "-W", "ignore", "-c", code, *args]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def test_a_server_that_does_not_name_kvlink_imports_one_small_module_more():
    ours, theirs = (
        set(json.loads(python(LAUNCH, FLAG, "nixl", SGLANG_PLUGINS=allowed).stdout))
        for allowed in ("kvlink", "no-plug-in")
    )
    assert ours ^ theirs == {"kvlink_sglang"}


@pytest.mark.parametrize(
    "change, sentence",
    [
        (
            "sglang.__version__ = '1.1.0'",
            "kvlink's back end does not fit SGLang 1.1.0: it needs 1.0.1 or a later 1.0.",
        ),
        (
            "del sglang.srt.arg_groups.choices.add_disagg_transfer_backend_choices",
            "kvlink cannot add its back end to this release of SGLang: cannot import name",
        ),
    ],
)
def test_a_release_that_does_not_fit_ends_only_a_server_that_names_kvlink(change, sentence):
    code = f"""
import sglang.launch_server, sglang.srt.plugins as plugins, sys
{change}
plugins.load_plugins()
print("started")
plugins._plugins_loaded = False
sys.argv += ["{FLAG}", "kvlink"]
plugins.load_plugins()
"""
    ended = python(code)
    assert (ended.returncode, ended.stdout) == (1, "started\n")
    assert "Traceback" not in ended.stderr
    assert ended.stderr.splitlines()[-1].startswith(sentence)


def test_a_program_that_names_the_back_end_gets_the_error_too():
    code = """
import sglang.srt.plugins
sglang.srt.plugins.load_plugins()
sglang.__version__ = "0.5.9"
sglang.srt.disaggregation.utils.TransferBackend("kvlink")
"""
    assert "does not fit SGLang 0.5.9" in python(code).stderr.splitlines()[-1]


def test_a_patch_release_fits_only_if_what_we_rely_on_is_there(monkeypatch, tmp_path):
    monkeypatch.setattr(sglang, "__version__", "1.0.2.post1")
    releases.require_fit()
    with monkeypatch.context() as changed, pytest.raises(IncompatibleError, match="be found"):
        changed.delattr(utils, "pre_alloc_fill_len")
        releases.require_fit()
    with monkeypatch.context() as changed, pytest.raises(IncompatibleError, match="now takes"):
        changed.setattr(prefill.PrefillBootstrapQueue, "create_sender", lambda self, reqs: None)
        releases.require_fit()
    (source := tmp_path / "decode.py").write_text("decode_req.kv_receiver.send_scales()\n")
    monkeypatch.setattr(decode, "__file__", str(source))
    with pytest.raises(IncompatibleError, match="asks a back end for send_scales"):
        releases.require_fit()


def described(pool):
    return kv_args_of(pool, MetadataBuffers(2, 16, torch.float32, 8))


@pytest.mark.parametrize("state", StateType)
def test_every_other_kind_of_state_is_refused_by_name(state):
    args = described(pool := new_pool(2, 16, range(2)))
    args.state_types = [state]
    with pytest.raises(IncompatibleError, match=f"not the state {state.name} of"):
        pools.pages(pool, args)


def test_a_draft_model_another_layout_and_another_pool_are_refused_by_name():
    args = described(pool := new_pool(2, 16, range(2)))
    other = NoOpMHATokenToKVPool(64, 16, torch.bfloat16, 2, 16, 2, "cpu", False)
    with pytest.raises(IncompatibleError, match="not a NoOpMHATokenToKVPool"):
        pools.pages(other, args)
    with pytest.raises(IncompatibleError, match="not the layout hnd"):
        pools.pages(new_pool(2, 16, range(2), kv_cache_layout="hnd"), args)
    with pytest.raises(IncompatibleError, match="would move other buffers"):
        pools.pages(new_pool(2, 16, range(2)), args)
    args.num_draft_entries = 2
    with pytest.raises(IncompatibleError, match="not a draft model's KV"):
        pools.pages(pool, args)


def refusal(model, flags=""):
    with Server(model, "decode", flags) as server:
        server.process.wait(START_S)
        return server.log()


def test_a_server_with_a_flag_that_is_not_covered_does_not_start(model):
    assert "does not cover --enable-pd-role-switch" in refusal(model, "--enable-pd-role-switch")


def test_a_server_with_sliding_windows_does_not_start(tmp_path):
    model = save_model(tmp_path, family="gemma2", sliding_window=64, hidden_act="gelu_pytorch_tanh")
    assert "and not the state SWA of a SWAKVPool" in refusal(model)
