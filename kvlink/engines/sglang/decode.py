"""The decoder's side: every rank expects its share, and the first one invites prefill.

An exception would end the server, so whatever fails here fails only its request.
"""

import contextlib
import threading
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import msgspec
from sglang.srt.disaggregation.base.conn import BaseKVReceiver, KVPoll
from sglang.srt.disaggregation.utils import ABORT_REASON_REQUEST, pre_alloc_fill_len
from sglang.srt.environ import envs

import kvlink
from kvlink.engines.sglang import messages, registry
from kvlink.engines.sglang.peers import Peer
from kvlink.engines.sglang.server import Server
from kvlink.engines.sglang.worker import Worker, failure

_AGAIN_S = 0.25
_PAUSES_S = (0.1, 0.2, 0.5, 1, 2, 4, 8, 16)  # between tries to call off what prefill lacks


class _AnyPrefill:
    """For the ranks that never call prefill."""

    def get(self, where: str) -> registry.Prefill:
        return registry.Prefill()

    latest = get


class Manager(Worker):
    def __init__(self, server: Server, kv_args: Any) -> None:
        super().__init__(server, kv_args, "decode")
        stage = server.tp_group.all_gather_object(messages.Worker(self.node.address, self.shard))
        stages = server.pp_group.all_gather_object(stage)
        self.workers = tuple(worker for stage in stages for worker in stage)
        self.stage_leaders = [stage[0].address for stage in stages]
        self.leads = server.rank.tp_rank == server.rank.pp_rank == 0
        self.rooms: dict[tuple[str, int], Receiver] = {}
        self._recomputes = ThreadPoolExecutor(16, "kvlink-recompute")  # each waits for a prefill
        self._queries = ThreadPoolExecutor(4, "kvlink-dp-ranks")
        self.prefill_info_table = (
            registry.Prefills(self.peers, self.executor) if self.leads else _AnyPrefill()
        )

    def register_to_bootstrap(self) -> None:
        """Only prefill does."""

    def receiver(self, req: Any, bootstrap_addr: str) -> "Receiver":
        return Receiver(self, req, bootstrap_addr)

    def try_ensure_parallel_info(self, bootstrap_addr: str) -> bool:
        return self.prefill_info_table.get(bootstrap_addr) is not None

    def has_parallel_info(self, bootstrap_addr: str) -> bool:
        return self.prefill_info_table.latest(bootstrap_addr) is not None

    def submit_prefill_recompute(self, receiver: "Receiver", payload: dict[str, Any]) -> None:
        if self.leads:
            receiver.recompute(self._recomputes, payload)

    def _ensure_prefill_recompute_executor(self) -> Executor:
        """SGLang asks for rooms' DP ranks on it, and its scheduler waits for the answer."""
        return self._queries


