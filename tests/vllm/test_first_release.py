"""A server with kvlink's first release, from git's history, and one with ours. Needs vLLM 0.33."""

import os
import subprocess

import pytest

from tests.vllm.servers import Server, new_prompt, until

pytestmark = pytest.mark.full

BOTH = {"kv_role": "kv_both", "kv_connector_module_path": "kvlink.engines.vllm"}
TRANSFERRED = {"name": "prompt_tokens_by_source_total", "source": "external_kv_transfer"}


def test_they_hand_over_in_both_directions(model, tmp_path):
    archive = subprocess.check_output(["git", "archive", "dc7a88d", "kvlink"])
    subprocess.run(["tar", "-xC", tmp_path], input=archive, check=True)
    env = {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}", "VLLM_PLUGINS": ""}
    under = ["env", "-C", tmp_path]
    with Server(model, under=under, env=env, **BOTH) as old, Server(model, **BOTH) as new:
        for prefill, decode in ((old.ready(), new.ready()), (new, old)):
            for tokens in (100, 1000):
                prompt, before = new_prompt(tokens), decode.metric(**TRANSFERRED)
                params = prefill.prefill(prompt)
                assert ("origin" in params["kvlink"]) == (prefill is new)
                assert decode.text(prompt, kv_transfer_params=params) == prefill.alone(prompt)
                assert decode.metric(**TRANSFERRED) - before == tokens - 1
            until(prefill.is_idle)
            assert prefill.metric("kvlink_expired_leases_total") == 0
