"""Real servers that hand over by NIXL and by Mooncake, on those libraries' TCP back ends."""

import pytest

from tests.vllm.servers import Server, new_prompt, until

pytestmark = pytest.mark.full


@pytest.mark.parametrize("transport", ["nixl", "mooncake"])
def test_the_transport_setting_picks_the_fabric(model, transport):
    env = {"KVLINK_TRANSPORT": transport, "KVLINK_SECRET": "a secret", "UCX_TLS": "tcp"}
    with (
        Server(model, env=env, kv_role="kv_producer") as prefill,
        Server(model, env=env, kv_role="kv_consumer") as decode,
    ):
        prompt = new_prompt(1000)
        decode.ready()
        params = prefill.ready().prefill(prompt)
        with decode.counting() as grown:
            assert decode.text(prompt, kv_transfer_params=params) == prefill.alone(prompt)
        assert grown == {"transferred": 999, "computed": 1, "blocks": 32}
        until(lambda: f" by {transport}" in decode.log())
        until(prefill.is_idle)
