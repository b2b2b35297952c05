"""The scheduler's side of saving: each chunk is ordered in the step that completes it.

A save takes a reference to its blocks in vLLM's pool. So nothing reuses them until every worker is
done, even if their request is preempted or finishes.
"""

import itertools
import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU

from kvlink.engines.vllm import identity
from kvlink.engines.vllm.groups import Groups
from kvlink.engines.vllm.messages import Orders, Save, Span, Spans
from kvlink.engines.vllm.stats import Stats
from kvlink.engines.vllm.store.naming import Name, Naming
from kvlink.engines.vllm.store.stores import Stores

log = logging.getLogger("vllm.kvlink")

_SHARE_OF_POOL = 1 / 8  # once saves hold so much, no more are ordered


@dataclass
class _Track:
    name: Name
    saved: int = 0  # tokens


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
        self._stores, self._naming, self._stats = stores, naming, stats
        self._manager, self._pool = kv_cache_manager, kv_cache_manager.block_pool
        self._workers, self._sizes = workers, groups.block_sizes
        windows = [(groups.window(group) or math.inf) - n for group, n in enumerate(self._sizes)]
        self._shortest_window = min(windows)
        self._tracks: dict[str, _Track] = {}
        self._running: dict[int, _Running] = {}
        self._numbers, self._held = itertools.count(), 0

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def arrive(self, name: Name) -> None:
        self._tracks[name.request.request_id] = _Track(name)

    def step(self, scheduled: Mapping[str, int], orders: Orders) -> None:
        if not (stride := self._stride()):
            return
        for id, count in scheduled.items():
            if track := self._tracks.get(id):
                request = track.name.request
                if (computed := request.num_computed_tokens + count) >= track.saved + stride:
                    self._advance(track, min(computed, request.num_tokens), stride, orders)

    def finish(self, request: Any, orders: Orders) -> None:
        track, stride = self._tracks.pop(request.request_id, None), self._stride()
        if track and stride and request.num_output_tokens:  # so no load is under way
            computed = min(request.num_computed_tokens, request.num_tokens - 1)
            if skipped := self._advance(track, computed, stride, orders):
                self._stats.record(unsaved_tokens=skipped)

    def _stride(self) -> int:
        """Saves are of whole chunks and whole blocks. It is 0 while the store does not answer."""
        stride = math.lcm(self._stores.chunk_tokens, *self._sizes)
        if stride > self._shortest_window:
            self._shortest_window = math.inf
            log.warning(
                "the model's attention window is too short for the store's chunks of %d tokens, "
                "so most answers cannot be saved: lower store_chunk_tokens to half the window",
                self._stores.chunk_tokens,
            )
        return stride

    def _advance(self, track: _Track, computed: int, stride: int, orders: Orders) -> int:
        """Returns how many tokens have to wait, because the store is behind."""
        name = track.name
        # A draft model writes its last few tokens again, once it knows those that follow.
        final = min(max(0, computed - 2 * name.lookahead), name.known_tokens)
        tokens = range(*(count - count % stride for count in (track.saved, final)))
        if not tokens or not self._naming.is_sure(name):
            return 0
        if self._held >= _SHARE_OF_POOL * self._pool.num_gpu_blocks:
            return len(tokens)
        self._order(name, tokens, stride, orders)
        track.saved = tokens.stop
        return 0

    def _order(self, name: Name, tokens: range, stride: int, orders: Orders) -> None:
        tables, spans, held = self._manager.get_blocks(name.request.request_id).blocks, {}, []
        for group, size in enumerate(self._sizes):
            blocks = tables[group][tokens.start // size : tokens.stop // size]
            # What lies before a window is gone.
            there = sum(1 for _ in itertools.takewhile(lambda b: not b.is_null, reversed(blocks)))
            if count := there * size // stride * stride:
                held += (blocks := blocks[-count // size :])
                spans[group] = Span(tokens[-count:], [block.block_id for block in blocks])
        self._pool.touch(held)
        self._held += len(held)
        number, trace = next(self._numbers), identity.traceparent(name.request)
        self._running[number] = _Running(name.request, spans, held, self._workers)
        orders.save[number] = Save(name.prefixes(tokens.stop), spans, name.names, trace)

    def ended(self, reports: Iterable[tuple[int, bool]]) -> None:
        for number, succeeded in reports:
            save = self._running[number]
            save.workers, save.whole = save.workers - 1, save.whole and succeeded
            if not save.workers:
                self._pool.free_blocks(reversed(save.blocks))
                self._held -= len(save.blocks)
        # In order, since a router drops a block whose parent it has not heard of.
        for number in [*itertools.takewhile(lambda n: not self._running[n].workers, self._running)]:
            save = self._running.pop(number)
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
        self._tracks.clear()
