"""Time to first token through sglang-router, with kvlink and with mooncake_tcp.

    tests/sglang/run compare [REPEATS]

Both pairs of servers run at once and take turns, so they meet the same load on the host. kvlink is
held to TCP, though on one host it would read the other's memory.

The model has 128 KiB of KV a token, as Llama 3 8B has, but little else. Otherwise a CPU's forward
pass would hide the hand-over.
"""

import contextlib
import io
import statistics
import subprocess
import sys
import tempfile
import time

from tests.sglang.servers import Pair, at_once, body, new_prompt, save_model

SIZES = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
SIZES |= {"num_hidden_layers": 16, "hidden_size": 64, "intermediate_size": 64}
FLAGS = "--page-size 16 --max-total-tokens 1024 --context-length 512"
BACK_ENDS = "kvlink", "mooncake_tcp"
SLOWED = "tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 100ms"
PROMPTS = [(32, False), (256, False), (256, True)]  # tokens, and whether prefill has them


def first_token_ms(router, prompt):
    start = time.perf_counter()
    with router.http.stream("POST", "/generate", json=body(prompt, 1, stream=True)) as response:
        first = next(lines := response.iter_lines())
        took = time.perf_counter() - start
        assert '"output_ids":[' in first.replace(" ", "") and "abort" not in first, first
        list(lines)
    return 1e3 * took


def measure(pairs, link, repeats):
    for tokens, cached in PROMPTS:
        times, prompt = {name: [] for name in pairs}, new_prompt(tokens)
        ours, theirs = (pair.router.tokens(prompt) for pair in pairs.values())
        assert ours == theirs
        for turn in range(repeats):
            prompt = prompt if cached else new_prompt(tokens)
            for name in BACK_ENDS[:: 1 if turn % 2 else -1]:
                times[name].append(first_token_ms(pairs[name].router, prompt))
        cells = [link, f"{tokens:,} tokens, {'cached at prefill' if cached else 'new'}"]
        for low, median, high in map(statistics.quantiles, times.values()):
            cells.append(f"{median:.0f} ms ({low:.0f} to {high:.0f})")
        print(f"| {' | '.join(cells)} |", flush=True)


def main(repeats=20):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        model = save_model(folder, **SIZES)

        def start(name):
            prefill = f"{FLAGS} --chunked-prefill-size 128"
            return stack.enter_context(
                Pair(model, prefill, FLAGS, backend=name, KVLINK_TRANSPORT="tcp")
            )

        pairs = dict(zip(BACK_ENDS, at_once(start, BACK_ENDS), strict=True))
        print(f"Medians of {repeats}, with their quartiles\n")
        print(f"| Link | Prompt | {' | '.join(BACK_ENDS)} |\n|---|---|---|---|")
        measure(pairs, "Loopback", int(repeats))
        subprocess.run(SLOWED.split(), check=True)
        measure(pairs, "1 Gbit/s", int(repeats))
        with contextlib.redirect_stdout(io.StringIO()):  # the servers' logs are for a failure
            stack.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
