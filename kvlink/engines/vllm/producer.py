"""The scheduler's side of prefill: which requests publish, and which get a ticket."""

import secrets
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from vllm.v1.request import RequestStatus

from kvlink.engines.vllm import identity
from kvlink.engines.vllm.groups import Groups
from kvlink.engines.vllm.messages import Orders, Publish, Spans, Ticket
from kvlink.engines.vllm.stats import Stats

_SERVED = (
    RequestStatus.FINISHED_STOPPED,
    RequestStatus.FINISHED_LENGTH_CAPPED,
    RequestStatus.FINISHED_REPETITION,
)
_ID_IN_KEY = 128

Params = dict[str, Any]


@dataclass
class _Offer:
    request: Any
    tokens: int
    digest: str
    key: str | None = None  # once published
    spans: Spans | None = None  # None again if a worker lacks the key


@dataclass
class _Loan:
    id: str
    key: str
    ticket: Params
    since: float = field(default_factory=time.monotonic)


class Producer:
    """Publishes in the step that ends the prompt, so the key exists before anyone hears of it.

    Until the request finishes nobody knows the key, and its blocks may still be taken away.
    """

    def __init__(
        self, server: identity.Server, groups: Groups, stats: Stats, *, lookahead: int,
        lease_s: float, tables: Callable[[str], Sequence[list[int]]],
        shorten: Callable[[Any, int], None],
    ) -> None:  # fmt: skip
        self._server, self._groups, self._stats = server, groups, stats
        self._lease_s, self._tables, self._shorten = lease_s, tables, shorten
        self._left = max(1, lookahead - 1)  # the prompt's last tokens, which the decoder computes
        self._stops_short = groups.forget or lookahead > 1
        self._offers: dict[str, _Offer] = {}
        self._loans: dict[str, _Loan] = {}  # by family
        self._unsent: list[tuple[_Loan, Params]] = []  # answers that vLLM has not sent yet

    def arrive(self, request: Any) -> None:
        id, tokens = request.request_id, request.num_prompt_tokens - self._left
        if tokens < 1 or identity.is_later_prompt(id):
            return
        if not identity.can_hand_over(request):
            self._stats.recompute(id, "not_transferable")
            return
        self._offers[id] = _Offer(request, tokens, identity.digest(request, tokens))
        if self._stops_short:
            self._shorten(request, tokens)

    def step(self, scheduled: dict[str, int], orders: Orders) -> None:
        self._unsent.clear()
        for id in self._offers.keys() & scheduled.keys():
            offer = self._offers[id]
            computed = offer.request.num_computed_tokens
            if computed < offer.request.num_prompt_tokens <= computed + scheduled[id]:
                if offer.key is not None:  # it was preempted
                    orders.withdraw.append(offer.key)
                # With the request's id in the key, both daemons' events show it.
                offer.key = f"{id[:_ID_IN_KEY]}-{secrets.token_hex(16)}-{offer.digest}"
                offer.spans = self._groups.spans(self._tables(id), range(offer.tokens))
                trace = identity.traceparent(offer.request)
                orders.publish[id] = Publish(offer.key, offer.spans, trace)

    def finish(
        self, request: Any, tables: Sequence[list[int]], orders: Orders
    ) -> tuple[bool, Params | None]:
        """Whether its blocks stay until the workers report its lease's end, and its answer."""
        id = request.request_id
        offer = self._offers.pop(id, None)
        if offer is None or offer.key is None:
            return False, None
        loan = self._loans.get(identity.family(id)) if request.status in _SERVED else None
        if loan and loan.id != id and loan.key.endswith(offer.digest):
            # One answer carries one ticket for all its choices, so only one of them lends.
            if time.monotonic() - loan.since < self._lease_s / 3:
                orders.withdraw.append(offer.key)
                return False, self._answer(loan)
            orders.withdraw.append(loan.key)
        if request.status in _SERVED:
            if self._groups.spans(tables, range(offer.tokens)) == offer.spans:
                origin = self._server.origin(request)
                ticket = Ticket(offer.key, self._server.peers, offer.tokens, self._lease_s, origin)
                loan = _Loan(id, offer.key, msgspec.to_builtins(ticket))
                self._loans[identity.family(id)], orders.lend[id] = loan, offer.key
                return True, self._answer(loan)
            self._stats.recompute(id, "unpublished", "its KV is no longer published")
        orders.withdraw.append(offer.key)
        return False, None

    def _answer(self, loan: _Loan) -> Params:
        params = {"do_remote_prefill": True, "do_remote_decode": False, "kvlink": loan.ticket}
        self._unsent.append((loan, params))
        return params

    def unpublished(self, keys: Collection[str], orders: Orders) -> None:
        """vLLM tells us this after a step's requests have finished, but before it answers them.

        So their tickets are taken out of the answers, and emptied in case vLLM has made a copy.
        """
        for offer in self._offers.values():
            if offer.key in keys:
                offer.spans = None
        for loan, params in self._unsent:
            if loan.key in keys:
                for name in ("do_remote_prefill", "do_remote_decode", "kvlink"):
                    params.pop(name, None)
                if loan.ticket:
                    loan.ticket.clear()
                    self._stats.recompute(loan.id, "unpublished", "its KV could not be published")
                    orders.withdraw.append(loan.key)
                    self.returned(loan.id)
        self._unsent.clear()

    def returned(self, id: str) -> None:
        """Its lease has ended."""
        if (loan := self._loans.get(family := identity.family(id))) and loan.id == id:
            del self._loans[family]

    def reset(self, orders: Orders) -> None:
        """The weights are about to change, so no KV that exists now may be handed over."""
        orders.withdraw += [loan.key for loan in self._loans.values()]
        self._loans.clear()
        for offer in self._offers.values():
            offer.spans = None
