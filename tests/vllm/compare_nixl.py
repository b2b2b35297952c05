"""Time to first token through the router, with kvlink and with vLLM's NixlConnector.

    tests/vllm/run -s tests/vllm/compare_nixl.py

It is a measurement, so the tests leave it out.
"""

import contextlib
import os
import statistics

import psutil

from tests.vllm.servers import Router, Server, new_prompt, until

NIXL = {"kv_connector": "NixlConnector"}
SIDE_CHANNEL, HITS = "VLLM_NIXL_SIDE_CHANNEL_PORT", "external_prefix_cache_hits_total"
REPEATS = 21


def unpin():
    """On a CPU, NixlConnector pins each worker to the same core, with its forward pass."""
    for process in psutil.Process().children(recursive=True):
        for thread in process.threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, os.sched_getaffinity(0))


def test_time_to_first_token(model):
    with contextlib.ExitStack() as stack:

        def pair(connector):
            prefill, decode = (
                stack.enter_context(
                    Server(model, env={SIDE_CHANNEL: port}, kv_role=role, **connector)
                )
                for role, port in (("kv_producer", "5600"), ("kv_consumer", "5601"))
            )
            return prefill, decode, stack.enter_context(Router(prefill, decode))

        pairs = {"kvlink": pair({}), "NixlConnector": pair(NIXL)}
        for processes in pairs.values():
            prefill, _, router = (process.ready() for process in processes)
            prompt = new_prompt()
            assert router.text(prompt) == prefill.alone(prompt)
        unpin()
        servers = [server for processes in pairs.values() for server in processes[:2]]
        ways = [(name, router) for name, (_, _, router) in pairs.items()]
        ways.append(("one engine", servers[0]))

        for tokens in (128, 1024):
            before = {name: decode.metric(HITS) for name, (_, decode, _) in pairs.items()}
            times = {name: [] for name in (*pairs, "one engine")}
            for turn in range(REPEATS):  # so that all meet the same load on the host
                for name, api in ways[turn % 3 :] + ways[: turn % 3]:
                    times[name].append(api.first_token_ms(new_prompt(tokens)))
                    until(lambda: all(server.is_idle() for server in servers))
            for name, (_, decode, _) in pairs.items():
                assert decode.metric(HITS) - before[name] >= REPEATS * (tokens - 1)
            for name, taken in times.items():
                low, median, high = statistics.quantiles(taken)
                print(f"\n{tokens} tokens, {name}: {median:.0f} ms ({low:.0f} to {high:.0f})")
