"""A worker's side: carry out the scheduler's orders, and report each end once.

An exception in a step would end the server, so whatever fails here fails only its request.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

import kvlink
from kvlink.engines.paths import PathLog
from kvlink.engines.vllm import identity
from kvlink.engines.vllm.caches import Caches, Stages
from kvlink.engines.vllm.layouts import Survey, Tensors
from kvlink.engines.vllm.messages import TWIN, Greeting, Orders, Publish, Pull, Report
from kvlink.engines.vllm.options import Options
from kvlink.engines.vllm.renewals import Renewals
from kvlink.engines.vllm.stats import Stats
from kvlink.engines.vllm.store.worker import Mover

log = logging.getLogger("vllm.kvlink")

_UNTIL_ITS_KEY_ENDS_S = 1e9


@dataclass
class _Offer:
    leases: list[kvlink.Lease]  # the key's, and its twin's
    lender: str | None = None  # the request whose blocks wait for their end


class Worker:
    def __init__(
        self, node: kvlink.Client, survey: Survey, tensors: Tensors, options: Options,
        stages: Callable[[Survey], Stages],
    ) -> None:  # fmt: skip
        """`stages` gives what a survey finds on every pipeline stage."""
        self._node, self._options, rank = node, options, survey.rank
        names = identity.names(survey.vllm_config)
        now, first = stages(survey), stages(survey._replace(first=True))
        self._caches = self._first = Caches(node, names, tensors, now, rank)
        if first != now:
            self._first = Caches(node, names, tensors, first, rank)
        self.greeting = Greeting(node.address, survey.scales(), first != now, self._caches.labels)
        self._speaks = rank.tp_rank == rank.pp_rank == 0  # for the engine, to a prefill's ranks
        self._due: dict[str, Publish] = {}  # in this step
        self._offers: dict[str, _Offer] = {}  # by key
        self._report = Report()
        self._pulls: dict[str, tuple[kvlink.Transfer, tuple[str, ...]]] = {}  # by request id
        self._paths = PathLog(node, log, "pulls from")
        self._results, self.stats = KVConnectorTransferResults(), Stats()
        self._renewals = Renewals(node, self.stats)
        self._mover = Mover(node, self._caches, options, self.stats)

    def begin(self, orders: Orders) -> None:
        """Call it before the forward pass."""
        self._due = orders.publish
        self._renewals.step()
        self._mover.begin(orders)
        for id, key in orders.lend.items():
            if offer := self._offers.get(key):
                offer.lender = id
                self._renewals.lend(key)
            else:
                self._results.finished_sending.add(id)
        for key in orders.withdraw:
            self._withdraw(key)
        for id in orders.cancel:
            if id in self._pulls:
                self._pulls[id][0].cancel()
        if self._speaks:
            for ticket in orders.keep:
                self._renewals.keep(ticket)
            for pull in orders.pull.values():
                self._renewals.pulling(pull.ticket.key)
            for key in orders.pulled:
                self._renewals.drop(key)
            for ticket in orders.release:
                self._renewals.release(ticket)

    def _withdraw(self, key: str) -> None:
        if offer := self._offers.get(key):
            self._renewals.drop(key)
            for lease in offer.leases:
                lease.cancel()
            if offer.lender is None:
                del self._offers[key]

    def pull(self, orders: Orders) -> None:
        """Call it once new blocks have been zeroed."""
        self._mover.load(orders)
        for id, pull in orders.pull.items():
            try:
                if id in orders.cancel:
                    raise kvlink.CancelledError
                self._pulls[id] = self._pull(pull), pull.ticket.peers
            except Exception as error:
                self._failed(id, error)

    def _pull(self, pull: Pull) -> kvlink.Transfer:
        ticket, origin = pull.ticket, pull.ticket.origin
        return self._node.pull(
            ticket.peers,
            ticket.key + TWIN if origin and origin.twin else ticket.key,
            (self._caches if origin else self._first).regions(pull.spans, pull.names),
            timeout_s=self._options.timeout_s,
            traceparent=pull.traceparent,
        )

    def publish(self) -> None:
        """Call it after the forward pass has been queued."""
        due, self._due, lease_s = self._due, {}, self._options.lease_s
        forms = [("", self._first, lease_s)]
        if self._first is not self._caches:
            forms.append((TWIN, self._caches, _UNTIL_ITS_KEY_ENDS_S))
        for id, (key, spans, trace) in due.items():
            self._offers[key] = offer = _Offer([])
            try:
                for suffix, caches, ttl_s in forms:
                    regions = caches.regions(spans)
                    offer.leases.append(
                        self._node.publish(key + suffix, regions, ttl_s=ttl_s, traceparent=trace)
                    )
                self._renewals.keep_ours(key, lease_s)
            except Exception as error:
                self.stats.failure("publish", f"the KV of request {id!r}", error)
                self._report.unpublished.add(key)
                self._withdraw(key)
        self._mover.save()

    def report(self) -> Report | None:
        # With a draft model this is asked before `publish`, so we say whether that will work.
        if self._due and not self._takes_keys():
            self._report.unpublished.update(publish.key for publish in self._due.values())
        report, self._report = self._report, Report()
        return report if report.unpublished or report.unloaded or report.saved else None

    def _takes_keys(self) -> bool:
        try:
            state = self._node.status()
        except kvlink.KVLinkError:
            return False
        return not (state["paused"] or state["draining"])

    def results(self) -> KVConnectorTransferResults:
        for id in [id for id, (pull, _) in self._pulls.items() if pull.done()]:
            pull, peers = self._pulls.pop(id)
            try:
                moved = pull.result()
            except kvlink.KVLinkError as error:
                self._failed(id, error)
            else:
                self._results.finished_recving.add(id)
                self.stats.record(pull_bytes=moved.nbytes, pull_seconds=moved.seconds)
                self._paths.note(moved, peers)
        self._results.finished_recving.update(self._mover.collect(self._report))
        ending = [k for k, o in self._offers.items() if o.leases[0].done() or o.leases[-1].done()]
        for key in ending:
            self._end(key, self._offers[key])
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def _end(self, key: str, offer: _Offer) -> None:
        self._withdraw(key)
        if offer.lender is None:
            self._report.unpublished.add(key)
        elif all(lease.done() for lease in offer.leases):
            del self._offers[key]
            self._results.finished_sending.add(offer.lender)
            try:
                if offer.leases[0].result() == "expired":
                    log.warning("nobody pulled the KV of request %r in time", offer.lender)
                    self.stats.record(expired_leases=1)
            except kvlink.CancelledError:  # by us, as when its twin was pulled
                pass
            except kvlink.KVLinkError as error:
                self.stats.failure("publish", f"the KV of request {offer.lender!r}", error)

    def _failed(self, id: str, error: Exception) -> None:
        self._results.finished_recving.add(id)
        self._results.failed_recving.add(id)
        if not isinstance(error, kvlink.CancelledError):
            self.stats.failure("pull", f"the KV of request {id!r}", error)
            self.stats.record(failed_pulls=1)

    def sleep(self) -> None:
        """Returns when nothing has the tensors, whose memory vLLM is about to unmap."""
        for offer in self._offers.values():
            for lease in offer.leases:
                lease.cancel()
        for pull, _ in self._pulls.values():
            pull.cancel()
        self._mover.cancel()
        self._caches.free()
        self._first.free()

    def wake(self) -> None:
        self._caches.restore()
        self._first.restore()

    def close(self) -> None:
        self._renewals.close()
