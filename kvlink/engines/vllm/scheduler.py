"""The scheduler's side: which requests publish and pull, and when their leases end. No I/O."""

import array
import hashlib
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from vllm.v1.request import RequestStatus

from kvlink.engines.vllm.groups import Groups
from kvlink.engines.vllm.messages import Orders, Spans, Ticket
from kvlink.errors import printable

log = logging.getLogger("vllm.kvlink")

_SERVED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
_RENEWALS_A_LEASE = 3
_REMEMBERED_KEYS = 1 << 14


def _digest(request: Any, tokens: int) -> str:
    """Of all that the KV depends on. A key ends with it, so it fits no other prompt."""
    media = [feature.identifier for feature in request.mm_features]
    lora = request.lora_request and request.lora_request.lora_name
    digest = hashlib.sha256(repr((tokens, lora, request.cache_salt, media)).encode())
    digest.update(array.array("q", request.prompt_token_ids[:tokens]))
    return digest.hexdigest()[:32]


def _can_hand_over(request: Any) -> bool:
    """One that asks for the prompt's logprobs, say, is computed whole by the decoder."""
    return request.prompt_embeds is None and not request.get_skip_reading_prefix_cache()


@dataclass
class _Offer:
    request: Any
    tokens: int
    digest: str
    key: str | None = None  # once published
    spans: Spans | None = None


class Producer:
    """Publishes in the step that ends the prompt, so the key exists before anyone hears of it.

    Until the request finishes nobody knows the key, and its blocks may still be taken away.
    """

    def __init__(self, kv_cache_manager: Any, lookahead: int, lease_s: float) -> None:
        self.peers: tuple[str, ...] = ()
        self._manager, self._groups = kv_cache_manager, Groups(kv_cache_manager)
        self._lease_s = lease_s
        self._left = max(1, lookahead - 1)  # the prompt's last tokens, which the decoder computes
        self._stops_short = self._groups.forget or lookahead > 1
        self._offers: dict[str, _Offer] = {}

    def arrive(self, request: Any) -> None:
        tokens = request.num_prompt_tokens - self._left
        if tokens < 1 or not _can_hand_over(request):
            return
        self._offers[request.request_id] = _Offer(request, tokens, _digest(request, tokens))
        if self._stops_short:
            del request.prompt_token_ids[tokens:], request._all_token_ids[tokens:]
            request.num_prompt_tokens, request.max_tokens = tokens, 1

    def step(self, scheduled: dict[str, int], orders: Orders) -> None:
        for id in self._offers.keys() & scheduled.keys():
            offer = self._offers[id]
            computed = offer.request.num_computed_tokens
            if computed < offer.request.num_prompt_tokens <= computed + scheduled[id]:
                if offer.key is not None:  # it was preempted
                    orders.withdraw.append(offer.key)
                offer.key = f"{secrets.token_hex(16)}-{offer.digest}"
                tables = self._manager.get_block_ids(id)
                offer.spans = self._groups.spans(tables, range(offer.tokens))
                orders.publish[id] = offer.key, offer.spans

    def finish(self, request: Any, tables: Sequence[list[int]], orders: Orders) -> Ticket | None:
        """A ticket keeps the request's blocks until the workers report its lease's end."""
        offer = self._offers.pop(request.request_id, None)
        if offer is None or offer.key is None:
            return None
        if request.status in _SERVED:
            if self._groups.spans(tables, range(offer.tokens)) == offer.spans:
                orders.lend[request.request_id] = offer.key
                return Ticket(offer.key, self.peers, offer.tokens, self._lease_s)
            log.warning("request %r lost its prompt's blocks: none are lent", request.request_id)
        orders.withdraw.append(offer.key)
        return None


@dataclass
class _Claim:
    ticket: Ticket
    renew_at: float = 0
    cached: int = 0  # tokens that we had when the scheduler last asked
    pulling: bool = False


class Consumer:
    """Sees each ticket to one end: it is pulled, or else released."""

    def __init__(self, kv_cache_manager: Any) -> None:
        self._groups = Groups(kv_cache_manager)
        self._claims: dict[str, _Claim] = {}
        # With n > 1 several requests bring one ticket. The first pulls, and the others wait for it.
        self._owners: OrderedDict[str, str] = OrderedDict()
        self._followers: dict[str, str] = {}

    def arrive(self, request: Any, orders: Orders) -> None:
        id = request.request_id
        try:
            ticket = msgspec.convert(request.kv_transfer_params.get("kvlink"), Ticket)
        except msgspec.ValidationError as error:
            why = printable(str(error))
            log.warning("request %r has no kvlink ticket, so it is computed here: %s", id, why)
            return
        if ticket.key in self._owners:
            self._followers[id] = self._owners[ticket.key]
        elif request.abort_immediately or not _can_hand_over(request):
            orders.release.append(ticket)
        elif ticket.tokens < request.num_prompt_tokens and ticket.key.endswith(
            _digest(request, ticket.tokens)
        ):
            self._claims[id], self._owners[ticket.key] = _Claim(ticket), id
            if len(self._owners) > _REMEMBERED_KEYS:
                self._owners.popitem(last=False)
        else:  # It is not released: in a batch of prompts, it belongs to one of the others.
            log.warning("request %r has another prompt's ticket, so it is computed here", id)

    def match(self, id: str, cached: int) -> int | None:
        """How many tokens after the `cached` ones would be pulled. None: ask again later."""
        claim = self._claims.get(id)
        if claim is None:
            return None if self._followers.get(id) in self._claims else 0
        claim.cached = cached
        return max(0, claim.ticket.tokens - cached)

    def allocated(self, id: str, blocks: Any, count: int, orders: Orders) -> None:
        claim = self._claims.get(id)
        if claim is None:
            return
        if not count:
            orders.release.append(self._claims.pop(id).ticket)
            return
        tokens = range(claim.cached, claim.cached + count)
        orders.pull[id] = claim.ticket, self._groups.spans(blocks.get_block_ids(), tokens)
        claim.pulling = True
        if not claim.renew_at:  # most pulls end long before a renewal would matter
            self._postpone(claim, time.monotonic())

    def step(self, orders: Orders) -> None:
        now = time.monotonic()
        for claim in self._claims.values():
            if claim.renew_at <= now:
                orders.renew.append(claim.ticket)
                self._postpone(claim, now)

    def _postpone(self, claim: _Claim, now: float) -> None:
        claim.renew_at = now + claim.ticket.lease_s / _RENEWALS_A_LEASE

    def pulled(self, id: str, orders: Orders, *, failed: bool) -> None:
        claim = self._claims.pop(id, None)
        if claim is not None and failed:
            orders.release.append(claim.ticket)

    def finish(self, id: str, orders: Orders) -> None:
        self._followers.pop(id, None)
        if (claim := self._claims.pop(id, None)) is not None:
            orders.release.append(claim.ticket)
            if claim.pulling:
                orders.cancel.append(id)
