"""What a store saves on a hit, and what it costs when nothing is reused.

    RELEASE=0.33 tests/vllm/run -s tests/vllm/measure_store.py

It is a measurement, so the tests leave it out. On a CPU, later releases spend most of a step in
Triton's interpreter, which would hide the store's cost.
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from tests.vllm.servers import Server, Store, new_prompt, save_model, until

ROUNDS, REQUESTS, PROMPT, ANSWER = 12, 8, 500, 32  # an answer completes a chunk too


def spread(values, digits=0):
    return "{1:.{3}f} ({0:.{3}f} to {2:.{3}f})".format(*statistics.quantiles(values), digits)


def seconds_for_a_round(server):
    prompts, start = [new_prompt(PROMPT) for _ in range(REQUESTS)], time.perf_counter()
    with ThreadPoolExecutor(REQUESTS) as pool:
        list(pool.map(lambda prompt: server.text(prompt, max_tokens=ANSWER), prompts))
    return time.perf_counter() - start


def test_a_hit_and_no_reuse(tmp_path):
    model = str(save_model(tmp_path, intermediate_size=4096))
    disk = ["--store-path", tmp_path / "store", "--store-disk-bytes", "256MiB"]
    with Store("--store-bytes", "128MiB", *disk) as store:  # both tiers fill, and then evict
        uses = {"kv_connector_extra_config": {"store": store.ready().address}}
        with (
            Server(model, kv_role="kv_both", **uses) as one,
            Server(model, kv_role="kv_both", **uses) as other,
            Server(model, kv_role="kv_both") as no,
        ):
            for server in (one.ready(), other.ready(), no.ready()):
                seconds_for_a_round(server)

            misses, hits = [], []
            for _ in range(ROUNDS):
                misses.append(no.first_token_ms(prompt := new_prompt(2048)))
                other.text(prompt, max_tokens=1)
                until(other.is_idle)
                with one.counting() as grown:
                    hits.append(one.first_token_ms(prompt))
                assert grown == {"transferred": 2047, "computed": 1}
            print(f"\nfirst token of 2,048: {spread(misses)} ms computed, {spread(hits)} ms stored")

            saved, shares = one.metric("kvlink_save_bytes_total"), []
            for round in range(2 * ROUNDS):  # in turns, so that both meet the same load
                order = (one, no) if round % 2 else (no, one)
                took = {server: seconds_for_a_round(server) for server in order}
                shares.append(took[no] / took[one])
            assert one.metric("kvlink_save_bytes_total") > saved and not one.counts()["failures"]
            print(f"throughput with a store, as a share of that with none: {spread(shares, 3)}")
    assert statistics.median(hits) <= statistics.median(misses) / 5
    assert statistics.median(shares) >= 0.97
