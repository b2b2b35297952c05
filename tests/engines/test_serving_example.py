import re
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from examples.serving.router import CANCELLED, CHATS
from examples.serving.workers import BLOCK_SIZE, BLOCKS
from tests.engines.models import tiny
from tests.support.nodes import ROOT

NEW = 6
LINE = re.compile(
    r"(?P<key>\w+-\d) +decode (?P<decoder>\d) (alone|from prefill (?P<prefiller>\d)), "
    r"(?P<tokens>\d+) tokens(, (?P<moved>\d+) moved in (?P<ms>[\d.]+) ms)?(, (?P<note>.*))?"
)


def save_a_model_of_one_token_a_byte(folder):
    alphabet = {byte: id for id, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(alphabet, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    tiny("llama").save_pretrained(folder)


@pytest.mark.slow
def test_four_workers_serve_chats_through_a_cancellation_and_a_crash(tmp_path):
    save_a_model_of_one_token_a_byte(tmp_path)
    command = [sys.executable, "-m", "examples.serving", "--model", tmp_path]
    command += ["--max-new-tokens", str(NEW)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    *lines, pools, verdict = done.stdout.splitlines()
    assert verdict == "The tokens equal those of one process."
    assert pools.endswith(f"{[BLOCKS] * 2} before, {[BLOCKS] * 2} after.")
    found = {match["key"]: match for match in map(LINE.fullmatch, lines)}

    assert found.pop("garden-1")["note"] == "cancelled during its transfer"
    assert int(found["garden-2"]["moved"]) == len(CANCELLED)
    short = found.pop("hello-1")
    assert (short["prefiller"], short["moved"]) == (None, "0")
    assert all(float(request["ms"]) > 0 for request in found.values())
    assert len({(request["prefiller"], request["decoder"]) for request in found.values()}) == 4
    assert {key for key in found if "killed" in found[key][0]} == {"ship-2", "hello-2"}
    for name, texts in CHATS.items():
        said = len(texts[0]) + NEW
        for turn, text in enumerate(texts[1:], 2):
            kept = (said - 1) // BLOCK_SIZE * BLOCK_SIZE  # the last token has no KV yet
            assert int(found[f"{name}-{turn}"]["moved"]) == said + len(text) - kept
            said += len(text) + NEW
