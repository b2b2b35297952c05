"""The demo's prefill and decode processes. The one argument is the path of a `Job`."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import kvlink
from kvlink.cache.memory.device import resolve
from kvlink.cli.demo.messages import Decoded, Job, Prefilled, SecondTurn
from kvlink.engines.transformers import Handover, load, prefill, pull, save

_KEY = "demo"
_TTL_S = 3600  # the decoder has yet to load its model
_GREEDY: dict[str, Any] = {"do_sample": False, "num_beams": 1}


def _prefill(job: Job) -> Prefilled:
    model, _, input_ids = _load(job)
    mask = torch.ones_like(input_ids)
    whole = model.generate(
        input_ids, attention_mask=mask, max_new_tokens=job.max_new_tokens, **_GREEDY
    )
    with kvlink.connect(job.control) as node:
        prefill(node, _KEY, model, input_ids, ttl_s=_TTL_S, device=model.device, **_GREEDY)
    tokens = input_ids.shape[1]
    return Prefilled(tokens, whole[0, tokens:].tolist())


def _decode(job: Job) -> Decoded:
    model, tokenizer, input_ids = _load(job)
    computed: list[int] = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, arguments: computed.append(arguments[0].numel())
    )
    with kvlink.connect(job.control) as node:
        handover = pull(node, job.source, _KEY, model, input_ids, device=model.device)
        why = node.check(job.source).why
    whole = handover.inputs["input_ids"]
    if job.max_new_tokens > 1 and not handover.finished:
        whole = model.generate(**handover.inputs, max_new_tokens=job.max_new_tokens - 1, **_GREEDY)
    token_ids = whole[0, input_ids.shape[1] :].tolist()
    first = token_ids, tokenizer.decode(token_ids), sum(computed), handover.transfer, why
    return Decoded(*first, _second_turn(model, whole, handover, computed))


def _second_turn(
    model: Any, whole: torch.Tensor, handover: Handover, computed: list[int]
) -> SecondTurn | None:
    """Its prompt is the first's with the answer. None for a model whose KV cannot be reused."""
    room = 4 * handover.transfer.nbytes * whole.shape[1] // (handover.transfer.tokens or 1)
    step = {"max_new_tokens": 1, **_GREEDY}
    with kvlink.start(store_bytes=max(room, 64 << 20), store_chunk_tokens=8) as store:
        try:
            save(store, store.address, model, whole, handover.cache).result()
        except kvlink.InvalidRequestError:
            return None
        inputs = load(store, store.address, model, whole, timeout_s=30)
    computed.clear()
    found, count = model.generate(**inputs, **step).tolist(), sum(computed)
    wanted = model.generate(whole, attention_mask=torch.ones_like(whole), **step).tolist()
    return SecondTurn(whole.shape[1], count, found == wanted)


def _load(job: Job) -> tuple[Any, Any, torch.Tensor]:
    """The model, its tokenizer and the prompt's ids. A bad prompt or device loads no weights."""
    device = resolve(job.device)
    with _loading(job.model):
        config = AutoConfig.from_pretrained(job.model, trust_remote_code=False)
        tokenizer: Any = AutoTokenizer.from_pretrained(job.model, trust_remote_code=False)
    input_ids = tokenizer(job.prompt, return_tensors="pt").input_ids
    tokens = input_ids.shape[1]
    if not tokens:
        raise kvlink.InvalidRequestError(f"{job.model} has no tokenizer that reads the prompt")
    limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    if limit is not None and tokens + job.max_new_tokens > limit:
        raise kvlink.InvalidRequestError(
            f"the prompt is too long: its {tokens} tokens and {job.max_new_tokens} new ones "
            f"(--max-new-tokens) are over the {limit} that {job.model} takes"
        )
    with _loading(job.model):
        model: Any = AutoModelForCausalLM.from_pretrained(job.model, trust_remote_code=False)
    return model.to(device), tokenizer, input_ids.to(device)


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, the file formats and each model have their own kinds
        why = str(error).strip().partition("\n")[0] or type(error).__name__
        raise kvlink.NotFoundError(f"cannot load model {name!r}: {why}") from error


def main() -> None:
    job = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=Job)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for the answer
            answer = _prefill(job) if job.role == "prefill" else _decode(job)
    except kvlink.KVLinkError as error:
        sys.exit(f"\n{error}")  # a progress bar may have left its line open
    sys.stdout.buffer.write(msgspec.json.encode(answer) + b"\n")
    sys.stdout.flush()


if __name__ == "__main__":
    main()
