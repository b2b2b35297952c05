"""The two kinds of worker. Each is a client of its own daemon, and serves a request a thread."""

import os
import threading
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

import kvlink
from kvlink.engines.transformers import make_pool, prefill, pull, store

BLOCKS, BLOCK_SIZE = 256, 4
WAIT_S = 120


@dataclass(frozen=True)
class Answer:
    token_ids: list[int]  # the new ones
    moved: int = 0  # tokens whose KV crossed the link
    seconds: float = 0.0  # of that transfer


class Worker:
    def __init__(self, control: str, model: PreTrainedModel) -> None:
        self._node, self._model = kvlink.connect(control), model

    def address(self) -> str:
        return self._node.address

    def pid(self) -> int:
        return os.getpid()


class Prefiller(Worker):
    def __init__(self, control: str, model: PreTrainedModel) -> None:
        super().__init__(control, model)
        self._request, self._cancelled = threading.local(), threading.Event()
        layers = next(part for part in model.modules() if isinstance(part, torch.nn.ModuleList))
        layers[-1].register_forward_pre_hook(self._before_last_layer)

    def prefill(self, key: str, prompt: list[int], *, slow: bool = False) -> None:
        """A `slow` prefill stands for a long one: its last layer waits until `cancel`."""
        self._request.slow = slow
        prefill(self._node, key, self._model, torch.tensor([prompt]), ttl_s=WAIT_S)

    def cancel(self, key: str) -> None:
        """Ending the key also ends the decoder's pull."""
        self._node.release(key).result()
        self._cancelled.set()

    def _before_last_layer(self, *_: object) -> None:
        if self._request.slow:
            self._cancelled.wait(WAIT_S)


class Decoder(Worker):
    def __init__(self, control: str, model: PreTrainedModel) -> None:
        super().__init__(control, model)
        self._pool = make_pool(self._node, model, BLOCKS, BLOCK_SIZE)

    def decode(self, peer: str, key: str, prompt: list[int], new: int) -> Answer:
        ids, options = torch.tensor([prompt]), {"wait": True, "timeout_s": WAIT_S}
        handover = pull(self._node, peer, key, self._model, ids, pool=self._pool, **options)
        sequence = handover.inputs["input_ids"]
        if new > 1 and not handover.finished:
            sequence = self._model.generate(**handover.inputs, max_new_tokens=new - 1)
        store(self._pool, self._model, sequence, handover.cache)
        moved = handover.transfer
        return Answer(sequence[0, len(prompt) :].tolist(), moved.tokens, moved.seconds)

    def answer_alone(self, prompt: list[int], new: int) -> Answer:
        ids = torch.tensor([prompt])
        output = self._model.generate(ids, max_new_tokens=new, return_dict_in_generate=True)
        store(self._pool, self._model, output.sequences, output.past_key_values)
        return Answer(output.sequences[0, len(prompt) :].tolist())

    def available(self) -> int:
        return self._pool.available

    def is_pulling(self) -> bool:
        return any(cache["holds"] for cache in self._node.status()["caches"])
