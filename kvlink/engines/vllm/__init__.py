"""A KV connector for vLLM 0.33. See docs/vllm.md."""

from kvlink.engines.vllm.connector import KVLinkConnector

__all__ = ["KVLinkConnector"]
