"""Engines with no model, and a store. Every step checks each byte that attention would read."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

import kvlink
from kvlink.engines.vllm import options
from kvlink.engines.vllm.loras import Loras
from kvlink.engines.vllm.store import stores
from tests.vllm.engines import chunked, fp8, full, latent, new_tokens, state, window
from tests.vllm.servers import save_model, until

CHUNK = 64
SIZES = {"store_bytes": "32MiB", "store_chunk_tokens": CHUNK}


@pytest.fixture
def store():
    with kvlink.start(**SIZES) as node:
        yield node
        until(lambda: not node.status()["keys"])  # every match was released


@pytest.fixture
def engine(engine, store, monkeypatch):
    monkeypatch.setattr(stores, "TIMEOUT_S", 20)
    return lambda *args, **more: engine(*args, **{"store": store.address, "blocks": 640} | more)


def computed(engine, tokens, **more):
    return engine.decode(tokens, None, **more)


MLA = {"layers": [latent] * 4, "backend": "FLASHMLA"}
CPU = {"backend": "CPU_ATTN", "layout": "LBHNC"}
WINDOWS = {"layers": [window, window, full] * 2}
WIDE = partial(window, tokens=80)
MAPS = {
    "TP and PP": ({"tp": 2, "pp": 3}, {"tp": 4, "pp": 2}),
    "repeated heads": ({"tp": 8}, {"tp": 2}),
    "blocks and layouts": ({"block": 64, "kernel_block": 32}, {"layout": "LBHNC"}),
    "fp8": (
        {"layers": [fp8] * 2, "kv_dtype": "fp8"},
        {"layers": [fp8] * 2, "kv_dtype": "fp8_e4m3", "tp": 2},
    ),
    "MLA": (MLA | {"tp": 2}, MLA | {"pp": 2, "block": 32}),
    "opaque heads": (CPU | {"tp": 4}, CPU | {"tp": 2}),
    "sliding windows": (WINDOWS | {"pp": 3}, WINDOWS | {"tp": 2}),
    "only windows": ({"layers": [window] * 2}, {"layers": [window] * 2}),
    "local chunks": ({"layers": [chunked, full]}, {"layers": [chunked, full], "tp": 2}),
}


@pytest.mark.parametrize("case", MAPS)
def test_another_engine_computes_only_the_tail(engine, case):
    first, second = (engine(**side) for side in MAPS[case])
    tokens, whole = new_tokens(300), new_tokens(2 * CHUNK)
    assert [computed(first, each) for each in (tokens[:200], whole)] == [200, 2 * CHUNK]
    assert computed(second, tokens[:100]) == 100 - CHUNK
    assert computed(second, tokens) == 300 - 3 * CHUNK  # and its own cache has the first 96
    assert computed(second, whole) == 1
    assert not first.troubles() and not second.troubles()
    second.assert_wrote_only_its_blocks()


@pytest.mark.parametrize("layers", [[full] * 2, [WIDE, full]], ids=["full", "a window"])
def test_the_next_turn_finds_the_last_answer_on_another_engine(engine, layers):
    first, second, prompt = engine(layers), engine(layers, tp=2), new_tokens(30)
    first.add(prompt, None, max_tokens=100)
    first.drain()
    assert computed(second, prompt + [7] * 100 + new_tokens(10)) == 140 - 2 * CHUNK


def test_a_window_that_is_shorter_than_a_chunk_is_warned_of_and_saves_no_gap(engine, log):
    first, second, prompt = engine([window, full]), engine([window, full]), new_tokens(70)
    first.add(prompt, None, max_tokens=100)
    first.drain()
    assert "lower store_chunk_tokens" in log.text
    assert computed(second, prompt + [7] * 100) == 170 - CHUNK


def test_a_pause_that_keeps_its_requests_can_clear_the_cache(engine):
    ours = engine([WIDE, full])
    ours.add(new_tokens(100), None, max_tokens=100)
    until(lambda: ours.step() or ours.computed > 110)
    ours.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    until(lambda: ours.step() or not ours.scheduler.has_requests())
    assert ours.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)


@pytest.mark.parametrize("doubt", [{"origin": None}, {"updated": True}, {"weights": ""}], ids=str)
def test_kv_from_a_prefill_whose_weights_are_unsure_is_never_saved(engine, store, doubt):
    prefill, decode, tokens = engine(store=()), engine(), new_tokens(100)
    params = prefill.prefill(tokens)
    (params["kvlink"] if "origin" in doubt else params["kvlink"]["origin"]).update(doubt)
    assert decode.decode(tokens, params) == 1
    computed(decode, tokens)  # from its prefix cache
    assert not store.status()["store"]["tags"]


def test_prefill_loads_the_prefix_and_decode_saves_the_answer(engine):
    prefill, decode, prompt = engine(), engine(tp=2), new_tokens(100)
    decode.add(prompt, prefill.prefill(prompt), max_tokens=100)
    decode.drain()
    prefill.drain()
    turn, prefill.computed = prompt + [7] * 100 + new_tokens(20), 0
    assert decode.decode(turn, prefill.prefill(turn)) == 1
    assert prefill.computed == 220 - 3 * CHUNK
    assert not decode.stats["load_bytes"] and not prefill.troubles() and not decode.troubles()


def test_a_hit_ends_where_every_kind_of_layer_has_it(engine, store):
    layers, tokens = [window, full], new_tokens(300)
    computed(engine(layers), tokens)
    (whole,) = [t["tag"] for t in store.status()["store"]["tags"] if "windowed" not in t["tag"]]
    store.clear_store(whole)
    computed(engine(layers), tokens[:150])
    assert computed(engine(layers), tokens) == 300 - 2 * CHUNK


def test_the_longest_of_several_stores_serves_and_the_first_takes_the_saves(engine, store):
    tokens = new_tokens(300)
    computed(engine(), tokens[:150])
    with kvlink.start(**SIZES) as near:
        assert computed(engine(store=[near.address, store.address]), tokens) == 300 - 2 * CHUNK
        assert [n.status()["store"]["memory"]["chunks"] for n in (near, store)] == [4, 2]


def test_other_weights_scales_dtypes_and_salts_share_nothing(engine, tmp_path):
    first, tokens = engine([fp8]), new_tokens(100)
    computed(first, tokens)
    assert computed(engine([fp8], model=str(save_model(tmp_path, seed=1))), tokens) == 100
    assert computed(engine([fp8], scale=0.5), tokens) == 100
    assert computed(engine([fp8], kv_dtype="fp8_e5m2"), tokens) == 100
    assert computed(engine([fp8], weights="v2"), tokens) == 100
    assert computed(same := engine([fp8]), tokens, cache_salt="another tenant") == 100
    assert computed(same, tokens) == 100 - CHUNK


def lora(folder, value, id=1):
    folder.mkdir(exist_ok=True)
    save_file({"a": torch.full((4,), value)}, folder / "adapter_model.safetensors")
    return {"lora_request": LoRARequest("one name", id, str(folder))}


def test_a_lora_is_known_by_its_content(engine, tmp_path):
    tokens = new_tokens(100)
    computed(engine(), tokens, **lora(tmp_path / "a", 1.0))
    assert computed(second := engine(), tokens) == 100
    assert computed(second, tokens, **lora(tmp_path / "b", 2.0, id=2)) == 100
    assert computed(second, tokens, **lora(tmp_path / "c", 1.0, id=3)) == 100 - CHUNK


@pytest.mark.parametrize("folder", ["old", "new"], ids=["its files", "its path"])
def test_a_lora_that_is_replaced_in_place_neither_loads_nor_saves(engine, store, tmp_path, folder):
    first, tokens, old = engine(), new_tokens(100), lora(tmp_path / "old", 1.0)
    computed(engine(), tokens, **old)
    first.add(new_tokens(60), None, max_tokens=10, **old)
    first.step()
    assert computed(first, tokens, **lora(tmp_path / folder, 2.0)) == 100 + 9
    assert store.status()["store"]["saved_chunks"] == 1


def test_a_lora_that_is_replaced_under_its_only_request_is_not_saved(engine, store, tmp_path):
    ours = engine()
    ours.add(new_tokens(60), None, max_tokens=10, **lora(tmp_path, 1.0))
    ours.step()
    lora(tmp_path, 2.0)
    ours.drain()
    assert not store.status()["store"]["tags"]


def test_the_flags_that_decide_how_a_lora_applies_are_in_its_fingerprint(tmp_path):
    adapter = lora(tmp_path, 1.0)["lora_request"]
    flags = [{}, {}, {"target_modules": ["o_proj"]}, {"lora_dtype": "float16"}]
    plain, same, *others = (Loras(LoRAConfig(**each)).look(adapter) for each in flags)
    assert plain == same and len({plain, *others}) == 3


def shared_tokens(engine, store, saved, asked):
    """Of two requests that this model cannot compute, by their names alone."""
    naming, (node,) = engine.scheduler.connector._reuse._naming, engine.nodes
    first, second = (
        (name := naming.name(request)).prefixes(name.known_tokens)[0] for request in (saved, asked)
    )
    cache = node.register([torch.zeros(1, 512, 2)], axes="block token dim", tag=first.tag)
    node.save(store.address, first, cache.region([0], len(first))).result()
    match = node.match(store.address, second, timeout_s=20).result()
    store.abort(all=True)
    return match.tokens


def test_an_image_enters_the_name_where_it_starts(engine, store):
    ours, tokens = engine(), new_tokens(300)

    def seeing(identifier):
        request = ours.request(tokens)
        place = SimpleNamespace(offset=2 * CHUNK + 5)
        request.mm_features = [SimpleNamespace(identifier=identifier, mm_position=place)]
        return request

    assert shared_tokens(ours, store, seeing("a" * 64), seeing("b" * 64)) == 2 * CHUNK
    assert shared_tokens(ours, store, seeing("a" * 64), seeing("a" * 64)) == 4 * CHUNK
    for not_by_content in ("renderer0-mm-7-image-0", "a client's uuid", "uuid:" + "a" * 64):
        assert ours.scheduler.connector._reuse._naming.name(seeing(not_by_content)) is None


@pytest.mark.parametrize(("differs", "shared"), [(0, 0), (CHUNK + 1, 0), (CHUNK + 2, CHUNK)])
def test_a_draft_models_lookahead_is_in_the_name(engine, store, differs, shared):
    ours, tokens = engine(), new_tokens(200)
    ours.scheduler.connector._reuse._naming._lookahead = 2
    other = [token ^ (at == differs) for at, token in enumerate(tokens)]
    assert shared_tokens(ours, store, ours.request(tokens), ours.request(other)) == shared


@pytest.mark.parametrize("told", [True, False], ids=["of the connector too", "of vLLM's cache"])
def test_after_a_reset_an_engine_shares_no_kv_with_the_old_weights(engine, told):
    updated, old, before, after = engine(), engine(), new_tokens(100), new_tokens(100)
    computed(updated, before)
    waiting = updated.add(before, None)
    assert updated.scheduler.reset_prefix_cache(reset_connector=told)
    updated.computed = 0
    updated.answer(waiting)
    assert updated.computed == 102
    computed(updated, after)
    assert computed(old, after) == 100
    assert updated.scheduler.kv_cache_manager.block_pool.reset_prefix_cache()  # as if evicted
    assert computed(updated, after) == 100 - CHUNK


def test_after_a_reset_that_left_old_kv_in_the_cache_nothing_is_saved(engine, store):
    ours, tokens = engine(), new_tokens(100)
    computed(ours, tokens)
    store.clear_store(all=True)
    ours.add(new_tokens(10), None)
    ours.step()
    assert not ours.scheduler.reset_prefix_cache(reset_connector=True)
    ours.drain()
    computed(ours, tokens)
    assert not store.status()["store"]["tags"]


def test_the_handshake_of_a_wake_starts_no_second_daemon(engine):
    connector = (ours := engine()).scheduler.connector
    before = connector._reuse
    connector.set_xfer_handshake_metadata_pp_aware({(0, 0): ours.workers[0].greeting})
    assert connector._reuse is before


def test_rope_is_in_the_name_of_weights_that_the_option_names(engine, model, tmp_path):
    config = shutil.copytree(model, tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace("10000", "20000"))
    computed(engine(weights="v2"), tokens := new_tokens(100))
    assert computed(engine(weights="v2", model=str(config.parent)), tokens) == 100
    assert computed(engine(weights="v2"), tokens) == 100 - CHUNK


@pytest.mark.parametrize("layers", [[full] * 2, [window, full]], ids=["one group", "two"])
def test_a_load_that_fails_on_one_rank_is_recomputed_whatever_the_policy(engine, layers):
    first, second, tokens = engine(layers), engine(layers, tp=2), new_tokens(200)
    second.scheduler.recompute_kv_load_failures = False
    computed(first, tokens)
    assert computed(second, tokens[:70]) == 70 - CHUNK
    second.nodes[1].pause()
    assert computed(second, tokens) == 200 - CHUNK
    assert second.troubles()["failures.load.BusyError"] == 1


@pytest.mark.parametrize("steps", range(4))
def test_an_abort_at_any_step_frees_the_blocks_and_the_match(engine, steps):
    first, second, tokens = engine(), engine(tp=2), new_tokens(200)
    computed(first, tokens)
    id = second.add(tokens, None, max_tokens=10)
    for _ in range(steps):
        second.step(seconds=0.05)
    second.scheduler.finish_requests(id, RequestStatus.FINISHED_ABORTED)
    second.drain()
    computed(second, tokens)  # which reads whatever entered its prefix cache


def test_a_request_that_queues_for_longer_than_a_lease_still_hits(engine):
    first, second, tokens = engine(), engine(lease_s=1), new_tokens(100)
    computed(first, tokens)
    id = second.add(tokens, None, max_tokens=1)
    time.sleep(1.5)
    second.answer(id)
    assert second.computed == 100 - CHUNK and not second.troubles()
    second.drain()


@contextlib.contextmanager
def saves_held_up(engine):
    until(lambda: engine.step() or engine.scheduler.connector._reuse._stores.chunk_tokens)
    with mock.patch.object(engine.workers[0]._mover, "save"):
        yield
    engine.drain()


def test_a_reset_that_vllm_gives_up_on_stops_the_saves(engine, store):
    ours = engine()
    with saves_held_up(ours):
        ours.answer(ours.add(new_tokens(70), None))
        with pytest.raises(RuntimeError, match="Failed to reset"):
            ours.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    computed(ours, new_tokens(70))
    assert store.status()["store"]["saved_chunks"] == 1


def test_a_preempted_request_resumes_and_saves_the_rest(engine):
    first, tokens = engine(), new_tokens(70)
    with saves_held_up(first):
        id = first.add(tokens, None, max_tokens=80)
        while not first.scheduler.requests[id].num_output_tokens:
            first.step()
        first.scheduler._preempt_request(first.scheduler.running.pop(), 0)
    assert computed(engine(), tokens + [7] * 70) == 140 - 2 * CHUNK


def test_blocks_that_are_being_saved_outlast_a_preemption(engine):
    first, tokens = engine(blocks=36), new_tokens(70)
    with saves_held_up(first):
        id = first.add(tokens, None, max_tokens=20)
        while not first.scheduler.requests[id].num_output_tokens:
            first.step()
        first.scheduler._preempt_request(first.scheduler.running.pop(), 0)
        first.scheduler.finish_requests(id, RequestStatus.FINISHED_ABORTED)
        for _ in range(15):  # which go round the whole pool
            first.answer(first.add(new_tokens(60), None))
    assert computed(engine(), tokens) == 70 - CHUNK


def test_a_store_that_falls_behind_holds_only_an_eighth_of_the_blocks(engine):
    ours = engine(blocks=64)
    with saves_held_up(ours):
        ours.answer(ours.add(new_tokens(7 * CHUNK), None))
        assert ours.scheduler.kv_cache_manager.usage == pytest.approx(8 / 63)
    assert ours.stats["unsaved_tokens"] == 5 * CHUNK


@contextlib.contextmanager
def served(folder):
    env = os.environ | {f"KVLINK_{name.upper()}": str(value) for name, value in SIZES.items()}
    control = f"ipc://{folder}/control"
    command = ["kvlink", "serve", "--listen", "127.0.0.1:7699", "--control", control]
    with subprocess.Popen(command, env=env) as process:
        try:
            with kvlink.connect(control, timeout_s=60):
                pass
            yield process
        finally:
            process.kill()


def test_a_store_that_is_absent_frozen_or_killed_is_a_miss(engine, tmp_path, monkeypatch, log):
    monkeypatch.setattr(stores, "TIMEOUT_S", 2)
    ours, other = (engine(store="127.0.0.1:7699") for _ in range(2))

    def shares():
        computed(other, tokens := new_tokens(100))
        return computed(ours, tokens) < 100

    assert not shares() and ours.troubles().keys() == {"failures.match.LinkError"}
    with served(tmp_path) as process:
        until(shares)
        process.send_signal(signal.SIGSTOP)
        running = ours.add(new_tokens(10), None, max_tokens=5)
        waiting = ours.add(new_tokens(100), None)
        ours.answer(running)  # its steps wait for nobody's look-up
        assert waiting not in ours.params
        ours.answer(waiting)
        assert ours.troubles()["failures.match.DeadlineError"]
        next_one = ours.add(new_tokens(100), None)
        ours.step()
        assert ours.scheduler.requests[next_one].status == RequestStatus.RUNNING
        ours.drain()
        process.send_signal(signal.SIGCONT)
        until(shares)
    assert not shares()
    assert "gives no answer (DeadlineError)" in log.text and "answers again" in log.text


def test_a_store_that_freezes_in_a_load_and_a_save_stalls_no_step_and_is_then_left_alone(
    engine, tmp_path, monkeypatch
):
    with served(tmp_path) as process:
        ours, other = (engine(store="127.0.0.1:7699", timeout_s=2) for _ in range(2))
        computed(other, tokens := new_tokens(100))
        until(lambda: ours.step() or ours.scheduler.connector._reuse._stores.chunk_tokens)
        saving = ours.add(new_tokens(60), None, max_tokens=10)
        loading = ours.add(tokens, None)
        stuck = ours.scheduler.connector._reuse.loads._searches[loading].lookups[0]
        stuck.handle.result()
        monkeypatch.setattr(stores, "TIMEOUT_S", 1)
        process.send_signal(signal.SIGSTOP)
        ours.answer(saving)
        assert loading not in ours.params
        ours.drain()
        assert {"failures.load.DeadlineError", "failures.save.DeadlineError"} <= {*ours.troubles()}
        process.send_signal(signal.SIGCONT)
        computed(other, tokens := new_tokens(100))
        assert computed(ours, tokens) == 100
        ours.scheduler.connector._reuse._stores._shunned["127.0.0.1:7699"] = 0  # its time is up
        computed(other, tokens := new_tokens(100))
        assert computed(ours, tokens) == 100 - CHUNK


def test_saves_show_in_kv_events_under_vllms_own_hashes(engine):
    ours, batches = engine(), []
    ours.scheduler.kv_cache_manager.block_pool.enable_kv_cache_events = True
    ours.scheduler.kv_event_publisher = SimpleNamespace(publish=batches.append)
    computed(ours, new_tokens(200), cache_salt="tenant")

    def told(medium):
        events = [event for batch in batches for event in batch.events if event.medium == medium]
        parents = [None, *(event.block_hashes[-1] for event in events)]
        assert [event.parent_block_hash for event in events] == parents[:-1]
        fields = ("block_hashes", "token_ids", "extra_keys")
        return [[each for event in events for each in getattr(event, name)] for name in fields]

    assert told("CPU") == told("GPU") and len(told("CPU")[1]) == 3 * CHUNK


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ({"layers": [state, full]}, "its model has recurrent state"),
        ({"backend": "ROCM_ATTN", "tp": 2}, "cannot be joined across TP ranks"),
        ({"weights": ""}, "its weights have no fingerprint"),
    ],
)
def test_a_server_that_cannot_use_the_store_says_so_once_and_hands_over(
    engine, store, log, how, why
):
    prefill, tokens = engine(**how), new_tokens(200)
    assert len({record for record in log.records if why in record.message}) == 1
    assert engine(**how).decode(tokens, prefill.prefill(tokens)) == 1
    assert not store.status()["store"]["matches"]


@pytest.mark.parametrize("given", ["no port", ["a:1", 5], ["a:0"]])
def test_a_wrong_address_is_refused_at_start_up(given):
    with pytest.raises(kvlink.InvalidRequestError, match=r"store\b.*It takes"):
        options.parse({"store": given})
