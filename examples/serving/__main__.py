"""Serve multi-turn chats on two prefill and two decode workers, and compare with one process."""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import kvlink
from examples.serving.cluster import cluster
from examples.serving.router import Request, Router


def _line(request: Request) -> str:
    source = "alone" if request.prefiller is None else f"from prefill {request.prefiller}"
    parts = [f"decode {request.decoder} {source}", f"{len(request.prompt)} tokens"]
    if answer := request.answer:
        parts.append(f"{answer.moved} moved in {answer.seconds * 1000:.1f} ms")
    return f"{request.key:9}" + ", ".join(filter(None, [*parts, request.note]))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.serving", description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--max-new-tokens", type=int, default=8, help="of each turn")
    args = parser.parse_args()
    if (new := args.max_new_tokens) < 1:
        parser.error("--max-new-tokens must be 1 or more")
    torch.set_num_threads(1)  # torch's threads do not survive a fork
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        model.generation_config = GenerationConfig()  # greedy, and past any end of text
        with cluster(model) as (prefillers, decoders):
            before = [decoder.available() for decoder in decoders]
            router = Router(prefillers, decoders, new)
            requests = router.run(lambda text: tokenizer.encode(text, add_special_tokens=False))
            after = [decoder.available() for decoder in decoders]
    except (OSError, ValueError, RuntimeError, kvlink.KVLinkError) as error:
        parser.exit(1, f"error: {error}\n")

    same = True
    for request in requests:
        print(_line(request))
        if request.answer:
            alone = model.generate(torch.tensor([request.prompt]), max_new_tokens=new)
            same &= request.answer.token_ids == alone[0, len(request.prompt) :].tolist()
    print(f"Available blocks in the pools: {before} before, {after} after.")
    print("The tokens", "equal" if same else "DIFFER from", "those of one process.")
    return 0 if same and before == after else 1


if __name__ == "__main__":
    sys.exit(main())
