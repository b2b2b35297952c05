"""What an operator sees of the store, and the format that its disk keeps."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch

import kvlink
from tests.daemon.monitoring.test_metrics import scrape
from tests.support import kv
from tests.support.nodes import WAIT_S
from tests.support.store import CHUNK, SPEC, matched, prefix, save, settings


@pytest.mark.slow
def test_the_command_and_the_metrics_show_the_store_and_a_tag_stays_text(fleet):
    served, node, tag = fleet.serve(metrics="127.0.0.1:0", **settings()), fleet.node(), "[b]\x1b[2J"
    save(node, served, kv.source(node, SPEC.but(tag=tag)), prefix(1, 3, tag))
    assert matched(node, served, prefix(1, 4, tag)) == 3

    def command(*words):
        process = fleet.python("-m", "kvlink", *words, "--control", served.control)
        return process.communicate(timeout=WAIT_S)[0].decode()

    shown = command("store")
    assert "75% of 64 tokens" in shown and "[b]\\x1b[2J: 3 chunks" in shown and "\x1b" not in shown
    assert "in the store with 75% hits" in command("top", "--interval", "0.05")
    samples = scrape(fleet.connect(served))
    assert samples["store_hit_tokens_total",] == 3 * CHUNK
    assert samples["store_chunks", "memory"] == 3
    assert json.loads(command("store", "--clear", tag, "--json")) == {"cleared_chunks": 3}
    assert matched(node, served, prefix(1, 4, tag)) == 0


def test_a_folder_in_format_1_opens_whole(fleet):
    """Never write that folder again: users have ones like it."""
    folder = shutil.copytree(Path(__file__).with_name("format-1"), Path(fleet.folder(), "store"))
    on = {"store_path": folder, "store_disk_bytes": "1MB", "store_chunk_tokens": 4}
    node, into = fleet.node(store_bytes="1MiB", **on), torch.zeros(2, 4, 2, 2, 3, dtype=torch.int16)
    cache = node.register(into, axes="block token head dim", tag="model", shard=kvlink.Shard(2, 2))
    name = kvlink.Prefix(range(9), tag="model", salt="s", extras={5: hashlib.sha1(b"").digest()})
    match = node.match(node.address, name, timeout_s=WAIT_S).result()
    node.pull(match.peer, match.key, cache.region(range(4))).result(WAIT_S)
    assert torch.equal(into.flatten(), torch.arange(96, dtype=torch.int16))
