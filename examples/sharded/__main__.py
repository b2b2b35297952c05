"""Prefill a model on one set of ranks, decode it on another, and compare with one process."""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import kvlink
from examples.sharded import router, weights
from examples.sharded.ranks import Report


def _line(side: str, report: Report) -> str:
    shard = report.shard
    moved = f"lease {report.lease}" if report.lease else f"{report.nbytes} bytes"
    ids = shard.layer_ids or range(shard.layers)
    return (
        f"{side} stage {shard.pp_rank} rank {shard.tp_rank}: layers {ids[0]} to {ids[-1]}, {moved}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.sharded", description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 or a Llama")
    parser.add_argument("--prefill", default="tp2pp2", help="such as tp2, pp4 or tp2pp2")
    parser.add_argument("--decode", default="tp3")
    parser.add_argument("--push", action="store_true", help="push the KV instead of pulling it")
    parser.add_argument("--prompt", default="The river ran past the old mill, and the miller")
    parser.add_argument("--max-new-tokens", type=int, default=16)
    args = parser.parse_args()
    try:
        sides = weights.Parallel.parse(args.prefill), weights.Parallel.parse(args.decode)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        prompt = tokenizer(args.prompt).input_ids
        prefill, decode = router.generate(
            weights.read(model), prompt, args.max_new_tokens, *sides, push=args.push
        )
    except (OSError, ValueError, RuntimeError, kvlink.KVLinkError) as error:
        parser.exit(1, f"error: {error}\n")

    for side, reports in (("prefill", prefill), ("decode", decode)):
        for report in reports:
            print(_line(side, report))
    print(repr(tokenizer.decode(prompt + decode[0].tokens)))

    model.generation_config = GenerationConfig()  # greedy, and past any end of text
    alone = model.generate(torch.tensor([prompt]), max_new_tokens=args.max_new_tokens)
    same = all(report.tokens == alone[0, len(prompt) :].tolist() for report in decode)
    print("The tokens", "equal" if same else "DIFFER from", "those of one process.")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