class Receiver(BaseKVReceiver):
    """Only the scheduler's thread changes it."""

    def __init__(self, manager: Manager, req: Any, bootstrap_addr: str) -> None:
        self.kv_mgr, self.bootstrap_room = manager, req.bootstrap_room
        self._req, self._where = req, bootstrap_addr
        self._room = bootstrap_addr, req.bootstrap_room
        self._prefill: registry.Prefill | None = None
        self._peers: tuple[Peer, ...] = ()  # only the first rank has any
        self._key: str | None = None
        self._expect: kvlink.Transfer | None = None
        self._invitation: kvlink.Transfer | None = None
        self._recompute: Future[None] | None = None
        self._failed = self._landed = False
        self._reason: str | None = None
        self._told_at = 0.0
        if manager.rooms.setdefault(self._room, self) is not self:
            taken = f"room {self.bootstrap_room} belongs to another request"
            self._fail_in("bootstrap", kvlink.InvalidRequestError(taken))

    def init(self, prefill_dp_rank: int) -> None:
        if self._failed:
            return
        try:
            prefill = self.kv_mgr.prefill_info_table.latest(self._where)
            if prefill is None or prefill.error is not None:
                raise (prefill and prefill.error) or kvlink.LinkError(f"lost {self._where}")
            if self.kv_mgr.leads:
                if not 0 <= prefill_dp_rank < prefill.dp_size:
                    raise kvlink.InvalidRequestError(f"prefill has no DP rank {prefill_dp_rank}")
                self._peers = prefill.workers[prefill_dp_rank]
            self._prefill = prefill
            self.kv_mgr.wake()
        except Exception as error:
            self._fail_in("bootstrap", error)

    def send_metadata(
        self, kv_indices: Any, aux_index: int, state_indices: Any = None, *, decode_prefix_len: int
    ) -> None:
        try:
            self._key = messages.key(self._req, decode_prefix_len)
            if not self._failed:
                self._invite(self._key, kv_indices, aux_index, decode_prefix_len)
        except Exception as error:
            self._fail_in("expect", error)

    def _invite(self, key: str, pages: Any, row: int, prefix: int) -> None:
        manager, req = self.kv_mgr, self._req
        if prefix % manager.server.pool.page_size:
            raise kvlink.InvalidRequestError(f"a prefix of {prefix} tokens ends inside a page")
        regions = [
            manager.pages.region(pages, pre_alloc_fill_len(req) - prefix),
            manager.rows.batch(row),
        ]
        wait_s = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
        trace = messages.traceparent(req)
        self._expect = manager.node.expect(key, regions, timeout_s=wait_s, traceparent=trace)
        self._expect.add_done_callback(manager.wake)
        if self._peers and not self._expect.done():
            invitation = messages.Invitation(key, messages.prompt(req), prefix, manager.workers)
            self._invitation = manager.node.push(
                [peer.address for peer in self._peers],
                manager.token,
                messages.door(self.bootstrap_room),
                timeout_s=wait_s,
                meta=msgspec.msgpack.encode(invitation),
                traceparent=trace,
            )

    def recompute(self, executor: Executor, payload: dict[str, Any]) -> None:
        if self._prefill is not None and not self._failed:
            call = registry.recompute, self._where, self._prefill, payload
            self._recompute = executor.submit(*call)

    def poll(self) -> Any:
        """It never ends before its expect has, after which nothing writes the pages."""
        writing = self._expect is not None and not self._expect.done()
        if not (self._failed or self._landed):
            self._review(writing)
        if writing:
            return KVPoll.Transferring
        if self._failed:
            self._call_off(self.kv_mgr.stage_leaders)  # SGLang waits for each to end by itself
            return KVPoll.Failed
        if self._landed:
            if any(peer.lost for peer in self._peers):  # which only this rank watches
                self._call_off([worker.address for worker in self.kv_mgr.workers])
            return KVPoll.Success
        return KVPoll.Bootstrapping if self._prefill is None else KVPoll.WaitingForInput

    def abort(self) -> None:
        self._stop(ABORT_REASON_REQUEST)

    def failure_exception(self) -> None:
        self._stop(None)
        raise failure(self.bootstrap_room, self._reason)

    def clear(self) -> None:
        if not self._landed:
            self._stop(None)
        if self.kv_mgr.rooms.get(self._room) is self:
            del self.kv_mgr.rooms[self._room]

    def _review(self, writing: bool) -> None:
        if self._expect is not None and not writing:
            if (error := self._expect.exception()) is None:
                self._landed = True
            elif isinstance(error, kvlink.CancelledError):
                self._fail("Prefill or an operator called the hand-over off: see prefill's log.")
            else:
                self._fail_in("expect", error)
            return
        for call in (self._invitation, self._recompute):
            if call is not None and call.done() and isinstance(why := call.exception(), Exception):
                self._fail_in("bootstrap", why)
                return  # that may have cancelled the other, whose `exception` would then raise
        if lost := next((peer.lost for peer in self._peers if peer.lost), None):
            self._fail_in("expect" if writing else "bootstrap", lost)

    def _stop(self, reason: str | None) -> None:
        """Returns when nothing writes the request's pages, which SGLang may free next."""
        self._fail(reason)
        if self._expect is not None:
            self._expect.exception()

    def _fail_in(self, operation: str, error: Exception) -> None:
        if not self._failed:
            self._fail(self.kv_mgr.stats.failure(operation, error))

    def _fail(self, reason: str | None) -> None:
        if self._failed:
            return
        self._failed, self._reason = True, reason
        if self._recompute is not None:
            self._recompute.cancel()
        answered = self._invitation is not None and self._invitation.done()
        if self._invitation is not None and not answered:
            self._invitation.cancel()
        if self._peers:
            self._tell_prefill(() if answered else _PAUSES_S)
        if self._expect is not None:
            self._expect.cancel()

    def _tell_prefill(self, pauses_s: tuple[float, ...]) -> None:
        """The router calls both sides at once, so prefill may not have the request yet."""
        node, lease = self.kv_mgr.node, messages.lease(self.bootstrap_room)
        peers = [peer.address for peer in self._peers]
        if self.kv_mgr.rooms.get(self._room, self) is not self:
            return

        def answered(renewal: kvlink.Handle[None]) -> None:
            if isinstance(renewal.exception(), kvlink.NotFoundError):
                again = threading.Timer(pauses_s[0], self._tell_prefill, [pauses_s[1:]])
                again.daemon = True
                again.start()
            else:
                self._tell_prefill(())

        with contextlib.suppress(kvlink.KVLinkError):
            if pauses_s:
                node.renew(lease, peers).add_done_callback(answered)
            else:
                node.release(lease, peers)

    def _call_off(self, workers: list[str]) -> None:
        """End the expects of our own server's workers. One may not expect the key yet."""
        now = time.monotonic()
        if self._key is not None and len(workers) > 1 and now > self._told_at + _AGAIN_S:
            self._told_at = now
            with contextlib.suppress(kvlink.KVLinkError):
                self.kv_mgr.node.release(self._key, workers)
