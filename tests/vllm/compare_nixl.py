"""Time to first token through the router, with kvlink and with vLLM's NixlConnector.

    tests/vllm/run -s tests/vllm/compare_nixl.py

It is a measurement, so the tests leave it out. It needs NIXL in the tests' environment.
"""

import contextlib
import statistics

from tests.vllm.servers import Router, Server, new_prompt, until

NIXL = {"kv_connector": "NixlConnector"}
SIDE_CHANNEL, HITS = "VLLM_NIXL_SIDE_CHANNEL_PORT", "external_prefix_cache_hits_total"
REPEATS = 20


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

        for tokens in (128, 1024):
            before = {name: decode.metric(HITS) for name, (_, decode, _) in pairs.items()}
            times = {name: [] for name in (*pairs, "one engine")}
            for _ in range(REPEATS):  # in turns, so that all meet the same load on the host
                for name, (prefill, _, router) in pairs.items():
                    times[name].append(router.first_token_ms(new_prompt(tokens)))
                    until(prefill.is_idle)
                times["one engine"].append(pairs["kvlink"][0].first_token_ms(new_prompt(tokens)))
            for name, (_, decode, _) in pairs.items():
                assert decode.metric(HITS) - before[name] >= REPEATS * (tokens - 1)
            for name, taken in times.items():
                low, median, high = statistics.quantiles(taken)
                print(f"\n{tokens} tokens, {name}: {median:.0f} ms ({low:.0f} to {high:.0f})")
