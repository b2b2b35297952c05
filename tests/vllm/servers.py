"""Real `vllm serve` processes and vllm-router, with a tiny Llama of random weights."""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import httpx
import torch
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from kvlink.engines.vllm.releases import RELEASE

WORDS = [f"w{n}" for n in range(512)]
LAYERS, KV_HEADS, HEAD_SIZE, BLOCK = 4, 4, 32, 32
BLOCK_BYTES = LAYERS * KV_HEADS * BLOCK * 2 * HEAD_SIZE * 4
ON_A_CPU = [
    *("--served-model-name", "tiny", "--dtype", "float32", "--enforce-eager"),
    *("--max-model-len", "8192", "--block-size", str(BLOCK)),
    *("--max-num-seqs", "8", "--max-num-batched-tokens", "1024"),
    *("--kv-cache-memory-bytes", str(1024 * BLOCK_BYTES), "--gpu-memory-utilization", "0.1"),
    *("--worker-cls", "cpu_shim.Worker", "--compilation-config", '{"custom_ops":["none"]}'),
]
KVLINK = {"kv_connector": "KVLinkConnector"}
ASYNC = RELEASE >= "0.34"  # before that, the CPU's model runner cannot

_SERVER_ENV = {"VLLM_LOG_STATS_INTERVAL": "1", "VLLM_SERVER_DEV_MODE": "1"}  # which has /sleep
_ports, _seeds = itertools.count(8300), itertools.count()


def save_model(folder, seed=0, intermediate_size=256, **saving):
    """Its weights are large enough that every token of the prompt bears on the text."""
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=8 * HEAD_SIZE,
        intermediate_size=intermediate_size,
        num_hidden_layers=LAYERS,
        num_attention_heads=8,
        num_key_value_heads=KV_HEADS,
        max_position_embeddings=8192,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=None,
    )
    LlamaForCausalLM(config).save_pretrained(folder, **saving)
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def new_prompt(tokens=100):
    return " ".join(random.Random(next(_seeds)).choices(WORDS, k=tokens))


def until(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline, f"it did not happen within {timeout_s} s"
        time.sleep(0.05)
    return found


def has_ticket(params):
    """vLLM may add entries of its own to an answer's `kv_transfer_params`."""
    return bool({"kvlink", "do_remote_prefill"} & set(params or ()))


def body(prompt, **more):
    return {"model": "tiny", "prompt": prompt, "temperature": 0, "max_tokens": 4} | more


class Api:
    def __init__(self, port, host="127.0.0.1"):
        self.host, self.port = host, port
        url, once = f"http://{host}:{port}", httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(base_url=url, timeout=120, limits=once, trust_env=False)

    def post(self, prompt, headers=None, **more):
        return self.http.post("/v1/completions", json=body(prompt, **more), headers=headers)

    def stream(self, prompt, **more):
        return self.http.stream("POST", "/v1/completions", json=body(prompt, stream=True, **more))

    def text(self, prompt, **more):
        response = self.post(prompt, **more)
        assert response.is_success, response.text
        return response.json()["choices"][0]["text"]

    def first_token_ms(self, prompt):
        start = time.perf_counter()
        with self.stream(prompt, max_tokens=1) as response:
            lines = response.iter_lines()
            assert '"choices"' in next(lines)
            took = time.perf_counter() - start
            list(lines)
        return 1e3 * took

    def alone(self, prompt, **more):
        """One engine's own text. The salt keeps it apart from all else in the prefix cache."""
        return self.text(prompt, cache_salt=uuid.uuid4().hex, **more)

    def prefill(self, prompt, **more):
        """The router's first step."""
        params = {"do_remote_decode": True}
        response = self.post(prompt, max_tokens=1, kv_transfer_params=params, **more)
        return response.json()["kv_transfer_params"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        found = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        ]
        assert found, f"no metric {name} with {labels}"
        return sum(found)

    def counts(self):
        tokens = "prompt_tokens_by_source_total"
        return {
            "transferred": self.metric(tokens, source="external_kv_transfer"),
            "computed": self.metric(tokens, source="local_compute"),
            "blocks": self.metric("kvlink_pull_bytes_total") / BLOCK_BYTES,
            "failed": self.metric("kvlink_failed_pulls_total"),
            "recomputes": self.metric("kvlink_recomputes_total"),
            "failures": self.metric("kvlink_failures_total"),
            "expired": self.metric("kvlink_expired_leases_total"),
        }

    @contextlib.contextmanager
    def counting(self):
        """Gives a dict that afterwards holds the counts that have grown."""
        before, grown = self.counts(), {}
        yield grown
        grown |= {name: n - before[name] for name, n in self.counts().items() if n > before[name]}


class Process(Api):
    health = "/health"

    def __init__(self, command, port, host="127.0.0.1", env=()):
        super().__init__(port, host)
        self.folder = Path(tempfile.mkdtemp(prefix="vllm-"))
        self.command, self.env = command, os.environ | dict(env, TMPDIR=str(self.folder))
        self.start()

    def start(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                self.command, env=self.env, stdout=log, stderr=log, start_new_session=True
            )

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def kvlink(self, *args):
        return subprocess.run(["kvlink", *args], env=self.env, capture_output=True, text=True)

    def ready(self):
        def answers():
            assert self.process.poll() is None, self.log()[-12000:]
            with contextlib.suppress(httpx.TransportError):
                return self.http.get(self.health).is_success

        until(answers, 600)
        return self

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        print(self.log()[-12000:])
        shutil.rmtree(self.folder, ignore_errors=True)


class Server(Process):
    def __init__(self, model, *flags, host="127.0.0.1", under=(), env=(), **transfer):
        port, config = next(_ports), json.dumps(KVLINK | transfer)
        vllm = [sys.executable, "-Pm", "async_vllm"] if ASYNC else ["vllm"]
        command = [*under, *vllm, "serve", model, "--host", host, "--port", str(port)]
        command += [*ON_A_CPU, *flags, "--kv-transfer-config", config]
        super().__init__(command, port, host, dict(env, **_SERVER_ENV))

    def is_idle(self):
        """Whether it holds no block. vLLM keeps a prefill's until its lease has ended."""
        return self.metric("kv_cache_usage_perc") == 0


class Store(Process):
    health = "/readyz"

    def __init__(self, *flags):
        self.address, port = f"127.0.0.1:{next(_ports)}", next(_ports)
        command = ["kvlink", "serve", "--listen", self.address, "--metrics", f"127.0.0.1:{port}"]
        super().__init__([*command, "--store-bytes", "512MiB", *flags], port)


class Router(Process):
    def __init__(self, prefill, decode):
        port = next(_ports)
        command = ["vllm-router", "--port", str(port), "--prometheus-port", str(next(_ports))]
        command += ["--vllm-pd-disaggregation", "--worker-startup-check-interval", "1"]
        for side, server in (("prefill", prefill), ("decode", decode)):
            command += [f"--{side}", f"http://{server.host}:{server.port}"]
        super().__init__(command, port)
