"""Which weights a request's LoRA has. vLLM tells a connector only its id, its name and its path."""

import contextlib
import functools
import os
import secrets
from typing import Any

from kvlink.engines import weights

# The server's flags that decide which parts of an adapter apply, and how.
_FLAGS = ("lora_dtype", "enable_embedding_modules", "enable_tower_connector_lora")


class Loras:
    """An adapter whose files have changed has been replaced, or is about to be.

    We cannot tell which of the two a worker has, and vLLM's prefix cache may have KV of both. So
    such an adapter matches nothing, until the cache is cleared.
    """

    def __init__(self, lora_config: Any) -> None:
        flags = [getattr(lora_config, name, None) or None for name in _FLAGS]
        self._flags = repr((flags, sorted(getattr(lora_config, "target_modules", None) or ())))
        self._first: dict[object, str | None] = {}  # the fingerprint of an id or a name

    def look(self, lora: Any) -> str:
        """Its fingerprint, which is empty if it has none."""
        found = _fingerprint(lora.lora_path, self._flags, _stamp(lora.lora_path))
        if any([self._first.setdefault(key, found) != found for key in _keys(lora)]):  # noqa: C419
            self._first |= dict.fromkeys(_keys(lora))
        return found if self._unchanged(lora) else f"replaced-{secrets.token_hex(8)}"

    def is_sure(self, lora: Any) -> bool:
        """It looks again, since workers may load new files while a request runs."""
        self.look(lora)
        return self._unchanged(lora)

    def _unchanged(self, lora: Any) -> bool:
        return all(self._first.get(key) is not None for key in _keys(lora))

    def reset(self) -> None:
        self._first.clear()


def _keys(lora: Any) -> tuple[object, ...]:
    """Workers know it by the first, and the prefix cache by the second."""
    return lora.lora_int_id, (lora.lora_name, lora.lora_path)


def _stamp(path: str) -> object:
    with contextlib.suppress(OSError), os.scandir(os.path.expanduser(path)) as entries:
        stats = (entry.stat() for entry in entries)
        return frozenset((each.st_ino, each.st_size, each.st_ctime_ns) for each in stats)
    return None


@functools.lru_cache(maxsize=4096)
def _fingerprint(path: str, flags: str, stamp: object) -> str:
    return weights.of_lora(path, {"flags": flags})
