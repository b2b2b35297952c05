"""Real servers on one host, with no settings for their daemons."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvlink
from tests.vllm.servers import ASYNC, KVLINK, Api, Router, Server, has_ticket, new_prompt, until

LEASE_S = 6
RECOMPUTES = {"kv_role": "kv_both", "kv_load_failure_policy": "recompute"}
CONSUMES = {"kv_role": "kv_consumer"}
BYSTANDER = {"kv_connector": "Bystander", "kv_connector_module_path": "bystander"}
MULTI = CONSUMES | {
    "kv_connector": "MultiConnector",
    "kv_connector_extra_config": {"connectors": [BYSTANDER | CONSUMES, KVLINK | CONSUMES]},
}
METRICS = {"KVLINK_METRICS": "127.0.0.1:9400"}
DEBUG = {"KVLINK_LOG_LEVEL": "debug"}
BY_PATH = {"kv_connector_module_path": "kvlink.engines.vllm"}
SERVERS = {
    "tp1": ([], RECOMPUTES | {"kv_connector_extra_config": {"lease_s": LEASE_S}} | {"env": DEBUG}),
    "decoder": (["--max-num-seqs", "4"], MULTI | {"env": DEBUG}),
    "tp2": (["--tensor-parallel-size", "2"], RECOMPUTES | BY_PATH | {"env": METRICS}),
    "pp2": (["--pipeline-parallel-size", "2"], RECOMPUTES),
}


@pytest.fixture(scope="module")
def running(model):
    """Gives servers by name. Each starts once, when it is first needed."""
    with contextlib.ExitStack() as stack:
        servers = {}

        def get(*names):
            for name in set(names) - set(servers):
                flags, transfer = SERVERS[name]
                servers[name] = stack.enter_context(Server(model, *flags, **transfer))
            return [servers[name].ready() for name in names]

        yield get


@pytest.fixture(scope="module")
def trio(running):
    prefill, decode = running("tp1", "decoder")
    with Router(prefill, decode) as router:
        yield prefill, decode, router.ready()


@contextlib.contextmanager
def released_at_once(prefill):
    with prefill.counting() as grown:
        yield
        until(prefill.is_idle)
    assert not grown.keys() & {"expired", "recomputes", "failures"}


@contextlib.contextmanager
def full(decode):
    """Keeps all of the decoder's four places taken, so that other requests queue."""
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(decode.stream(new_prompt(4), max_tokens=8000))
        until(lambda: decode.metric("num_requests_running") == 4)
        yield
    until(decode.is_idle)


SHARDED = ["tp1 tp2", "tp2 tp1", "tp1 pp2", "pp2 tp1", "pp2 tp2", "tp2 pp2"]


@pytest.mark.parametrize(
    "names", ["tp1 decoder", *(pytest.param(names, marks=pytest.mark.full) for names in SHARDED)]
)
def test_the_text_is_that_of_one_engine_and_the_kv_was_transferred(running, names):
    one, prefill, decode = running("tp1", *names.split())
    with Router(prefill, decode) as router, released_at_once(prefill):
        router.ready()
        for tokens, blocks in ((2, 1), (33, 1), (34, 2), (100, 4), (3000, 94)):
            prompt = new_prompt(tokens)
            with decode.counting() as grown:
                text = router.text(prompt)
            assert grown == {"transferred": tokens - 1, "computed": 1, "blocks": blocks}
            assert text == one.alone(prompt)


def test_other_kv_gives_other_text(trio):
    prefill, decode, _ = trio
    prompt = new_prompt()
    params = prefill.prefill(prompt)
    key, (peer,) = params["kvlink"]["key"], params["kvlink"]["peers"]
    with kvlink.start() as node:
        layout = node.stat(key, peer).layout
        node.release(key, peer).result()
        zeros = [torch.zeros(4, *layout["shape"][1:]) for _ in layout["layers"]]
        cache = node.register(zeros, axes="block head *", block_size=32, tag=layout["tag"])
        node.publish(key, cache.region(range(4), 99))
        params["kvlink"]["peers"] = [node.address]
        assert decode.text(prompt, kv_transfer_params=params) != prefill.alone(prompt)


