"""`kvlink demo`: a real model's KV crosses a link. Only its child processes import torch."""

import importlib.util
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import typer
from msgspec.structs import replace
from rich.console import Console, Group
from rich.text import Text

import kvlink
from kvlink.cli import show
from kvlink.cli.children import child, daemon, workspace
from kvlink.cli.demo.messages import Decoded, Job, Prefilled
from kvlink.cli.options import Json, Transport
from kvlink.errors import InvalidRequestError, KVLinkError, printable

T = TypeVar("T")

# Long enough that its KV is over `small_bytes`, and so takes the link's own transport.
_PROMPT = (
    "The old lighthouse stood at the end of a long stone pier, and every evening its keeper "
    "climbed the stairs to light the lamp. One night, as a storm came in from the sea, he saw"
)


def demo(
    model: Annotated[
        str,
        typer.Option(metavar="NAME", help="A causal language model on Hugging Face, or a folder."),
    ] = "distilbert/distilgpt2",
    prompt: Annotated[
        str, typer.Option(metavar="TEXT", help="The text to continue.", show_default=False)
    ] = _PROMPT,
    max_new_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many tokens to generate.")
    ] = 20,
    transport: Transport = "auto",
    device: Annotated[
        str,
        typer.Option(metavar="NAME", help="Of the model and its KV: cpu, cuda, npu, cuda:1..."),
    ] = "cpu",
    json: Json = False,
) -> None:
    """Prefill in one process, decode in another, and check the tokens."""
    _check(model, prompt)
    with (
        workspace() as folder,
        daemon("prefill", folder, "--name=demo-prefill", "--role=prefill") as (source, p_control),
        daemon("decode", folder, "--name=demo-decode", "--role=decode") as (_, d_control),
    ):
        with kvlink.connect(d_control) as node:
            node.link(source, transport=transport)
        job = Job(
            role="prefill",
            control=p_control,
            source=source,
            model=model,
            prompt=prompt,
            max_new_tokens=max_new_tokens,
            device=device,
        )
        # The prefill process is gone before the decoder starts: its daemon holds the KV.
        prefilled = _work(job, folder, Prefilled)
        decoded = _work(replace(job, role="decode", control=d_control), folder, Decoded)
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
        "second_turn": msgspec.to_builtins(decoded.second_turn),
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


def _work(job: Job, folder: Path, answer: type[T]) -> T:
    path = folder / "job.json"
    path.write_bytes(msgspec.json.encode(job))
    doing = Text(f"{job.role}: running {printable(job.model)} (its first run downloads it)")
    with (
        child(f"{job.role} process", "kvlink.cli.demo.worker", str(path)) as worker,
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
    if turn := report["second_turn"]:
        verdict = "the same" if turn["matches"] else "ANOTHER"
        rows["next turn"] = (
            f"a store had all but {turn['computed_tokens']} of its {turn['prompt_tokens']} "
            f"tokens, and it gave {verdict} next token"
        )
    if report["device"] != "cpu":
        rows["device"] = "; ".join(filter(None, [report["device"], report["why"]]))
    return show.fields(rows)
