"""The disk tier: chunks are written behind, within a bound, and never ahead of a read.

Its state is under the daemon's lock, and its threads take that between their files.
"""

import errno
import itertools
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from kvlink.runtime.base import Action, Runtime
from kvlink.store.chunks import Chunk
from kvlink.store.folder import FAILURES, Entry, Folder, file_bytes
from kvlink.store.memory import MemoryTier

_READERS = 4
_FLUSH_S = 10.0  # that a closing daemon goes on writing
_PASSING = errno.EMFILE, errno.ENFILE, errno.ENOMEM
_TURN_BYTES, _TURN_CHUNKS = 16 << 20, 256  # written between two looks for a read

Loaded = Callable[[bool], None]


class Catalog(Protocol):
    counts: Counter[str]

    def forget(self, chunk: Chunk) -> None: ...

    def unpin(self, chunk: Chunk) -> None: ...


def _size(chunk: Chunk) -> int:
    geometry = chunk.tag.geometry
    return file_bytes(chunk.tag.description, geometry.block_bytes * geometry.blocks)


class DiskTier:
    def __init__(
        self, folder: Folder, nbytes: int, runtime: Runtime, memory: MemoryTier, owner: Catalog
    ) -> None:
        self.folder, self.nbytes, self.used_bytes = folder, nbytes, 0
        self._runtime, self._memory, self._owner = runtime, memory, owner
        self.chunks: OrderedDict[Chunk, None] = OrderedDict()  # the least recently used first
        self.unwritten: OrderedDict[Chunk, None] = OrderedDict()
        self.unwritten_bytes = 0
        self.loading: dict[Chunk, list[Loaded]] = {}
        self.error: str | None = None  # of the last write, if that failed
        last = max((max(entry.file, entry.used) for entry in folder.entries), default=0)
        self._next = itertools.count(last % (1 << 62) + 1).__next__  # names files, and tells time
        self._used: dict[int, int] = {}  # what the index has not been told yet
        self._removed: list[int] = []
        self._unremoved: list[int] = []  # tried again before anything else is done
        self._turn: Collection[Chunk] = ()  # whose files are being written
        self._stop_at = math.inf
        self._waiting: list[Action] = []
        self._to_read: deque[Chunk] = deque()
        self._readers, self._writing = 0, False

    @property
    def busy(self) -> bool:
        return self._writing or bool(self._readers)

    def stop(self) -> None:
        """Nobody needs what has not begun to load."""
        self._stop_at = self._runtime.now() + _FLUSH_S
        while self._to_read:
            self._leave_on_disk(chunk := self._to_read.pop())
            self._loaded(chunk, whole=False)
        self._write_soon()

    @property
    def stopped(self) -> bool:
        return not self.busy or self._runtime.now() > self._stop_at

    def add(self, chunk: Chunk, file: int) -> None:
        chunk.file, self.chunks[chunk] = file, None
        self.used_bytes += _size(chunk)

    def keep(self, chunks: Sequence[Chunk]) -> None:
        """Whole chunks have been used. They run from a chain's head, which is to stay longest."""
        for chunk in chunks:
            if not chunk.file and chunk not in self.loading:
                self.add(chunk, self._next())
                self.unwritten[chunk] = None
                self.unwritten_bytes += chunk.tag.geometry.slot_bytes
        for chunk in reversed(chunks):
            if chunk.file:
                self.chunks.move_to_end(chunk)
                self._used[chunk.file] = self._next()
        while self.used_bytes > self.nbytes and (victim := self._oldest()):
            self.remove(victim)
            if victim.slot < 0:
                self._owner.forget(victim)
        self._write_soon()

    def _oldest(self) -> Chunk | None:
        return next((chunk for chunk in self.chunks if chunk not in self.loading), None)

    def remove(self, chunk: Chunk) -> None:
        if chunk not in self.unwritten or chunk in self._turn:
            self.discard(chunk.file)
        self._written(chunk)
        self._used.pop(chunk.file, None)
        chunk.file = 0
        self.used_bytes -= _size(chunk)
        del self.chunks[chunk]

    def discard(self, file: int) -> None:
        self._removed.append(file)
        self._write_soon()

    def when_removed(self, action: Action) -> None:
        """Run `action` once what has been removed so far has left the disk."""
        self._waiting.append(action)
        self._write_soon()

    def _written(self, chunk: Chunk) -> None:
        if self.unwritten.pop(chunk, False) is None:
            self.unwritten_bytes -= chunk.tag.geometry.slot_bytes

    def _due(self) -> bool:
        if self._removed or self._waiting:
            return True
        return bool(self.unwritten or self._used) and not self.loading

    def _write_soon(self) -> None:
        if not self._writing and self._due() and self._runtime.now() <= self._stop_at:
            self._writing = True
            self._runtime.spawn(self._write)

    def _write(self) -> None:
        try:
            self._write_some()
        finally:
            with self._runtime.lock:
                self._writing = False
                self._write_soon()

    def _write_some(self) -> None:
        with self._runtime.lock:
            removed, waiting, self._removed, self._waiting = self._removed, self._waiting, [], []
            removed += self._unremoved
            turn, nbytes = dict[Chunk, Entry](), 0
            for chunk in itertools.islice(self.unwritten, 0 if self.loading else _TURN_CHUNKS):
                if nbytes < _TURN_BYTES:
                    turn[chunk], nbytes = self._entry(chunk), nbytes + _size(chunk)
                    chunk.pins += 1
            self._turn, used, self._used = turn, self._used, {}
            if len(turn) < len(self.unwritten):  # they are not in the index yet
                used, self._used = {}, used
        error: str | None = "it was cut short"
        try:
            self.folder.remove(removed)
            removed = []
            for chunk, entry in turn.items():
                self.folder.write(entry, self._memory.blocks(chunk))
            self.folder.record(list(turn.values()), used.items())
            error = None
        except FAILURES as raised:
            error = str(raised)
        finally:
            with self._runtime.lock:
                self._unremoved, self._turn = removed, () if removed else turn
                self._wrote(turn, error)
                self._turn = ()
                for action in waiting:
                    action()

    def _wrote(self, turn: dict[Chunk, Entry], error: str | None) -> None:
        if error is not None and self.error is None:
            self._runtime.log.warning("the store cannot write to its disk: %s", error)
        self.error = error if turn or error else self.error
        self._owner.counts["disk_errors"] += error is not None
        for chunk, entry in turn.items():
            if chunk.file == entry.file:
                self.remove(chunk) if error else self._written(chunk)
            self._owner.unpin(chunk)

    def _entry(self, chunk: Chunk) -> Entry:
        return Entry(chunk.file, chunk.tag.description, chunk.id, self._used.get(chunk.file, 0))

    def load(self, chunk: Chunk) -> None:
        """Fill its new slot. Whoever needs it meanwhile waits in `loading`."""
        chunk.pins += 1
        self.loading[chunk] = []
        self._to_read.append(chunk)
        if self._readers < _READERS:
            self._readers += 1
            self._runtime.spawn(self._read)

    def _read(self) -> None:
        while True:
            with self._runtime.lock:
                if not self._to_read:
                    self._readers -= 1
                    self._write_soon()
                    return
                entry = self._entry(chunk := self._to_read.popleft())
            error = None
            try:
                self.folder.read(entry, self._memory.blocks(chunk))
            except (OSError, MemoryError) as raised:
                error = raised
            with self._runtime.lock:
                if error is not None:
                    self._runtime.log.warning("the store cannot read a chunk: %s", error)
                if isinstance(error, OSError) and error.errno not in _PASSING:
                    self._owner.counts["damaged_chunks"] += 1
                    self._owner.forget(chunk)
                elif error is not None:
                    self._leave_on_disk(chunk)
                self._loaded(chunk, whole=error is None)

    def _leave_on_disk(self, chunk: Chunk) -> None:
        """Its slot was not filled, and may still be pinned. So another record takes its file."""
        if chunk.known:
            chunk.tag.chunks[chunk.id] = heir = Chunk(chunk.id, chunk.tag, file=chunk.file)
            chunk.file, self.chunks[heir] = 0, self.chunks.pop(chunk)

    def _loaded(self, chunk: Chunk, *, whole: bool) -> None:
        for loaded in self.loading.pop(chunk):
            loaded(whole)
        self._owner.unpin(chunk)
