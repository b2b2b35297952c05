"""Real SGLang servers and sglang-router, with a tiny model of random weights."""

import contextlib
import importlib.util
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

import kvlink

WORDS, LAYERS, KV_HEADS, HEAD_SIZE = 512, 4, 4, 32
TOKEN_BYTES = LAYERS * KV_HEADS * 2 * HEAD_SIZE * 4
START_S = 900

_ON_A_CPU = """
    --host 127.0.0.1 --device cpu --dtype float32 --attention-backend torch_native
    --disable-decode-cuda-graph --disable-prefill-cuda-graph
    --grammar-backend none --sleep-on-idle --mem-fraction-static 0.5 --watchdog-timeout 900
    --admin-api-key tests --max-total-tokens 8192 --context-length 4096 --max-running-requests 8
    --enable-metrics
"""
_FAMILIES = "qwen3", "gemma2", "deepseek_v2"
_ports, _seeds, _rooms = itertools.count(20000, 500), itertools.count(), itertools.count(1)


def save_model(folder, family="qwen3", **sizes):
    """Its weights are large enough that every token of the prompt bears on the text."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    config = {
        "vocab_size": WORDS, "hidden_size": 256, "intermediate_size": 256,
        "num_attention_heads": 8, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_SIZE,
        "num_hidden_layers": LAYERS, "max_position_embeddings": 4096, "initializer_range": 0.1,
    }  # fmt: skip
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **config | sizes))
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return str(folder)


def new_prompt(tokens=100):
    return random.Random(next(_seeds)).choices(range(WORDS), k=tokens)


def until(condition, timeout_s=60, pause_s=0.05):
    deadline = time.monotonic() + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline, f"it did not happen within {timeout_s} s"
        time.sleep(pause_s)
    return found


def body(prompt, new_tokens=6, **more):
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": sampling} | more


class Process:
    """Something that serves /generate. It starts at once, and `wait` says when it is up."""

    def __init__(self, port, command, env):
        self.port, self._command, self._env = port, command, os.environ | env
        self.url, once = f"http://127.0.0.1:{port}", httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(base_url=self.url, timeout=180, limits=once, trust_env=False)
        self.http.headers["Authorization"] = "Bearer tests"
        self._log = tempfile.NamedTemporaryFile(prefix=f"sglang-{port}-")  # noqa: SIM115
        self.start()

    def start(self):
        self._since = len(self.log())
        self.process = subprocess.Popen(
            self._command, env=self._env, stdout=self._log, stderr=self._log, start_new_session=True
        )

    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait(self):
        def up():
            assert self.process.poll() is None, self.log()[-6000:]
            return self.is_up()

        until(up, START_S, 0.5)
        return self

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        print(f"== {' '.join(self._command)}\n{self.log()[-20000:]}")  # shown for a failed test
        self._log.close()

    def post(self, prompt, new_tokens=6, **more):
        return self.http.post("/generate", json=body(prompt, new_tokens, **more))

    def answer(self, prompt, new_tokens=6, **more):
        response = self.post(prompt, new_tokens, **more)
        assert response.is_success, response.text
        return response.json()

    def tokens(self, prompt, new_tokens=6, **more):
        return self.answer(prompt, new_tokens, **more)["output_ids"]


class Server(Process):
    def __init__(self, model, mode=None, flags="", backend="kvlink", overlap=False, **env):
        port = next(_ports)
        self.bootstrap_port = port + 400
        command = ["sglang", "serve", "--model-path", model]
        command += ["--port", str(port), *_ON_A_CPU.split()]
        command += [] if overlap else ["--disable-overlap-schedule"]
        if mode:
            command += ["--disaggregation-mode", mode, "--disaggregation-transfer-backend", backend]
            command += ["--disaggregation-bootstrap-port", str(self.bootstrap_port)]
            command += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]  # not pinned
        self._control = f"ipc://{tempfile.mkdtemp()}/control"
        ours = {"SGLANG_DISABLED_MODEL_ARCHS": _other_models(), "KVLINK_CONTROL": self._control}
        super().__init__(port, command + flags.split(), ours | env)

    def is_up(self):
        return "The server is fired up" in self.log()[self._since :]

    def daemon(self, worker=0):
        return kvlink.connect(f"{self._control}-{worker}", timeout_s=30)

    def keys(self):
        with self.daemon() as node:
            return [key["key"] for key in node.status()["keys"]]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [each for family in families for each in family.samples if each.name == name]
        assert samples, name
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def is_idle(self):
        """SGLang flushes only when it holds no request, and ends itself if an idle pool leaks."""
        return self.http.post("/flush_cache").is_success

    def abort(self, rid):
        assert self.http.post("/abort_request", json={"rid": rid}).is_success

    def room(self):
        """What a router adds to a request."""
        address = {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.bootstrap_port}
        return address | {"bootstrap_room": next(_rooms)}


class Router(Process):
    def __init__(self, prefill, decode):
        port = next(_ports)
        flags = f"""
            --host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {port + 1}
            --pd-disaggregation --prefill {prefill.url} {prefill.bootstrap_port}
            --decode {decode.url} --disable-retries --disable-circuit-breaker --disable-health-check
        """
        command = [sys.executable, "-m", "sglang_router.launch_router", *flags.split()]
        super().__init__(port, command, {})

    def is_up(self):
        try:
            return self.http.get("/readiness").is_success
        except httpx.TransportError:
            return False


class Pair(contextlib.ExitStack):
    """A prefill server, a decode server and their router."""

    def __init__(self, model, prefill="", decode="", **more):
        super().__init__()
        with contextlib.ExitStack() as stack:
            self.prefill = stack.enter_context(Server(model, "prefill", prefill, **more))
            self.decode = stack.enter_context(Server(model, "decode", decode, **more))
            self.router = stack.enter_context(Router(self.prefill.wait(), self.decode.wait()))
            self.router.wait()
            self.push(stack.pop_all())

    def assert_nothing_is_held(self):
        for server in (self.prefill, self.decode):
            until(server.is_idle)


def at_once(call, each):
    with ThreadPoolExecutor(len(each)) as pool:
        return list(pool.map(call, each))


def _other_models():
    """Importing them all would take most of the start-up."""
    folder = Path(importlib.util.find_spec("sglang").origin).parent / "srt/models"
    return ",".join(path.stem for path in folder.iterdir() if path.stem not in _FAMILIES)
