"""The scheduler's side of decode: it sees each ticket to one end, pulled or else released."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import msgspec
from vllm.v1.request import RequestStatus

from kvlink.engines.vllm import identity
from kvlink.engines.vllm.groups import Groups
from kvlink.engines.vllm.messages import Orders, Pull, Ticket
from kvlink.engines.vllm.stats import Stats

_REMEMBERED_KEYS = 1 << 14


@dataclass
class _Claim:
    request: Any
    ticket: Ticket
    cached: int = 0  # tokens that we had when the scheduler last asked
    pulling: bool = False


class Consumer:
    def __init__(
        self, server: identity.Server, groups: Groups, stats: Stats, *, caches: bool
    ) -> None:
        """`caches` is whether vLLM's prefix cache is on."""
        self._server, self._groups, self._stats, self._caches = server, groups, stats, caches
        self._claims: dict[str, _Claim] = {}
        # With n > 1 several requests bring one ticket. The first pulls, and the others wait for it.
        self._owners: OrderedDict[str, str] = OrderedDict()
        self._followers: dict[str, str] = {}

    def ticket_of(self, id: str) -> Ticket | None:
        """By which the request is to get its KV, itself or through another that brought it."""
        claim = self._claims.get(self._followers.get(id, id))
        return claim.ticket if claim else None

    def arrive(self, request: Any, orders: Orders) -> None:
        id, recompute = request.request_id, self._stats.recompute
        try:  # not strictly, since a router may write 89 as 89.0
            ticket = msgspec.convert(request.kv_transfer_params.get("kvlink"), Ticket, strict=False)
        except msgspec.ValidationError as error:
            if not request.abort_immediately:
                recompute(id, "no_ticket", f"it has no kvlink ticket: {error}")
            return
        if owner := self._owners.get(ticket.key):
            self._followers[id] = owner
            shares = self._caches and identity.family(id) == identity.family(owner)
            if not (shares or request.abort_immediately):
                recompute(id, "used_ticket")
        elif request.abort_immediately:
            orders.release.append(ticket)
        elif not identity.can_hand_over(request):
            recompute(id, "not_transferable")
            orders.release.append(ticket)
        elif ticket.tokens >= request.num_prompt_tokens or not ticket.key.endswith(
            identity.digest(request, ticket.tokens)
        ):
            recompute(id, "other_prompt", "it has another prompt's ticket")
            if request.mm_features:  # a batch has no media, and its ticket may fit another prompt
                orders.release.append(ticket)
        elif objection := self._server.objection(request, ticket):
            recompute(id, *objection)
            if objection[0] != "loopback_ticket":
                orders.release.append(ticket)
        else:
            self._claims[id], self._owners[ticket.key] = _Claim(request, ticket), id
            orders.keep.append(ticket)
            if len(self._owners) > _REMEMBERED_KEYS:
                self._owners.popitem(last=False)

    def match(self, id: str, cached: int) -> int | None:
        """How many tokens after the `cached` ones would be pulled. None: ask again later."""
        claim = self._claims.get(id)
        if claim is None:
            return None if self._followers.get(id) in self._claims else 0
        claim.cached = cached
        return max(0, claim.ticket.tokens - cached)

    def allocated(self, request: Any, blocks: Any, count: int, orders: Orders) -> None:
        id = request.request_id
        claim = self._claims.get(id)
        if claim is None:
            return
        if not count:
            orders.release.append(self._claims.pop(id).ticket)
            return
        spans = self._groups.spans(
            blocks.get_block_ids(), range(claim.cached, claim.cached + count)
        )
        names = self._server.names_for(claim.ticket)
        orders.pull[id] = Pull(claim.ticket, spans, names, identity.traceparent(request))
        claim.pulling = True

    def pulled(self, id: str, orders: Orders, *, failed: bool) -> None:
        if (claim := self._claims.pop(id, None)) is None:
            return
        if failed:
            orders.release.append(claim.ticket)
        else:
            orders.pulled.append(claim.ticket.key)

    def finish(self, id: str, orders: Orders) -> None:
        self._followers.pop(id, None)
        if (claim := self._claims.pop(id, None)) is not None:
            orders.release.append(claim.ticket)
            if claim.pulling:
                orders.cancel.append(id)

    def reset(self, orders: Orders) -> None:
        """The weights are about to change, so the tickets that wait here are for old ones.

        vLLM refuses its own reset while a request has blocks to pull into.
        """
        for id, claim in list(self._claims.items()):
            if claim.request.status != RequestStatus.WAITING_FOR_REMOTE_KVS:
                self._stats.recompute(id, "cache_reset")
                orders.release.append(self._claims.pop(id).ticket)
