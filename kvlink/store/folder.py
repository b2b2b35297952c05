"""The store's files, in format 1. Everything here blocks.

`index.sqlite` lists the chunks, and `chunks/N` holds each: a mark, the chunk's id, the length and
bytes of its tag's description, its blocks, and an XXH3-128 of all that. A file is listed only once
it is whole, and at the start whatever is only listed or only there is forgotten. The empty
file `kvlink-store` says that the folder is ours, and is locked by the daemon that uses it.
"""

import contextlib
import fcntl
import io
import os
import re
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from kvlink.errors import BusyError, IncompatibleError, InvalidRequestError
from kvlink.runtime import descriptors
from kvlink.wire.peer import Layout, Value

VERSION = 1
FAILURES = OSError, sqlite3.Error

_MARK = b"KVLINK" + VERSION.to_bytes(2, "little")
_NO_DAMAGE = "FULL|IOERR|READONLY|BUSY|LOCKED|CANTOPEN"
_READ_BYTES = 1 << 20  # at a time, so that the checksum finds them in the processor's cache
_SCHEMA = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS tags (tag INTEGER PRIMARY KEY, description BLOB);
    CREATE TABLE IF NOT EXISTS chunks
        (file INTEGER PRIMARY KEY, tag INTEGER, id BLOB, used INTEGER);
    PRAGMA user_version = {VERSION};
"""


class Description(Value, frozen=True):
    tag: str
    chunk_tokens: int
    block: Layout


class Entry(NamedTuple):
    file: int
    description: bytes
    id: bytes
    used: int  # greater for what was used later


class DamagedError(OSError):
    pass


def file_bytes(description: bytes, nbytes: int) -> int:
    """What a chunk takes of the disk, with its row in the index."""
    size = len(_header(description, bytes(32))) + nbytes + 16
    return size + -size % 4096 + 128


def _header(description: bytes, id: bytes) -> bytes:
    return _MARK + id + len(description).to_bytes(4, "little") + description


def _number(description: bytes) -> int:
    return xxhash.xxh3_64_intdigest(description) >> 1


class Folder:
    def __init__(self, path: Path) -> None:
        self._files, index = path / "chunks", path / "index.sqlite"
        path.mkdir(0o700, parents=True, exist_ok=True)
        if not (mark := path / "kvlink-store").exists() and (
            index.exists() or self._files.exists()
        ):
            raise InvalidRequestError(f"store_path {path} has another program's index or chunks")
        mark.touch(0o600)
        self._files.mkdir(0o700, exist_ok=True)
        with contextlib.ExitStack() as stack:
            lock = stack.enter_context(descriptors.own(io.FileIO, mark, "a"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BusyError(f"another daemon already keeps its store in {path}") from None
            try:
                self.entries = self._open(index, stack)
            except sqlite3.DatabaseError as error:
                if re.search(_NO_DAMAGE, getattr(error, "sqlite_errorname", "")):
                    raise
                self._index.close()  # it is damaged, and only a cache
                for suffix in ("", "-wal", "-shm"):
                    Path(f"{index}{suffix}").unlink(missing_ok=True)
                self.entries = self._open(index, stack)
            self.close = stack.pop_all().close

    def _open(self, path: Path, stack: contextlib.ExitStack) -> list[Entry]:
        """What is whole, the least recently used first."""
        path.touch(0o600)
        self._index = index = sqlite3.connect(path, check_same_thread=False)
        stack.callback(index.close)
        if (version := index.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
            raise IncompatibleError(
                f"{path} has format {version}, and this kvlink reads only up to {VERSION}: "
                "upgrade it, or give it another store_path"
            )
        index.executescript(_SCHEMA)
        tags = {
            tag: text
            for tag, text in index.execute("SELECT tag, CAST(description AS BLOB) FROM tags")
            if text and _number(text) == tag
        }
        strays = {int(name) for name in os.listdir(self._files) if name.isdecimal()}
        entries, gone = [], []
        rows = "SELECT file, tag, CAST(id AS BLOB), CAST(used AS INTEGER) FROM chunks ORDER BY 4"
        for file, tag, id, used in index.execute(rows):
            if file in strays and tag in tags and id:
                strays.remove(file)
                entries.append(Entry(file, tags[tag], id, used or 0))
            else:
                gone.append(file)
        self.remove([*gone, *strays])
        with index:
            index.execute("DELETE FROM tags WHERE tag NOT IN (SELECT tag FROM chunks)")
        return entries

    def remove(self, files: Sequence[int]) -> None:
        """The files go first, which makes room for the index on a full disk."""
        for file in files:
            (self._files / str(file)).unlink(missing_ok=True)
        with self._index as index:
            index.executemany("DELETE FROM chunks WHERE file = ?", zip(files))

    def write(self, entry: Entry, blocks: Iterable[Any]) -> None:
        checksum = xxhash.xxh3_128()
        with open(self._files / str(entry.file), "wb") as file:
            for part in (_header(entry.description, entry.id), *blocks):
                checksum.update(part)
                file.write(part)
            file.write(checksum.digest())

    def record(self, written: Sequence[Entry], used: Iterable[tuple[int, int]]) -> None:
        """List files that are whole, and note when others were used, as (file, when)."""
        tags = {text: _number(text) for text in {entry.description for entry in written}}
        rows = [(file, tags[text], id, when) for file, text, id, when in written]
        with self._index as index:
            index.executemany("INSERT OR REPLACE INTO tags VALUES (?2, ?1)", tags.items())
            index.executemany("INSERT OR REPLACE INTO chunks VALUES (?, ?, ?, ?)", rows)
            index.executemany("UPDATE chunks SET used = ?2 WHERE file = ?1", used)

    def read(self, entry: Entry, blocks: Iterable[Any]) -> None:
        """Fill `blocks`. Several threads may, also beside the one that does everything else."""
        header = _header(entry.description, entry.id)
        checksum = xxhash.xxh3_128(header)
        with open(self._files / str(entry.file), "rb") as file:
            whole = file.read(len(header)) == header
            for block in blocks:
                for at in range(0, len(block), _READ_BYTES):
                    part = block[at : at + _READ_BYTES]
                    whole = whole and file.readinto(part) == len(part)
                    checksum.update(part)
            if not whole or file.read() != checksum.digest():
                raise DamagedError(f"{file.name} is damaged")


def describe(tag: str, chunk_tokens: int, block: Layout) -> bytes:
    return msgspec.msgpack.encode(Description(tag, chunk_tokens, block))
