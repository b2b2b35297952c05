"""Hands a prompt from one Hugging Face transformers model to its copy in another process.

    prefill(node, "request-1", model, input_ids)                   # on the prefill side

    handover = pull(node, address, "request-1", model, input_ids)  # on the decode side
    model.generate(**handover.inputs, max_new_tokens=19)

The prompt's whole KV moves, with the first new token, so the decoder never computes the prompt.
Each layer can be pulled as soon as it is computed. With a pool, only what the decoder lacks moves.
"""

from kvlink.engines.transformers.handover import Handover, make_pool, prefill, pull, store
from kvlink.engines.transformers.prefixes import load, save

__all__ = ["Handover", "load", "make_pool", "prefill", "pull", "save", "store"]
