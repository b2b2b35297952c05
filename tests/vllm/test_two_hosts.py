"""Prefill and decode in network and PID namespaces of their own, with a secret."""

import json
import subprocess

import pytest

import kvlink
from kvlink import address
from tests.chaos import network
from tests.vllm.servers import Router, Server, new_prompt, until

pytestmark = pytest.mark.full

SECRET = "a secret of the two hosts"


def on(host, model, **transfer):
    under = [*network.inside(host), "unshare", "--pid", "--mount-proc", "--kill-child"]
    env = {"KVLINK_LISTEN": f"0.0.0.0:{address.split(network.address(host))[1]}"}
    env |= {"VLLM_HOST_IP": network.HOSTS[host], "KVLINK_SECRET": SECRET}
    return Server(model, host=network.HOSTS[host], under=under, env=env, **transfer)


@pytest.fixture(scope="module")
def trio(model):
    network.build()
    subprocess.run(["ip", "address", "add", "10.77.0.254/24", "dev", "switch"], check=True)
    with (
        on("p0", model, kv_role="kv_producer") as prefill,
        on("d0", model, kv_role="kv_consumer", kv_load_failure_policy="recompute") as decode,
        Router(prefill, decode) as router,
    ):
        yield prefill.ready(), decode.ready(), router.ready()


def assert_serves(prefill, decode, router):
    prompt = new_prompt(1000)
    with decode.counting() as grown:
        assert router.text(prompt) == prefill.alone(prompt)
    assert grown == {"transferred": 999, "computed": 1, "blocks": 32}
    until(prefill.is_idle)


def test_kv_crosses_the_network(trio):
    assert_serves(*trio)
    (link,) = json.loads(trio[1].kvlink("status", "--json").stdout)["links"]
    assert (link["address"], link["transport"]) == (network.address("p0"), "tcp")
    assert trio[1].log().count("by socket, the slowest path: ") == 1


def test_a_peer_with_another_secret_is_refused(trio):
    with kvlink.start(secret="another secret") as node, pytest.raises(kvlink.AuthError):
        node.link(network.address("p0"))


def test_the_decoder_outlives_a_killed_prefill_and_pulls_from_it_after_a_restart(trio):
    prefill, decode, router = trio
    assert_serves(prefill, decode, router)
    prompts = [new_prompt(), new_prompt()]
    tickets = [prefill.prefill(prompt) for prompt in prompts]

    def assert_recomputes(index):
        with decode.counting() as grown:
            text = decode.text(prompts[index], kv_transfer_params=tickets[index])
        assert text == decode.alone(prompts[index])
        assert grown["failed"] == 1 and "blocks" not in grown

    prefill.kill()
    assert_recomputes(0)
    prefill.start()
    prefill.ready()
    assert_recomputes(1)
    assert_serves(prefill, decode, router)
