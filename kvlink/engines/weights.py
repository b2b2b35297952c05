"""Fingerprints of checkpoints, which are equal wherever the files lie and however they are sharded.

Hashing all of a large model would take minutes, so a fingerprint samples its tensors.
"""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

log = logging.getLogger(__name__)

_TENSORS, _SAMPLE_BYTES = 2048, 4096
_INDEX = "model.safetensors.index.json"


def of_model(
    name: str, settings: dict[str, Any], revision: str | None = None, hub: str | None = None
) -> str:
    """`settings` are the engine's that change what the weights compute. `hub` is its cache."""
    return _fingerprint(name, "config.json", settings, revision, hub)


def of_lora(path: str, settings: dict[str, Any]) -> str:
    return _fingerprint(os.path.expanduser(path), "adapter_config.json", settings, None, None)


def _fingerprint(
    name: str, config: str, settings: dict[str, Any], revision: str | None, hub: str | None
) -> str:
    """Empty if the weights are not safetensors files on this host."""

    def find(file: str, hub: str | None = hub) -> Path | None:
        if os.path.isdir(name):
            return path if (path := Path(name, file)).exists() else None
        found = try_to_load_from_cache(name, file, hub, revision)
        return Path(found) if isinstance(found, str) else None

    try:
        if index := find(_INDEX):
            names = set(json.loads(index.read_bytes())["weight_map"].values())
            files = [index.with_name(file) for file in names]
        else:
            singles = ("model", "consolidated", "adapter_model")
            files = [path for each in singles if (path := find(f"{each}.safetensors"))][:1]
        if not files:
            raise FileNotFoundError("it has no safetensors files here")
        described = json.loads(path.read_bytes()) if (path := find(config, None)) else {}
        kept = {k: v for k, v in described.items() if not k.endswith(("_path", "_version"))}
        digest = hashlib.sha256(json.dumps([kept, settings], sort_keys=True, default=str).encode())
        for sample in _samples(files):
            digest.update(sample)
        return digest.hexdigest()[:32]
    except Exception as error:  # the files are not ours, and serving does not depend on this
        log.warning("kvlink knows %r only by its name: %r", name, error)
        return ""


def _samples(files: list[Path]) -> Iterator[bytes]:
    """The middles of tensors that are evenly spread over the model."""
    tensors = sorted(tensor for file in files for tensor in _tensors(file))
    for name, file, start, stop in tensors[:: -(-len(tensors) // _TENSORS)]:
        size = min(stop - start, _SAMPLE_BYTES)
        with file.open("rb", buffering=0) as opened:
            opened.seek(start + (stop - start - size) // 2)
            yield name.encode() + opened.read(size)


def _tensors(file: Path) -> Iterator[tuple[str, Path, int, int]]:
    with file.open("rb") as opened:
        size = int.from_bytes(opened.read(8), "little")
        header = json.loads(opened.read(min(size, 100 << 20)))
    header.pop("__metadata__", None)
    for name, tensor in header.items():
        start, stop = (8 + size + offset for offset in tensor["data_offsets"])
        yield f"{name} {tensor['dtype']} {tensor['shape']}", file, start, stop
