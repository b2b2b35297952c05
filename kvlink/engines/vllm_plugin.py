"""Gives vLLM the connector's name. Every vLLM process calls this, so it loads no connector."""

import contextlib


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    with contextlib.suppress(ValueError):  # it has the name already
        KVConnectorFactory.register_connector(
            "KVLinkConnector", "kvlink.engines.vllm", "KVLinkConnector"
        )
