"""The store's index: chunks by their ids, under the tags that they belong to."""

import hashlib
import secrets
from collections import defaultdict

import msgspec

from kvlink.store.geometry import Geometry
from kvlink.wire.peer import PackedPrefix

MAX_CHUNKS = 1 << 13  # of one prefix. The rest of a longer one is neither saved nor matched
_TOKEN_BYTES = 4


def store_key() -> str:
    """A new one, for a save or a match."""
    return f"store/{secrets.token_hex(12)}"


def chunk_ids(prefix: PackedPrefix, chunk_tokens: int) -> list[bytes]:
    """Each id covers all that comes before it. Stored chunks depend on this never changing."""
    extras = defaultdict[int, bytes](bytes)
    for position, digest in prefix.extras:
        extras[position // chunk_tokens] += position.to_bytes(8, "little") + digest
    tokens, step, ids = prefix.tokens, chunk_tokens * _TOKEN_BYTES, []
    tag = hashlib.sha256(prefix.tag.encode()).digest()
    id = hashlib.sha256(tag + prefix.salt + chunk_tokens.to_bytes(8, "little")).digest()
    for at in range(min(len(tokens) // step, MAX_CHUNKS)):
        id = hashlib.sha256(id + tokens[at * step : (at + 1) * step] + extras.get(at, b"")).digest()
        ids.append(id)
    return ids


class Tag:
    """All that is stored for one model's weights."""

    def __init__(self, name: str, geometry: Geometry, description: bytes) -> None:
        self.name, self.geometry = name, geometry
        self.description = description  # as its files on disk repeat it
        self.chunks: dict[bytes, Chunk] = {}


class Chunk(msgspec.Struct, eq=False, gc=False):
    """The whole model's KV for some tokens. There may be millions, so it is kept small."""

    id: bytes
    tag: Tag
    slot: int = -1  # in memory, if it is there or on its way
    file: int = 0  # on disk, if it is there or on its way
    pins: int = 0  # while there are any, its slot is not given to another

    @property
    def known(self) -> bool:
        """False once it is forgotten, though it may still be pinned."""
        return self.tag.chunks.get(self.id) is self
