"""The router: sends three rounds of requests to the workers, with a cancellation and a crash."""

import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import kvlink
from examples.serving.workers import WAIT_S, Answer, Decoder, Prefiller

SHORT = 8  # a prompt of fewer tokens is not worth a second worker and a transfer

CHATS = {
    "mill": ["The river ran past the old mill, and the miller", " Then winter came.", " At last,"],
    "ship": ["A ship came into the harbour at dawn, carrying", " Its captain said:", " That night"],
    "lamp": [
        "Every evening the keeper climbed to the lamp and",
        " One day a storm",
        " Years later",
    ],
    "hello": ["Hello", " Tell me about the road over the mountains.", " And after that?"],
}
CANCELLED = "Nobody will wait for the end of this long story about a garden, which"


@dataclass
class Request:
    key: str
    prompt: list[int]
    decoder: int
    prefiller: int | None = None  # None: it stays on its decoder
    note: str = ""
    answer: Answer | None = None  # None: it was cancelled


class Router:
    def __init__(self, prefillers: list[Prefiller], decoders: list[Decoder], new: int) -> None:
        self._prefillers, self._decoders, self._new = prefillers, decoders, new
        self._addresses = [worker.address() for worker in prefillers]
        self._alive = list(range(len(prefillers)))
        self._threads = ThreadPoolExecutor(16)
        self.requests: list[Request] = []

    def run(self, encode: Callable[[str], list[int]]) -> list[Request]:
        history: dict[str, list[int]] = {name: [] for name in CHATS}
        with self._threads:
            self._cancel(self._route("garden-1", encode(CANCELLED), chat=0))
            # Tried again, it moves whole: the pool kept nothing of the pull that was cut off.
            self._serve([self._route("garden-2", encode(CANCELLED), chat=0)])
            for turn in range(3):
                requests = [
                    self._route(f"{name}-{turn + 1}", history[name] + encode(texts[turn]), chat)
                    for chat, (name, texts) in enumerate(CHATS.items())
                ]
                self._serve(requests, kill=1 if turn == 1 else None)
                for name, request in zip(CHATS, requests, strict=True):
                    history[name] = request.prompt + request.answer.token_ids
        return self.requests

    def _route(self, key: str, prompt: list[int], chat: int) -> Request:
        """A chat keeps its decoder, whose pool has its earlier turns. Any prefiller will do."""
        request = Request(key, prompt, decoder=chat // 2 % len(self._decoders))
        if len(prompt) >= SHORT:
            request.prefiller = self._alive[chat % len(self._alive)]
        self.requests.append(request)
        return request

    def _serve(self, requests: list[Request], kill: int | None = None) -> None:
        """All at once. The prefiller `kill` dies after it has published, before any pull."""
        prefills = [self._prefill(r) for r in requests if r.prefiller is not None]
        if kill is not None:
            for published in prefills:
                published.result()
            self._kill(kill, requests)
        decodes = [self._decode(request) for request in requests]
        for published in prefills:
            published.result()
        for request, decoded in zip(requests, decodes, strict=True):
            request.answer = decoded.result()

    def _cancel(self, request: Request) -> None:
        """Cancel a request while its decoder is pulling it."""
        published, decoded = self._prefill(request, slow=True), self._decode(request)
        _until(lambda: decoded.done() or self._decoders[request.decoder].is_pulling())
        self._prefillers[request.prefiller].cancel(request.key)
        published.result()
        try:
            request.answer = decoded.result()
        except kvlink.NotFoundError:
            request.note = "cancelled during its transfer"

    def _kill(self, prefiller: int, requests: list[Request]) -> None:
        os.kill(pid := self._prefillers[prefiller].pid(), signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        self._alive.remove(prefiller)
        for request in requests:
            if request.prefiller == prefiller:
                request.note = "its prefill worker was killed"

    def _prefill(self, request: Request, *, slow: bool = False) -> Future[None]:
        worker = self._prefillers[request.prefiller]
        return self._threads.submit(worker.prefill, request.key, request.prompt, slow=slow)

    def _decode(self, request: Request) -> Future[Answer]:
        worker = self._decoders[request.decoder]
        if request.prefiller is None:
            return self._threads.submit(worker.answer_alone, request.prompt, self._new)
        peer = self._addresses[request.prefiller]
        return self._threads.submit(worker.decode, peer, request.key, request.prompt, self._new)


def _until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + WAIT_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the decoder did not begin its pull within {WAIT_S} s")
        time.sleep(0.01)
