"""One rank's claim on its share of the chunks that a store lacks. It lives under the lock."""

from collections.abc import Sequence

from kvlink.store.chunks import Tag
from kvlink.store.index import Index
from kvlink.types import TokenRange
from kvlink.wire.peer import Layout

_MOST_GAPS = 64  # of one save. A later save fills the rest


class ChunkClaim:
    """Of a prefix's chunks, which have `ids`, the rank offers those from `start` on."""

    def __init__(self, index: Index, tag: Tag, rank: Layout, ids: list[bytes], start: int) -> None:
        self._index, self.tag, self._ids, self._start = index, tag, ids, start
        self._ours, self._every = tag.geometry.share(rank)
        # Until a chunk is whole its id names the group of ranks, so that unlike groups never mix.
        group = b"%d %d" % ((rank.shard.tp_size, rank.shard.pp_size) if rank.shard else (1, 1))
        self.chain = chain = {
            at: tag.chunks.get(id) or tag.chunks.get(id + group) or index.draft(tag, id + group)
            for at, id in enumerate(ids[start:], start)
        }
        self._pinned = [chunk for chunk in chain.values() if chunk.slot >= 0 or not chunk.file]
        index.pin(self._pinned)
        for chunk in (chunk for chunk in self._pinned if chunk.slot < 0):
            index.counts["unsaved_chunks"] += 1
            index.forget(chunk)
        self._drafts = {at: index.drafts[it] for at, it in chain.items() if it in index.drafts}
        lacking = [at for at, draft in self._drafts.items() if not draft.claimed & self._ours]
        self.gaps = _runs(lacking)[:_MOST_GAPS]
        self.places = [at for gap in self.gaps for at in range(*gap)]
        for at in self.places:
            self._drafts[at].claimed |= self._ours

    def end(self, *, landed: bool) -> None:
        index, chain = self._index, self.chain
        for at in self.places:
            draft = self._drafts[at]
            if not landed:
                draft.claimed &= ~self._ours
            elif chain[at] in index.drafts:
                draft.landed |= self._ours
                if draft.landed == self._every:
                    index.finish(chain[at], self._ids[at])
        for at, draft in self._drafts.items():
            if not draft.claimed and chain[at] in index.drafts:
                index.forget(chain[at])
        # The chunks before these count as used too, or a chain would lose its head first.
        head = filter(None, map(self.tag.chunks.get, self._ids[: self._start]))
        index.used([*head, *chain.values()])
        for chunk in self._pinned:
            index.unpin(chunk)


def _runs(positions: Sequence[int]) -> list[TokenRange]:
    """Ascending numbers, as the ranges that they fill."""
    runs: list[TokenRange] = []
    for at in positions:
        runs.append((runs.pop()[0] if runs and runs[-1][1] == at else at, at + 1))
    return runs
