"""What the store has, and in which tier. Everything but its start and end is under the lock."""

import contextlib
import heapq
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from kvlink.errors import InvalidRequestError
from kvlink.runtime.base import Action, Runtime
from kvlink.settings import Settings
from kvlink.store.chunks import Chunk, Tag
from kvlink.store.disk import DiskTier
from kvlink.store.folder import FAILURES, Description, Folder, describe
from kvlink.store.geometry import Geometry
from kvlink.store.memory import MemoryTier, Registrar
from kvlink.wire.peer import Layout

COUNTS = {
    "matches": "Look-ups.",
    "asked_tokens": "Tokens that were looked up.",
    "hit_tokens": "Tokens that were found.",
    "saved_chunks": "Chunks that have been saved whole.",
    "unsaved_chunks": "Chunks for which there was no room.",
    "evicted_chunks": "Chunks that left memory to make room.",
    "loaded_chunks": "Chunks that were read from disk.",
    "damaged_chunks": "Chunks that could not be read from disk.",
    "disk_errors": "Writes to disk that failed.",
}
_LISTED = 100


class Draft(msgspec.Struct):
    """A chunk that ranks are still saving. Each bit is one layer of one head."""

    claimed: int = 0
    landed: int = 0


class Index:
    def __init__(self, settings: Settings, runtime: Runtime, paths: Registrar) -> None:
        self._runtime, self.chunk_tokens = runtime, settings.store_chunk_tokens
        self.tags: dict[str, Tag] = {}
        self.drafts: dict[Chunk, Draft] = {}
        self.counts = Counter(dict.fromkeys(COUNTS, 0))
        self._no_disk: str | None = None
        self.disk: DiskTier | None = None
        folder = self._open(settings.store_path) if settings.store_path else None
        try:  # only now, so that a second daemon is refused before it takes the memory
            self.memory = MemoryTier(settings.store_bytes, paths)
        except BaseException:
            if folder is not None:
                folder.close()
            raise
        if folder is not None:
            self.disk = DiskTier(folder, settings.store_disk_bytes, runtime, self.memory, self)
            with runtime.lock:
                self._restore(self.disk)

    def _open(self, path: str) -> Folder | None:
        """A wrong path stops the start. A failing disk leaves the memory tier to serve."""
        try:
            return Folder(Path(path))
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise InvalidRequestError(f"cannot use store_path {path}: {error.strerror}") from None
        except FAILURES as error:
            self._runtime.log.warning("the store does without its disk at %s: %s", path, error)
            self._no_disk, self.counts["disk_errors"] = str(error), 1
            return None

    def _restore(self, disk: DiskTier) -> None:
        entries, disk.folder.entries = disk.folder.entries, []
        tags = dict[bytes, Tag]()
        for text in dict.fromkeys(entry.description for entry in reversed(entries)):
            with contextlib.suppress(msgspec.DecodeError, InvalidRequestError):
                said = msgspec.msgpack.decode(text, type=Description)
                if said.chunk_tokens == self.chunk_tokens and said.tag not in self.tags:
                    tags[text] = Tag(said.tag, self.geometry(said.block), text)
                    self.tags[said.tag] = tags[text]
        for file, text, id, _ in entries:
            if (tag := tags.get(text)) is not None and id not in tag.chunks:
                disk.add(tag.chunks.setdefault(id, Chunk(id, tag)), file)
            else:
                disk.discard(file)
        disk.keep(())  # the bound may be lower than it was

    def geometry(self, block: Layout) -> Geometry:
        return Geometry(block, self.chunk_tokens, self.memory.granule)

    def tag(self, name: str, geometry: Geometry) -> Tag:
        """A new one lasts only if it gets a chunk."""
        found = self.tags.get(name)
        return found or Tag(name, geometry, describe(name, self.chunk_tokens, geometry.block))

    def draft(self, tag: Tag, id: bytes) -> Chunk:
        self.tags[tag.name] = tag
        chunk = tag.chunks[id] = Chunk(id, tag)
        self.drafts[chunk] = Draft()
        return chunk

    def finish(self, draft: Chunk, id: bytes) -> None:
        """All of it has landed, so it takes its real id, unless other ranks were sooner."""
        if id in (chunks := draft.tag.chunks):
            self.forget(draft)
        else:
            del self.drafts[draft], chunks[draft.id]
            draft.id, chunks[id] = id, draft
            self.counts["saved_chunks"] += 1

    def pin(self, chunks: Sequence[Chunk]) -> int:
        """Pin them, and give slots to those with none. Returns how many lead that have one."""
        for chunk in chunks:
            chunk.pins += 1
        self.memory.touch(chunks)
        lacking = [at for at, chunk in enumerate(chunks) if chunk.slot < 0]
        placed = self.memory.place([chunks[at] for at in lacking], self._evict)
        for chunk in (chunks[at] for at in lacking[:placed]):
            if chunk.file and self.disk is not None:
                self.counts["loaded_chunks"] += 1
                self.disk.load(chunk)
        return lacking[placed] if placed < len(lacking) else len(chunks)

    def unpin(self, chunk: Chunk) -> None:
        chunk.pins -= 1
        if not chunk.pins and chunk.slot >= 0 and not chunk.known:
            self.memory.remove(chunk)

    def used(self, chunks: Sequence[Chunk]) -> None:
        """A chain, from its head."""
        self.memory.touch(chunks)
        if self.disk is not None:
            self.disk.keep([each for each in chunks if each.known and each not in self.drafts])

    def _evict(self, chunk: Chunk) -> None:
        self.counts["evicted_chunks"] += 1
        if chunk.file and self.disk is not None and chunk not in self.disk.unwritten:
            self.memory.remove(chunk)
        else:
            self.forget(chunk)

    def forget(self, chunk: Chunk) -> None:
        """In both tiers. A pinned one keeps its slot until it is unpinned."""
        tag = chunk.tag
        if chunk.known:
            del tag.chunks[chunk.id]
        if not tag.chunks and self.tags.get(tag.name) is tag:
            del self.tags[tag.name]
        self.drafts.pop(chunk, None)
        if chunk.file and self.disk is not None:
            self.disk.remove(chunk)
        if chunk.slot >= 0 and not chunk.pins:
            self.memory.remove(chunk)

    def clear(self, name: str | None, then: Action) -> int:
        """Forget a tag, or all. They match no more at once, and `then` runs when they are gone."""
        tags = [self.tags.pop(each) for each in list(self.tags) if name in (None, each)]
        chunks = [chunk for tag in tags for chunk in tag.chunks.values()]
        disk = self.disk
        self._runtime.for_each(
            chunks, self.forget, lambda: disk.when_removed(then) if disk else then()
        )
        return len(chunks)

    def status(self) -> dict[str, Any]:
        memory, disk = self.memory, self.disk
        largest = heapq.nlargest(_LISTED, self.tags.values(), lambda tag: len(tag.chunks))
        return {
            "chunk_tokens": self.chunk_tokens,
            "memory": _tier(memory),
            "disk": disk and _tier(disk) | {"unwritten_chunks": len(disk.unwritten)},
            "disk_error": disk.error if disk else self._no_disk,
            **self.counts,
            "tag_count": len(self.tags),
            "tags": [
                {"tag": t.name, "chunks": len(t.chunks), "chunk_bytes": t.geometry.slot_bytes}
                for t in largest
            ],
        }

    def close(self) -> None:
        """Once no key is left. A thread that hangs on the disk keeps what it uses."""
        if self.disk is not None:
            if self.disk.busy:
                return
            self.disk.folder.close()
        self.memory.close()
        for tag in self.tags.values():  # the collector does not see that chunks refer to them
            tag.chunks.clear()


def _tier(tier: MemoryTier | DiskTier) -> dict[str, int]:
    return {"bytes": tier.nbytes, "used_bytes": tier.used_bytes, "chunks": len(tier.chunks)}
