"""The scheduler's side of saving: each chunk is ordered in the step that completes it.

A save takes a reference to its blocks in vLLM's pool. So nothing reuses them until every worker is
done, even if their request is preempted or finishes.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU

from kvlink.engines.vllm import identity
from kvlink.engines.vllm.groups import Groups
from kvlink.engines.vllm.messages import Orders, Save, Span, Spans
from kvlink.engines.vllm.stats import Stats
from kvlink.engines.vllm.store.naming import Name, Naming
from kvlink.engines.vllm.store.stores import Stores

_SHARE_OF_POOL = 1 / 8  # once saves hold so much, no more are ordered


@dataclass
class _Track:
    name: Name
    saved: int = 0  # tokens
    due: int = 0  # nothing is to be done before it has so many
    kept: dict[tuple[int, int], Any] = field(default_factory=dict)  # by group and place in a table


@dataclass
class _Running:
    request: Any
    spans: Spans
    blocks: list[Any]
    workers: int  # that have not reported
    whole: bool = True


class Saves:
    def __init__(
        self, stores: Stores, naming: Naming, groups: Groups, kv_cache_manager: Any, workers: int,
        stats: Stats,
    ) -> None:  # fmt: skip
        self._stores, self._naming, self._groups, self._stats = stores, naming, groups, stats
        self._manager, self._pool = kv_cache_manager, kv_cache_manager.block_pool
        self._workers, self._sizes = workers, groups.block_sizes
        self._windowed = [group for group in range(len(self._sizes)) if groups.window(group)]
        self._tracks: dict[str, _Track] = {}
        self._running: dict[int, _Running] = {}
        self._numbers, self._held = itertools.count(), 0

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def arrive(self, name: Name) -> None:
        self._tracks[name.request.request_id] = _Track(name)

    def step(self, scheduled: Mapping[str, int], preempted: Iterable[str], orders: Orders) -> None:
        for id in self._tracks.keys() & preempted:
            self._let_go(self._tracks[id])
        for id, count in scheduled.items():
            if track := self._tracks.get(id):
                request = track.name.request
                if (computed := request.num_computed_tokens + count) >= track.due:
                    self._advance(track, min(computed, request.num_tokens), orders)

    def finish(self, request: Any, orders: Orders) -> None:
        if (track := self._tracks.pop(request.request_id, None)) is None:
            return
        if request.num_output_tokens and request.num_computed_tokens:  # no load is under way
            computed = min(request.num_computed_tokens, request.num_tokens - 1)
            if skipped := self._advance(track, computed, orders):
                self._stats.record(unsaved_tokens=skipped)
        self._let_go(track)

    def _advance(self, track: _Track, computed: int, orders: Orders) -> int:
        """Returns how many tokens have to wait, because the store is behind."""
        name, chunk = track.name, self._stores.chunk_tokens
        if not chunk or not self._naming.is_sure(name):
            self._let_go(track)
            return 0
        # A draft model writes its last few tokens again, once it knows those that follow.
        final = min(max(0, computed - 2 * name.lookahead), name.known_tokens)
        stride = math.lcm(chunk, *self._sizes)
        start, stop = (tokens - tokens % stride for tokens in (track.saved, final))
        tables = self._manager.get_blocks(name.request.request_id).blocks
        if stop > start:
            room = self._held < _SHARE_OF_POOL * self._pool.num_gpu_blocks
            if room:
                self._order(track, tables, range(start, stop), stride, orders)
                track.saved = stop
            self._let_go(track)
            if not room:
                return stop - start
        track.due = stop + stride
        for group in self._windowed:  # whose blocks vLLM may free before their chunk is complete
            size = self._sizes[group]
            track.due = min(track.due, final - final % size + size)
            for at in range(max(stop, start) // size, final // size):
                if (group, at) not in track.kept and not (block := tables[group][at]).is_null:
                    self._pool.touch([block])
                    track.kept[group, at] = block
        return 0

    def _order(
        self, track: _Track, tables: Sequence[Any], tokens: range, stride: int, orders: Orders
    ) -> None:
        name, spans, held = track.name, {}, []
        for group, size in enumerate(self._sizes):
            places = range(tokens.start // size, tokens.stop // size)
            blocks = [track.kept.get((group, at), tables[group][at]) for at in places]
            # A hit gave a window only its end.
            there = sum(1 for _ in itertools.takewhile(lambda b: not b.is_null, reversed(blocks)))
            if count := there * size // stride * stride:
                held += (blocks := blocks[-count // size :])
                spans[group] = Span(tokens[-count:], [block.block_id for block in blocks])
        self._pool.touch(held)
        self._held += len(held)
        number, trace = next(self._numbers), identity.traceparent(name.request)
        self._running[number] = _Running(name.request, spans, held, self._workers)
        orders.save[number] = Save(name.prefixes(tokens.stop), spans, name.names, trace)

    def _let_go(self, track: _Track) -> None:
        self._pool.free_blocks(reversed(track.kept.values()))
        track.kept, track.due = {}, 0

    def ended(self, reports: Iterable[tuple[int, bool]]) -> None:
        for number, succeeded in reports:
            save = self._running[number]
            save.workers, save.whole = save.workers - 1, save.whole and succeeded
            if not save.workers:
                del self._running[number]
                self._pool.free_blocks(reversed(save.blocks))
                self._held -= len(save.blocks)
                for group, span in save.spans.items() if save.whole else ():
                    self._announce(save.request, group, span.tokens)

    def _announce(self, request: Any, group: int, tokens: range) -> None:
        """In a KV event. Routers know blocks by vLLM's own hashes, so vLLM builds it."""
        pool, size = self._pool, self._sizes[group]
        stop = min(tokens.stop, len(request.block_hashes) * pool.hash_block_size) // size
        if not pool.enable_kv_cache_events or (first := tokens.start // size) >= stop:
            return
        pool.emit_cached_block_events(request, stop, size, group)
        event = pool.kv_event_queue[-1]
        event.medium = MEDIUM_CPU
        event.parent_block_hash = event.block_hashes[first - 1] if first else None
        del event.token_ids[: first * size]
        for each in (event.block_hashes, event.extra_keys, event.lookahead_token_ids):
            del (each or [])[:first]

    def reset(self) -> None:
        for track in self._tracks.values():
            self._let_go(track)
        self._tracks.clear()
