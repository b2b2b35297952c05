"""How much of a transfer is left when the prefill ends, if layers move as they are computed.

    python benchmarks/layerwise.py [--model NAME] [--tokens N] [--runs N] [--json]

This process prefills through the transformers adapter, and another pulls through a relay in a
third. The relay's rate is set so that the transfer alone takes half as long as the prefill alone.
What is left is the time from the return of `prefill` to the return of `pull`, over the time of a
`pull` that starts after the prefill. The exit status is 1 if the median is over the target, if the
link was not as slow as intended, or if the KV or the first token differ from a plain forward pass.
"""

import argparse
import asyncio
import contextlib
import hashlib
import json
import multiprocessing
import statistics
import sys
import time

TARGET = 0.15
TRANSFER_OVER_PREFILL = (0.4, 0.6)
TIMEOUT_S = 600
CHUNK_BYTES = 1 << 16
BURST_S = 0.005  # of sending that a relay which woke late may make up for


def relay(pipe, address, rate, carried):
    """Forward to `address`. All the replies share `rate` bytes a second, and count in `carried`."""
    host, port = address.rsplit(":", 1)
    free_at = 0.0

    async def pump(reader, writer, paced):
        nonlocal free_at
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while chunk := await reader.read(CHUNK_BYTES):
                if paced:
                    now = time.monotonic()
                    free_at = max(free_at, now - BURST_S) + len(chunk) / rate.value
                    await asyncio.sleep(free_at - now)
                    carried.value += len(chunk)
                writer.write(chunk)
                await writer.drain()

    async def forward(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(host, port)
        await asyncio.gather(pump(reader, far_writer, False), pump(far_reader, writer, True))

    async def serve():
        server = await asyncio.start_server(forward, "127.0.0.1", 0)
        pipe.send(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
        await server.serve_forever()

    asyncio.run(serve())


def load(options):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(options.model).eval()
    seeded = torch.Generator().manual_seed(0)
    return model, torch.randint(model.config.vocab_size, (1, options.tokens), generator=seeded)


def digest(cache, first_token):
    import torch

    found = hashlib.blake2b(str(int(first_token)).encode())
    for layer in cache.layers:
        for tensor in (layer.keys, layer.values):
            found.update(tensor.contiguous().view(torch.uint8).numpy())
    return found.hexdigest()


def decoder(pipe, options, address):
    """Pull each key that comes down the pipe, and say when it began and ended."""
    import kvlink
    from kvlink.engines.transformers import pull

    model, ids = load(options)
    with kvlink.start() as node, contextlib.suppress(EOFError):
        link = node.link(address, transport="tcp")
        pipe.send("ready")
        while key := pipe.recv():
            began = time.monotonic()
            handover = pull(node, link, key, model, ids, timeout_s=TIMEOUT_S, wait=True)
            ended = time.monotonic()
            pipe.send((began, ended, digest(handover.cache, handover.inputs["input_ids"][0, -1])))


@contextlib.contextmanager
def child(context, target, *arguments, grace_s=0):
    ours, theirs = context.Pipe()
    process = context.Process(target=target, args=(theirs, *arguments), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        ours.close()
        process.join(grace_s)
        process.kill()
        process.join()


def measure(options):
    import torch

    import kvlink
    from kvlink.engines.transformers import prefill

    context = multiprocessing.get_context("spawn")
    rate, carried = context.RawValue("d", 1e12), context.RawValue("q", 0)
    with contextlib.ExitStack() as stack:
        node = stack.enter_context(kvlink.start())
        address = stack.enter_context(child(context, relay, node.address, rate, carried)).recv()
        pipe = stack.enter_context(child(context, decoder, options, address, grace_s=10))
        model, ids = load(options)
        with torch.no_grad():
            plain = model(ids, use_cache=True, logits_to_keep=1)
        wanted = digest(plain.past_key_values, plain.logits[0, -1].argmax())
        nbytes = sum(at.keys.nbytes + at.values.nbytes for at in plain.past_key_values.layers)
        pipe.recv()

        def timed_prefill(key):
            began = time.monotonic()
            prefill(node, key, model, ids, ttl_s=TIMEOUT_S, do_sample=False)
            return began, time.monotonic()

        def run(number):
            began, ended = timed_prefill(f"after-{number}")
            prefill_s = ended - began
            rate.value = nbytes / (prefill_s / 2)
            pipe.send(f"after-{number}")
            began, ended, after = pipe.recv()
            transfer_s, before = ended - began, carried.value

            pipe.send(f"during-{number}")
            began, ended = timed_prefill(f"during-{number}")
            moved = carried.value - before
            _, pulled, during = pipe.recv()
            return {
                "prefill_s": prefill_s,
                "transfer_s": transfer_s,
                "link_mb_s": rate.value / 1e6,
                "overlapped_prefill_s": ended - began,
                "transfer_over_prefill": transfer_s / (ended - began),
                "left_s": max(0.0, pulled - ended),
                "left": max(0.0, pulled - ended) / transfer_s,
                "bytes_left": max(0.0, 1 - moved / nbytes),
                "correct": after == during == wanted,
            }

        runs = [run(number) for number in range(options.runs + 1)][1:]  # the first warms up
    report = {"model": options.model, "tokens": options.tokens, "bytes": nbytes, "target": TARGET}
    report |= {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    return report | {"correct": all(run["correct"] for run in runs), "runs": runs}


def misses(report):
    low, high = TRANSFER_OVER_PREFILL
    if not report["correct"]:
        yield "the decoder's KV or first token differ from a plain forward pass"
    if not low <= (ratio := report["transfer_over_prefill"]) <= high:
        yield f"the transfer took {ratio:.2f} of the prefill, not {low} to {high}: a busy machine?"
    if report["left"] > TARGET:
        yield f"{report['left']:.1%} of the transfer was left, over the target of {TARGET:.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=1000, help="the prompt's length")
    parser.add_argument("--runs", type=int, default=5, help="after one that warms up")
    parser.add_argument("--json", action="store_true", help="print one object")
    options = parser.parse_args()
    if min(options.tokens, options.runs) < 1:
        parser.error("--tokens and --runs must be at least 1")
    report = measure(options)
    report["misses"] = list(misses(report))
    if options.json:
        print(json.dumps(report))
    else:
        print(
            "{model}, {tokens} tokens, {bytes:,} bytes of KV, link at {link_mb_s:.1f} MB/s\n"
            "one after the other: prefill {prefill_s:.3f} s, transfer {transfer_s:.3f} s\n"
            "layer by layer: prefill {overlapped_prefill_s:.3f} s, then {left_s:.3f} s more\n"
            "left when the prefill ends: {left:.1%} of the transfer's time (target {target:.0%}), "
            "{bytes_left:.1%} of its bytes".format(**report)
        )
    sys.exit("\n".join(report["misses"]) or 0)


if __name__ == "__main__":
    main()
