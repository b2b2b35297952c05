import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvlink
from tests.engines import models
from tests.support.devices import standin_environment
from tests.support.nodes import until

pytestmark = pytest.mark.slow  # each starts several processes, and most load a model

MODEL = "distilbert/distilgpt2"
TOKEN_BYTES = 6 * 2 * 768 * 4  # its layers, K and V, width, float32


@pytest.fixture(scope="module")
def real():
    """The default model and its tokenizer. Loading them here downloads them for the demo too."""
    return AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture
def llama_folder(real, tmp_path):
    tokenizer = real[1]
    models.tiny("llama", vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    return tmp_path


def greedy(real, prompt, count):
    model, tokenizer = real
    inputs = tokenizer(prompt, return_tensors="pt")
    whole = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    return whole[0, inputs.input_ids.shape[1] :].tolist()


def children(shell):
    """The command line of each live process that names the shell's folder, by process id."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            line = path.read_bytes().decode(errors="replace")
        except OSError:
            continue
        if f"{shell.folder}/kvlink-demo-" in line:
            found[int(path.parent.name)] = line
    return found


def worker(shell, demo, besides=None):
    """The id of the demo's model process, once there is one."""
    while demo.poll() is None:
        for pid, line in children(shell).items():
            if "demo.worker" in line and pid != besides:
                return pid
        time.sleep(0.05)
    raise AssertionError(demo.stderr.read())


def left_behind(shell):
    return [*children(shell).values(), *shell.folder.glob("kvlink-demo-*")]


def test_the_decoder_gives_the_tokens_of_one_process(shell, real):
    report = shell.json("demo", KVLINK_CONFIG="/the/users/own.toml")
    assert report["token_ids"] == greedy(real, report["prompt"], 20)
    assert report["text"] == real[1].decode(report["token_ids"])
    assert report["matches"] is True
    assert report["prompt_tokens"] == len(real[1](report["prompt"]).input_ids)
    assert report["bytes"] == report["prompt_tokens"] * TOKEN_BYTES
    assert report["decoder_computed_tokens"] == 19
    turn = report["second_turn"]
    assert turn["matches"] and turn["computed_tokens"] <= 8 < turn["prompt_tokens"]
    assert (report["transport"], report["paths"]) == (
        "local",
        ["mapped", "socket"],
    )  # the KV, the token
    assert report["seconds"] > 0
    assert not left_behind(shell)


@pytest.mark.full
@pytest.mark.parametrize("device", ["cuda", "npu"])
def test_a_real_models_kv_crosses_device_ipc_and_gives_the_tokens_of_one_process(
    shell, real, device
):
    report = shell.json("demo", "--device", device, **standin_environment(device))
    assert report["token_ids"] == greedy(real, report["prompt"], 20)
    assert (report["matches"], report["decoder_computed_tokens"]) == (True, 19)
    assert report["bytes"] == report["prompt_tokens"] * TOKEN_BYTES
    assert (report["paths"], report["why"]) == (["device_ipc", "socket"], "")  # the KV, the token
    assert not left_behind(shell)


@pytest.mark.full
def test_it_shows_the_text_bytes_time_and_transport_as_plain_text(shell, real):
    prompt = "[bold]One\x1b[2J, two,"
    shown = shell.text("demo", "--prompt", prompt, "--max-new-tokens", 1, "--transport", "tcp")
    rows = dict(line.strip().split(maxsplit=1) for line in shown.splitlines())
    tokens = len(real[1](prompt).input_ids)
    assert rows["prompt"] == "[bold]One\\x1b[2J, two,"
    assert rows["text"] == real[1].decode(greedy(real, prompt, 1)).strip()
    assert rows["moved"] == f"{tokens * TOKEN_BYTES:,} bytes, the KV of {tokens} tokens"
    assert rows["time"].endswith("s")
    assert rows["transport"] == "tcp (socket)"
    assert "the same as one-process generation" in rows["check"]


@pytest.mark.full
def test_it_runs_a_llama_with_grouped_heads_from_a_folder(shell, llama_folder):
    report = shell.json("demo", "--model", llama_folder, "--max-new-tokens", 7)
    assert report["matches"] is True
    assert len(report["token_ids"]) == 7
    token_bytes = models.LAYERS * 2 * models.KV_HEADS["llama"] * models.HEAD_SIZE * 4
    assert report["bytes"] == report["prompt_tokens"] * token_bytes


def test_spoiled_kv_fails_the_check(shell, real):
    demo = shell.start("demo", "--json")
    decoder = worker(shell, demo, besides=worker(shell, demo))
    os.kill(decoder, signal.SIGSTOP)
    (control,) = shell.folder.glob("kvlink-demo-*/prefill")
    with kvlink.connect(f"ipc://{control}") as node:
        models.republish(node, "demo", torch.zeros_like)
    os.kill(decoder, signal.SIGCONT)
    out, err = demo.communicate(timeout=120)
    assert demo.returncode == 1
    assert json.loads(out)["matches"] is False
    assert "but one process gives" in err


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--prompt", ""], "the prompt is empty"),
        (["--prompt", os.fsdecode(b"caf\xe9")], "the prompt is not valid UTF-8"),
        (["--prompt", " a" * 1005], "too long: its 1005 tokens and 20 new ones"),
        (["--model", "nobody/no-such-model"], "cannot load model 'nobody/no-such-model'"),
        (["--transport", "pigeon"], "pigeon"),
        (["--device", "cuda:99"], "there is no device cuda:99"),
    ],
    ids=["empty", "not text", "too long", "unknown model", "unknown transport", "no device"],
)
def test_bad_input_gets_one_line_and_leaves_nothing(shell, real, arguments, cause):
    assert cause in shell.fails("demo", *arguments, HF_HUB_OFFLINE=1)
    assert not left_behind(shell)


def test_it_needs_at_least_one_new_token(shell):
    assert "--max-new-tokens" in shell.fails("demo", "--max-new-tokens", 0, code=2)


def test_without_transformers_it_names_the_extra(shell):
    hide = "import sys; sys.modules.update(torch=None, transformers=None)"
    program = [sys.executable, "-c", f"{hide}; from kvlink.cli import main; main()"]
    assert ".[hf]" in shell.fails("demo", program=program)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stop_signal_leaves_nothing(shell, stop):
    # The tests themselves may run with the signal ignored, which a child inherits.
    heed = f"import signal; signal.signal({int(stop)}, signal.SIG_DFL)"
    program = [sys.executable, "-c", f"{heed}; from kvlink.cli import main; main()"]
    demo = shell.start("demo", program=program)
    worker(shell, demo)
    # Python drops what a signal handler raises during a fork, so let the demo finish that.
    until(lambda: "(sleeping)" in Path(f"/proc/{demo.pid}/status").read_text(), "the demo to wait")
    demo.send_signal(stop)
    assert demo.communicate(timeout=30) == ("", "")
    assert demo.returncode == 128 + stop
    assert not left_behind(shell)


def test_its_processes_die_with_it(shell):
    demo = shell.start("demo")
    worker(shell, demo)
    assert len(children(shell)) == 3  # two daemons and the prefill process
    demo.kill()
    until(lambda: not children(shell), "its processes to end")


def test_a_killed_model_process_is_named(shell):
    demo = shell.start("demo")
    os.kill(worker(shell, demo), signal.SIGKILL)
    out, err = demo.communicate(timeout=30)
    assert (demo.returncode, out) == (1, "")
    assert err == "kvlink: the prefill process failed: it got signal 9 (Killed)\n"
    assert not left_behind(shell)
