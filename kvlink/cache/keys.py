"""Keys: leases on published regions, and regions that expect a push.

A key is closed first (nobody new can use it), and ends when its last hold has dropped.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from kvlink.cache.holds import Held, Hold
from kvlink.cache.progress import Account, Claims, Coverage, Gate
from kvlink.cache.region import LocalRegion, narrowed
from kvlink.errors import (
    InvalidRequestError,
    KVLinkError,
)
from kvlink.runtime.base import Signal
from kvlink.runtime.timers import Timer
from kvlink.types import TokenRange
from kvlink.wire import control
from kvlink.wire.peer import Claim, Slice

Outcome = Literal["pulled", "released", "expired", "landed"] | KVLinkError


class Key(Held):
    kind: Literal["lease", "prefix", "expect"] = "expect"

    def __init__(
        self, regions: Sequence[LocalRegion], call: control.Publish | control.Expect, now: float
    ) -> None:
        super().__init__()
        self.name = call.key
        if isinstance(call, control.Publish):
            self.life_s = call.ttl_s
            self.account = Account("publish", now, call.key, call.traceparent, meta=call.meta)
        else:
            self.life_s = call.timeout_s
            self.account = Account("expect", now, call.key, call.traceparent)
        self.regions = list(map(narrowed, regions))
        self.caches = {region.cache: region.cache.epoch for region in regions}
        self.cache_holds: list[Hold] = []
        self.gate, self.ended = Gate(shut=call.gated), Signal()
        self.serial, self.deadline = 0, 0.0
        self.timer: Timer | None = None
        self.outcome: Outcome | None = None  # set once it is closed

    def tokens(self) -> int | None:
        extent = self.regions[0].extent
        start, stop = extent.held_tokens
        return None if extent.layout.block_size is None else stop - start


class Lease(Key):
    def __init__(self, regions: Sequence[LocalRegion], call: control.Publish, now: float) -> None:
        super().__init__(regions, call, now)
        self.kind = "prefix" if call.keep else "lease"
        self.readers: dict[tuple[int, int], set[tuple[int, int]]] = {}

    def unready(self) -> bool:
        ready = self.gate.layers
        return ready is not None and not all(
            ready.issuperset(region.extent.held_layers) for region in self.regions
        )


class Expect(Key):
    def __init__(self, regions: Sequence[LocalRegion], call: control.Expect, now: float) -> None:
        super().__init__(regions, call, now)
        self.coverage = Coverage()
        self._stripes = Claims()  # so that no byte counts twice
        self._shares = Claims()  # so that two pushes cannot each land a part of the same share
        self._open = set(range(len(regions)))  # regions whose tokens the first push will tell
        for index, (_, extent, table) in enumerate(self.regions):
            self.coverage.await_need(extent.held_layers)
            if extent.tokens is not None or not len(table) or not extent.held_layers:
                self._fix(index, extent.held_tokens)
        self.coverage.seal()

    def claim(
        self, index: int, slice: Slice, tokens: TokenRange | None, share: Sequence[Claim] = ()
    ) -> None:
        """Let one push write `slice`. `tokens` is its whole range, unless it named a part of ours.

        Its first stripe claims its whole `share` too. A refusal claims nothing.
        """
        start, stop = held = self.regions[index].extent.held_tokens
        first, last = pushed = tokens or held
        if index in self._open:
            size = self.regions[index].cache.layout.block_size or 1
            if first != start or not stop - size < last <= stop:
                raise InvalidRequestError(
                    f"sizes differ: tokens {first}..{last} do not run from the first expected "
                    "token into the last expected block; for an offset, give the expect's tokens"
                )
        elif pushed != held:
            raise InvalidRequestError(
                f"sizes differ: tokens {first}..{last} pushed, {start}..{stop} expected"
            )
        if slice.start < first or slice.start + slice.tokens > last:
            raise InvalidRequestError(f"a stripe runs outside its push's tokens {first}..{last}")
        if len({claim.index for claim in share if claim.index < len(self.regions)}) < len(share):
            raise InvalidRequestError("a push's share names a region twice, or one too many")
        self._stripes.require_free(index, slice)
        for claim in share:
            self._shares.require_free(claim.index, claim.slice)
        self._stripes.add(index, slice)
        for claim in share:
            self._shares.add(claim.index, claim.slice)
        if index in self._open:
            self._fix(index, pushed)

    def _fix(self, index: int, tokens: TokenRange) -> None:
        # The range asked for stays unset, or a later push of other tokens would be shifted onto it.
        extent = replace(self.regions[index].extent, held_tokens=tokens)
        self.regions[index] = self.regions[index]._replace(extent=extent)
        self.coverage.need(extent.layout, extent.held_layers, tokens)
        self.coverage.need_came(extent.held_layers)
        self._open.discard(index)
