"""A KV connector for vLLM. See docs/vllm.md."""

from kvlink.engines.vllm import releases  # noqa: F401  (first: it refuses an unknown vLLM)
from kvlink.engines.vllm.connector import KVLinkConnector

__all__ = ["KVLinkConnector"]
