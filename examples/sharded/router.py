"""Start both deployments, tell each where the other is, and collect the reports."""

import contextlib
import multiprocessing
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from examples.sharded import ranks
from examples.sharded.ranks import Decode, Prefill, Report
from examples.sharded.weights import Parallel, Weights


def generate(
    weights: Weights,
    prompt: list[int],
    new_tokens: int,
    prefill: Parallel,
    decode: Parallel,
    *,
    push: bool = False,
) -> tuple[list[Report], list[Report]]:
    """The reports of the prefill ranks and of the decode ranks."""
    if not prompt or new_tokens < 1:
        raise ValueError("the prompt and the new tokens must each be one token or more")
    if weights.positions is not None and len(prompt) + new_tokens > len(weights.positions):
        raise ValueError(f"the model takes {len(weights.positions)} tokens at most")
    first, second = weights.split(prefill), weights.split(decode)
    with (
        _deployment(Prefill(prompt, push), first) as senders,
        _deployment(Decode(len(prompt), new_tokens, push), second) as receivers,
    ):
        pipes, count = senders + receivers, len(senders)
        addresses = _hear(pipes)
        for index, pipe in enumerate(pipes):
            pipe.send(addresses[count:] if index < count else addresses[:count])
        reports = _hear(pipes)
    return reports[:count], reports[count:]


@contextlib.contextmanager
def _deployment(job: Prefill | Decode, parts: list[Weights]) -> Iterator[list[Connection]]:
    """A process for each part, which is given no other weights."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", ranks.__name__, "kvlink.client.embedded"])
    pipes, processes = [], []
    with tempfile.TemporaryDirectory() as name:
        try:
            for rank, part in enumerate(parts):
                torch.save(part, Path(name, f"{rank}.pt"))
                ours, theirs = context.Pipe()
                with theirs:
                    arguments = job, Path(name), rank, len(parts), theirs
                    process = context.Process(target=ranks.main, args=arguments, daemon=True)
                    process.start()
                pipes.append(ours)
                processes.append(process)
            yield pipes
            for pipe in pipes:
                pipe.send(None)
            for process in processes:
                process.join(ranks.TIMEOUT_S)
        finally:
            for pipe, process in zip(pipes, processes, strict=True):
                process.kill()
                process.join()
                pipe.close()


def _hear(pipes: list[Connection]) -> list[Any]:
    """One message from each rank."""
    heard: dict[Any, Any] = {}
    while waiting := [pipe for pipe in pipes if pipe not in heard]:
        if not (ready := wait(waiting, ranks.TIMEOUT_S)):
            raise RuntimeError(f"{len(waiting)} ranks said nothing for {ranks.TIMEOUT_S} s")
        try:
            heard |= {pipe: pipe.recv() for pipe in waiting if pipe in ready}
        except (EOFError, ConnectionError):
            raise RuntimeError("a rank has died") from None
    return [heard[pipe] for pipe in pipes]
