"""The scheduler's side of a hit: look a prompt up, order its load, and undo one that failed."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvlink.engines.vllm import identity
from kvlink.engines.vllm.groups import Groups
from kvlink.engines.vllm.messages import Load, Orders
from kvlink.engines.vllm.store.naming import Name
from kvlink.engines.vllm.store.stores import Lookup, Stores


@dataclass
class _Search:
    name: Name
    lookups: dict[int, Lookup] = field(default_factory=dict)  # by kind of layer
    since: float = 0  # when the look-up began, or the load
    repeated: bool = False  # it was too old, and the new answers have not been seen yet
    cached: int = 0  # tokens that we had when the scheduler last asked
    loading: bool = False
    failed: bool = False


class Loads:
    def __init__(self, stores: Stores, groups: Groups, kv_cache_manager: Any) -> None:
        self._stores, self._groups, self._manager = stores, groups, kv_cache_manager
        self._searches: dict[str, _Search] = {}

    def __contains__(self, id: str) -> bool:
        return id in self._searches

    def arrive(self, name: Name) -> None:
        if name.known_tokens >= max(2, self._stores.chunk_tokens):
            self._begin(search := _Search(name))
            self._searches[name.request.request_id] = search

    def _begin(self, search: _Search) -> None:
        search.since = time.monotonic()
        self._look_up(search, range(len(search.name.labels)), search.name.known_tokens)

    def _look_up(self, search: _Search, kinds: Sequence[int], tokens: int) -> None:
        name = search.name
        prefixes, trace = name.prefixes(tokens), identity.traceparent(name.request)
        for kind in kinds:
            if kind in search.lookups:
                self._stores.release(search.lookups[kind])
            window = self._groups.window(name.labels[kind].group)
            search.lookups[kind] = self._stores.look_up(prefixes[kind], window, trace)

    def match(self, id: str, cached: int) -> int | None:
        """How many tokens after the `cached` ones would be loaded. None: ask again later."""
        search = self._searches[id]
        if not search.repeated and time.monotonic() - search.since > self._stores.lease_s / 2:
            search.repeated = True
            self._begin(search)
        if any(lookup.match is None for lookup in search.lookups.values()):
            self._stores.poll()
        found = {kind: each.match.tokens for kind, each in search.lookups.items() if each.match}
        if len(found) < len(search.lookups):
            return None
        common, labels = min(found.values()), search.name.labels
        count = min(common, int(search.name.request.num_tokens) - 1) - cached
        # A window's lease has only its end, so it must end where the others do.
        later = [k for k, n in found.items() if n > common and self._groups.window(labels[k].group)]
        if count > 0 and later:
            self._look_up(search, later, common)
            return None
        search.cached, search.repeated = cached, False
        return max(0, count)

    def allocated(self, request: Any, blocks: Any, count: int, orders: Orders) -> None:
        search = self._searches[id := request.request_id]
        if not count:
            self._end(id)
            return
        tokens, name = range(search.cached, search.cached + count), search.name
        matches = [lookup.match for lookup in search.lookups.values() if lookup.match]
        spans = self._groups.spans(blocks.get_block_ids(), tokens)
        orders.load[id] = Load(matches, spans, name.names, identity.traceparent(name.request))
        search.loading, search.since = True, time.monotonic()

    def failed(self, ids: Collection[str]) -> None:
        for id in self._searches.keys() & ids:
            self._searches[id].failed = True

    def loaded(self, id: str) -> None:
        """Every worker is done. vLLM is never told of a failure, since it might fail the request.

        We take the request's blocks away, as its policy `recompute` would.
        """
        search = self._end(id)
        if search and search.failed:
            for lookup in search.lookups.values():
                self._stores.load_failed(lookup, time.monotonic() - search.since)
            request = search.name.request
            request.num_computed_tokens = 0
            self._manager.free(request)

    def finish(self, id: str, orders: Orders) -> None:
        if (search := self._end(id)) and search.loading:
            orders.cancel.append(id)

    def reset(self) -> None:
        """What was found is KV of the old weights."""
        self.failed(self._searches)
        for id in [id for id, search in self._searches.items() if not search.loading]:
            self._end(id)

    def _end(self, id: str) -> _Search | None:
        if search := self._searches.pop(id, None):
            for lookup in search.lookups.values():
                self._stores.release(lookup)
        return search