def test_concurrent_requests_each_get_their_own_kv(trio):
    prefill, decode, router = trio
    lengths = range(20, 260, 10)
    prompts = [new_prompt(tokens) for tokens in lengths]
    with ThreadPoolExecutor(len(prompts)) as pool:
        with released_at_once(prefill), decode.counting() as grown:
            texts = list(pool.map(router.text, prompts))
        assert texts == list(pool.map(prefill.alone, prompts))
    assert (grown["transferred"], grown["computed"]) == (sum(lengths) - len(lengths), len(lengths))


@pytest.mark.parametrize(
    ("tokens", "again"),
    [(100, {"transferred": 3, "computed": 1, "blocks": 1}), (97, {"computed": 1})],
    ids=["a prefix hit", "a full hit"],
)
def test_a_repeated_prompt_pulls_only_what_the_decoder_lacks(trio, tokens, again):
    prefill, decode, router = trio
    prompt = new_prompt(tokens)
    first = router.text(prompt)
    with released_at_once(prefill), decode.counting() as grown:
        assert router.text(prompt) == first == prefill.alone(prompt)
    assert grown == again


def test_several_choices_share_one_pull(trio):
    prefill, decode, _ = trio
    prompt, choices = new_prompt(), {"n": 4, "temperature": 1, "top_k": 1}
    with released_at_once(prefill), decode.counting() as grown:
        params = prefill.prefill(prompt, **choices)
        response = decode.post(prompt, kv_transfer_params=params, **choices)
    assert [choice["text"] for choice in response.json()["choices"]] == [prefill.alone(prompt)] * 4
    assert grown["blocks"] == 4 and not grown.keys() & {"recomputes", "failures"}


def test_a_batch_of_prompts_pins_no_block(trio):
    prefill, decode, router = trio
    prompts = [new_prompt() for _ in range(3)]
    with released_at_once(prefill), decode.counting() as grown:
        choices = router.post(prompts).json()["choices"]
    assert [choice["text"] for choice in choices] == list(map(prefill.alone, prompts))
    assert (grown["transferred"], grown["recomputes"]) == (99, 2)


def test_a_paused_prefill_gives_no_ticket_and_is_not_ready(trio):
    prefill, decode, router = trio
    prompt = new_prompt()
    assert prefill.kvlink("pause").returncode == 0
    with prefill.counting() as refused, decode.counting() as grown:
        text, ready = router.text(prompt), prefill.kvlink("check", "--ready")
    assert prefill.kvlink("resume").returncode == 0
    assert text == prefill.alone(prompt) and "it is paused" in ready.stderr
    assert (refused["recomputes"], refused["failures"], grown["computed"]) == (1, 1, 100)
    until(prefill.is_idle)


def test_servers_hand_over_again_after_a_sleep(trio):
    prefill, decode, router = trio
    for server in (prefill, decode):
        assert server.http.post("/sleep").is_success
        assert not json.loads(server.kvlink("status", "--json").stdout)["caches"]
        assert server.http.post("/wake_up").is_success
    prompt = new_prompt()
    with released_at_once(prefill), decode.counting() as grown:
        assert router.text(prompt) == prefill.alone(prompt)
    assert grown["transferred"] == 99


def test_a_request_is_found_in_both_logs_by_its_id(trio):
    """vLLM passes a traceparent on only if it exports traces itself."""
    prefill, decode, _ = trio
    prompt, headers = new_prompt(), {"X-Request-Id": "ticket-4711"}
    decode.text(
        prompt, headers=headers, kv_transfer_params=prefill.prefill(prompt, headers=headers)
    )
    for server, said in ((prefill, "outcome=pulled"), (decode, "wire_s=")):
        words = ("ticket-4711", said)
        until(lambda s=server, w=words: any(all(x in at for x in w) for at in s.log().split("\n")))


def test_a_client_that_disconnects_while_it_queues_frees_the_prefill(trio):
    prefill, decode, router = trio
    with full(decode), released_at_once(prefill), decode.counting() as grown:  # noqa: SIM117
        with router.stream(new_prompt()):
            until(lambda: decode.metric("num_requests_waiting") == 1)
            assert not prefill.is_idle()
    assert "blocks" not in grown


