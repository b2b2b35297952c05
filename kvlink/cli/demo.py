"""`kvlink demo`: a real model's KV crosses a link. Only its child processes import torch."""

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import typer
from msgspec.structs import replace
from rich.console import Console, Group
from rich.text import Text

import kvlink
from kvlink.cli import show
from kvlink.cli.demo_job import Decoded, Job, Prefilled
from kvlink.cli.demo_processes import child, workspace
from kvlink.cli.options import Json
from kvlink.errors import InvalidRequestError, KVLinkError, printable

T = TypeVar("T")

# Long enough that its KV is over `small_bytes`, and so takes the link's own transport.
_PROMPT = (
    "The old lighthouse stood at the end of a long stone pier, and every evening its keeper "
    "climbed the stairs to light the lamp. One night, as a storm came in from the sea, he saw"
)


def demo(
    model: Annotated[
        str, typer.Option(help="A causal language model: a Hugging Face name or a folder.")
    ] = "distilbert/distilgpt2",
    prompt: Annotated[
        str, typer.Option(metavar="TEXT", help="The text to continue.", show_default=False)
    ] = _PROMPT,
    max_new_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many tokens to generate.")
    ] = 20,
    transport: Annotated[str, typer.Option(help="auto, tcp, local, nixl or mooncake.")] = "auto",
    device: Annotated[
        str,
        typer.Option(help="Where the model and its KV lie: cpu, cuda, npu, or one such as cuda:1."),
    ] = "cpu",
    json: Json = False,
) -> None:
    """Prefill a prompt in one process, decode it in another, and check the tokens."""
    _check(model, prompt)
    with (
        workspace() as folder,
        _daemon("prefill", folder) as (prefill_control, source),
        _daemon("decode", folder) as (decode_control, _),
    ):
        with kvlink.connect(decode_control) as node:
            node.link(source, transport=transport)
        job = Job(
            role="prefill",
            control=prefill_control,
            source=source,
            model=model,
            prompt=prompt,
            max_new_tokens=max_new_tokens,
            device=device,
        )
        # The prefill process is gone before the decoder starts: its daemon holds the KV.
        prefilled = _work(job, folder, Prefilled)
        decoded = _work(replace(job, role="decode", control=decode_control), folder, Decoded)
    report = {
        "model": model,
        "prompt": prompt,
        "prompt_tokens": prefilled.prompt_tokens,
        "text": decoded.text,
        "token_ids": decoded.token_ids,
        "matches": decoded.token_ids == prefilled.reference_ids,
        "decoder_computed_tokens": decoded.computed_tokens,
        "bytes": decoded.transfer.nbytes,
        "seconds": decoded.transfer.seconds,
        "transport": decoded.transfer.transport,
        "paths": decoded.transfer.paths,
        "device": device,
        "why": decoded.why,
    }
    show.result(report, _shown(report), json=json)
    if not report["matches"]:
        raise KVLinkError(
            f"the decoder gave tokens {decoded.token_ids}, "
            f"but one process gives {prefilled.reference_ids}"
        )


def _check(model: str, prompt: str) -> None:
    for what, text in (("the model's name", model), ("the prompt", prompt)):
        if not text:
            raise InvalidRequestError(f"{what} is empty")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequestError(f"{what} is not valid UTF-8") from None
    if importlib.util.find_spec("transformers") is None:
        raise KVLinkError(
            'the demo needs transformers, from the hf extra: pip install ".[hf]" in a kvlink clone'
        )


@contextlib.contextmanager
def _daemon(role: str, folder: Path) -> Iterator[tuple[str, str]]:
    """A standalone daemon's control endpoint and address."""
    control = f"ipc://{folder / role}"
    where = ["--listen", "127.0.0.1:0", "--control", control]
    who = ["--name", f"demo-{role}", "--role", role]
    with child(f"{role} daemon", "kvlink", "serve", "--json", *where, *who) as daemon:
        yield control, msgspec.json.decode(daemon.answer())["address"]


def _work(job: Job, folder: Path, answer: type[T]) -> T:
    path = folder / "job.json"
    path.write_bytes(msgspec.json.encode(job))
    doing = Text(f"{job.role}: running {printable(job.model)} (its first run downloads it)")
    with (
        child(f"{job.role} process", "kvlink.cli.demo_worker", str(path)) as worker,
        Console(stderr=True).status(doing),
    ):
        return msgspec.json.decode(worker.answer(), type=answer)


def _shown(report: show.Data) -> Group:
    verdict = "the same as" if report["matches"] else "DIFFERENT FROM"
    rows = {
        "model": report["model"],
        "prompt": report["prompt"],
        "text": report["text"],
        "moved": f"{report['bytes']:,} bytes, the KV of {report['prompt_tokens']} tokens",
        "time": show.duration(report["seconds"]),
        "transport": f"{report['transport']} ({', '.join(report['paths'])})",
        "check": f"{len(report['token_ids'])} new tokens, {verdict} one-process generation",
    }
    if report["device"] != "cpu":
        rows = {"device": report["device"], **rows} | (
            {"why": report["why"]} if report["why"] else {}
        )
    lines = (
        Text.assemble((f"{'' if index else name:11}", "bold"), printable(line))
        for name, value in rows.items()
        for index, line in enumerate(value.split("\n"))
    )
    return Group(*lines)
