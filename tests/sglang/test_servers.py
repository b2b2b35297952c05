"""Two real servers at TP 1, behind sglang-router."""

import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.sglang.servers import TOKEN_BYTES, Pair, at_once, body, new_prompt, until

PUSHED, PUSHES = "sglang:kvlink_push_bytes_total", "sglang:kvlink_push_seconds_count"
ROWS_BYTES = 4096  # the small buffers are less


@pytest.fixture(scope="module")
def started(model):
    prefill = "--page-size 16 --chunked-prefill-size 64"
    decode = "--page-size 16 --disaggregation-decode-enable-radix-cache"
    with Pair(model, prefill, decode, KVLINK_LOG_LEVEL="debug") as pair:
        yield pair


@pytest.fixture
def pair(started):
    yield started
    started.assert_nothing_is_held()
    until(lambda: not started.prefill.keys() and not started.decode.keys())


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


def failed(response):
    return (
        not response.is_success or response.json()["meta_info"]["finish_reason"]["type"] == "abort"
    )


def assert_serves(pair, alone):
    prompt = new_prompt()
    assert pair.router.tokens(prompt) == alone.tokens(prompt)


@pytest.mark.parametrize("tokens", [1, 15, 16, 64, 65, 300])
def test_the_tokens_are_one_engines_and_each_chunk_is_a_push(pair, alone, tokens):
    prompt, before = new_prompt(tokens), [pair.prefill.metric(name) for name in (PUSHED, PUSHES)]
    assert pair.router.tokens(prompt) == alone.tokens(prompt)
    assert 0 < pair.prefill.metric(PUSHED) - before[0] - tokens * TOKEN_BYTES < ROWS_BYTES
    assert pair.prefill.metric(PUSHES) - before[1] == -(-tokens // 64)


def test_concurrent_requests_get_their_own_tokens(pair, alone):
    prompts = [new_prompt(tokens) for tokens in range(7, 400, 17)]
    assert at_once(pair.router.tokens, prompts) == [alone.tokens(prompt) for prompt in prompts]


def test_the_first_tokens_logprobs_come_along(pair, alone):
    prompt, asked = new_prompt(), {"return_logprob": True, "top_logprobs_num": 3}
    ours, theirs = (
        each.answer(prompt, **asked)["meta_info"]["output_top_logprobs"][0]
        for each in (pair.router, alone)
    )
    assert [token for _, token, _ in ours] == [token for _, token, _ in theirs]
    assert [p for p, *_ in ours] == pytest.approx([p for p, *_ in theirs], abs=1e-3)


@pytest.mark.parametrize("more", [0, 1, 70])
def test_only_what_the_decoder_lacks_moves(pair, alone, more):
    pair.router.tokens(known := new_prompt(160))
    prompt, before = known + new_prompt(more), pair.prefill.metric(PUSHED)
    assert pair.router.tokens(prompt) == alone.tokens(prompt)
    assert pair.prefill.metric(PUSHED) - before < (more + 16) * TOKEN_BYTES + ROWS_BYTES


def test_both_logs_name_the_request(pair):
    pair.router.tokens(new_prompt(), rid="find-me-7")
    for server in (pair.prefill, pair.decode):
        until(lambda: "key=find-me-7/" in server.log())  # noqa: B023


def test_a_request_that_is_retracted_for_new_weights_is_prefilled_again(pair, alone, background):
    prompt, before = new_prompt(), pair.prefill.metric(PUSHES)
    with pair.router.http.stream("POST", "/generate", json=body(prompt, 400, stream=True)) as out:
        next(lines := out.iter_lines())
        assert pair.decode.http.post("/pause_generation", json={"mode": "retract"}).is_success
        assert pair.prefill.metric(PUSHES) - before == 2
        assert pair.decode.http.post("/continue_generation", json={}).is_success
        *_, last = (line for line in lines if line.startswith("data: {"))
    assert pair.prefill.metric(PUSHES) - before > 2
    assert httpx.Response(200, text=last[6:]).json()["output_ids"] == alone.tokens(prompt, 400)


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_an_abort_on_one_side_ends_the_request_on_both(pair, background, side):
    prompt, room = new_prompt(3500), pair.prefill.room() | {"rid": f"abort-{side}"}
    before = pair.prefill.metric(PUSHES)
    answers = [background(each.post, prompt, **room) for each in (pair.prefill, pair.decode)]
    until(lambda: pair.prefill.metric(PUSHES) > before)
    getattr(pair, side).abort(room["rid"])
    assert all(failed(answer.result()) for answer in answers)


def test_a_client_that_hangs_up_leaves_nothing_held(pair, alone):
    for wait_s in (0.02, 0.1, 0.3, 1):
        with pytest.raises(httpx.TimeoutException):
            pair.router.http.post("/generate", json=body(new_prompt(3000), 1000), timeout=wait_s)
    assert_serves(pair, alone)


def test_two_prompts_in_one_room_are_refused(pair, background):
    room, refused = pair.prefill.room(), {"reason": "InvalidRequestError"}
    before = pair.prefill.metric("sglang:kvlink_failures_total", **refused)
    prefill = background(pair.prefill.post, new_prompt(), **room)
    assert failed(pair.decode.post(new_prompt(), **room))
    assert "has the prompt" in prefill.result().text
    assert pair.prefill.metric("sglang:kvlink_failures_total", **refused) == before + 1


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_a_paused_worker_fails_requests_at_once_until_it_resumes(pair, alone, background, side):
    prompt, room = new_prompt(), pair.prefill.room()
    with getattr(pair, side).daemon() as node:
        node.pause()
        answers = at_once(lambda each: each.post(prompt, **room), [pair.prefill, pair.decode])
        node.resume()
    assert all(map(failed, answers))
    assert any("is paused" in answer.text for answer in answers)
    assert pair.router.tokens(prompt) == alone.tokens(prompt)


def test_a_frozen_prefill_frees_the_decoders_pages(pair, alone, background):
    prompt, room, before = new_prompt(3500), pair.prefill.room(), pair.prefill.metric(PUSHES)
    answers = [background(each.post, prompt, **room) for each in (pair.prefill, pair.decode)]
    until(lambda: pair.prefill.metric(PUSHES) > before)
    pair.prefill.signal(signal.SIGSTOP)
    try:
        assert failed(answers[1].result())
        until(pair.decode.is_idle)
    finally:
        pair.prefill.signal(signal.SIGCONT)
    assert failed(answers[0].result())
    assert_serves(pair, alone)


@pytest.mark.parametrize("dies, lives", [("prefill", "decode"), ("decode", "prefill")])
def test_a_killed_server_frees_the_others_pages_and_rejoins(pair, alone, background, dies, lives):
    dying, living = getattr(pair, dies), getattr(pair, lives)
    prompt, room, before = new_prompt(3500), pair.prefill.room(), pair.prefill.metric(PUSHES)
    background(dying.post, prompt, **room)
    answer = background(living.post, prompt, **room)
    until(lambda: pair.prefill.metric(PUSHES) > before)
    dying.kill()
    dying.start()
    assert "LinkError" in answer.result().text
    until(living.is_idle)
    dying.wait()
    assert_serves(pair, alone)