def test_a_client_that_disconnects_while_it_decodes_frees_both(trio):
    prefill, decode, router = trio
    with released_at_once(prefill), router.stream(new_prompt(), max_tokens=8000) as response:
        assert next(response.iter_lines()).startswith("data:")
    until(decode.is_idle, 5)
    prompt = new_prompt()
    assert router.text(prompt) == prefill.alone(prompt)


def test_a_request_that_the_decoder_rejects_frees_the_prefill(trio):
    prefill, decode, _ = trio
    prompt = new_prompt()
    with released_at_once(prefill):
        params = prefill.prefill(prompt)
        assert decode.post(prompt, max_tokens=9999, kv_transfer_params=params).status_code == 400


def test_a_decoder_that_queues_keeps_its_lease_alive(trio):
    prefill, decode, router = trio
    prompt = new_prompt()
    with released_at_once(prefill), decode.counting() as grown, ThreadPoolExecutor() as pool:
        with full(decode):
            text = pool.submit(router.text, prompt)
            until(lambda: decode.metric("num_requests_waiting") == 1)
            time.sleep(1.5 * LEASE_S)
            assert not prefill.is_idle()
        assert text.result() == prefill.alone(prompt)
    assert grown["transferred"] == 99


@pytest.mark.full
def test_an_expired_lease_fails_or_recomputes_and_leaves_no_kv_in_the_prefix_cache(running):
    prefill, fails, recomputes = running("tp1", "decoder", "tp2")
    prompt = new_prompt()
    with prefill.counting() as grown:
        params = prefill.prefill(prompt)
        until(lambda: not prefill.is_idle())
        until(prefill.is_idle)
    assert grown["expired"] == 1
    right = prefill.alone(prompt)

    with fails.counting() as grown:
        assert fails.post(prompt, kv_transfer_params=params).status_code == 500
        assert fails.text(prompt) == right
    assert (grown["failed"], grown["computed"]) == (1, 100)
    assert "NotFoundError: " in fails.log()

    with recomputes.counting() as grown:
        assert recomputes.text(prompt, kv_transfer_params=params) == right
        assert recomputes.text(prompt) == right
    assert grown["failed"] == 2 and "blocks" not in grown


@pytest.mark.parametrize("ticket", [None, "text", {"key": 1}, "another prompt's"])
def test_a_request_with_a_wrong_ticket_is_computed_by_the_decoder(trio, ticket):
    prefill, decode, _ = trio
    prompt, other = new_prompt(), new_prompt()
    params = prefill.prefill(other)
    wrong = params if ticket == "another prompt's" else params | {"kvlink": ticket}
    with decode.counting() as grown:
        assert decode.text(prompt, kv_transfer_params=wrong) == prefill.alone(prompt)
    assert grown == {"computed": 100, "recomputes": 1}
    assert decode.text(other, kv_transfer_params=params) == prefill.alone(other)


def test_transfers_show_in_the_log_and_in_kvlink_status(trio):
    _, decode, router = trio
    router.text(new_prompt())
    until(lambda: "KV Transfer metrics: KVLinkConnector={'pulls': 1" in decode.log())
    assert decode.metric("kvlink_pull_seconds_count") > 0
    assert ("scheduled by AsyncScheduler" in decode.log()) == ASYNC
    assert "its transport is local on this host" in decode.log()
    status = json.loads(decode.kvlink("status", "--json").stdout)
    assert status["role"] == "decode" and len(status["caches"]) == 1 and status["links"]


@pytest.mark.full
def test_each_worker_has_its_probes_and_the_commands_cover_them_all(running):
    (server,) = running("tp2")
    workers = json.loads(server.kvlink("status", "--json").stdout)["workers"]
    assert [worker["name"].partition("/")[2] for worker in workers] == ["mixed/0", "mixed/1"]
    assert server.kvlink("check", "--ready").returncode == 0
    probes = [Api(port).http for port in (9400, 9401)]
    assert [probe.get("/readyz").status_code for probe in probes] == [200, 200]
    assert server.kvlink("drain", "--all").returncode == 0
    assert [probe.get("/readyz").status_code for probe in probes] == [503, 503]
    assert not has_ticket(server.prefill(new_prompt()))
    until(server.is_idle)
