"""A worker's side: carry out the scheduler's orders, and report each end once. Nothing waits."""

import logging

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

import kvlink
from kvlink.engines.vllm.layouts import Caches
from kvlink.engines.vllm.messages import Orders, Ticket
from kvlink.engines.vllm.options import Options, Rank
from kvlink.engines.vllm.stats import Stats
from kvlink.errors import printable

log = logging.getLogger("vllm.kvlink")


class Worker:
    def __init__(self, node: kvlink.Client, caches: Caches, rank: Rank, options: Options) -> None:
        self._node, self._caches, self._options = node, caches, options
        self._speaks = rank.tp_rank == rank.pp_rank == 0  # for the engine, to a prefill's ranks
        self._offered: dict[str, kvlink.Lease] = {}  # by key
        self._lent: dict[str, kvlink.Lease] = {}  # by request id, as are the pulls
        self._pulls: dict[str, kvlink.Transfer] = {}
        self._results, self._stats = KVConnectorTransferResults(), Stats()

    def start(self, orders: Orders) -> None:
        for key in orders.withdraw:
            if lease := self._offered.pop(key, None):
                lease.cancel()
        for id, key in orders.lend.items():
            if lease := self._offered.pop(key, None):
                self._lent[id] = lease
            else:  # it could not be published
                self._results.finished_sending.add(id)
        for id, (ticket, spans) in orders.pull.items():
            try:
                self._pulls[id] = self._node.pull(
                    ticket.peers,
                    ticket.key,
                    self._caches.regions(spans),
                    timeout_s=self._options.timeout_s,
                )
            except kvlink.KVLinkError as error:
                self._failed(id, error)
        for id in orders.cancel:
            if pull := self._pulls.get(id):
                pull.cancel()
        if self._speaks:
            for ticket in orders.renew:
                self._tell(ticket, release=False)
            for ticket in orders.release:
                self._tell(ticket, release=True)

    def _tell(self, ticket: Ticket, *, release: bool) -> None:
        """If it is not heard the lease expires, and a pull of it then says so."""
        tell = self._node.release if release else self._node.renew
        try:
            for peer in ticket.peers:  # apart, so that a dead rank does not stop the others
                tell(ticket.key, peer)
        except kvlink.KVLinkError as error:
            log.warning("cannot reach key %r: %s", ticket.key, printable(str(error)))

    def publish(self, orders: Orders) -> None:
        """Call it after the forward pass has been queued."""
        for id, (key, spans) in orders.publish.items():
            try:
                regions = self._caches.regions(spans)
                self._offered[key] = self._node.publish(key, regions, ttl_s=self._options.lease_s)
            except kvlink.KVLinkError as error:
                log.error("cannot publish the KV of request %r: %s", id, printable(str(error)))

    def results(self) -> KVConnectorTransferResults:
        for id in [id for id, pull in self._pulls.items() if pull.done()]:
            try:
                moved = self._pulls.pop(id).result()
            except kvlink.KVLinkError as error:
                self._failed(id, error)
            else:
                self._results.finished_recving.add(id)
                self._stats.record(pull_bytes=moved.nbytes, pull_seconds=moved.seconds)
        for id in [id for id, lease in self._lent.items() if lease.done()]:
            self._results.finished_sending.add(id)
            try:
                if self._lent.pop(id).result() == "expired":
                    log.warning("nobody pulled the KV of request %r in time", id)
                    self._stats.record(expired_leases=1)
            except kvlink.KVLinkError as error:
                log.error("the lease of request %r failed: %s", id, printable(str(error)))
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def _failed(self, id: str, error: kvlink.KVLinkError) -> None:
        self._results.finished_recving.add(id)
        self._results.failed_recving.add(id)
        if not isinstance(error, kvlink.CancelledError):
            cause = f"{type(error).__name__}: {printable(str(error))}"
            log.error("cannot pull the KV of request %r: %s", id, cause)
            self._stats.record(failed_pulls=1)

    def stats(self) -> Stats | None:
        if self._stats.is_empty():
            return None
        stats, self._stats = self._stats, Stats()
        return stats
