"""Prefill's side: wait for a decoder's invitation, and then push each chunk as it is computed.

An exception would end the server, so whatever fails here fails only its request.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import msgspec
from sglang.srt.disaggregation.base.conn import BaseKVSender, KVPoll, KVTransferMetric
from sglang.srt.disaggregation.pp_consensus_store import PPConsensusStore
from sglang.srt.disaggregation.utils import (
    ABORT_REASON_DECODE,
    ABORT_REASON_REQUEST,
    is_abort_failure_reason,
)
from sglang.srt.environ import envs

import kvlink
from kvlink.engines.paths import PathLog
from kvlink.engines.sglang import messages, registry
from kvlink.engines.sglang.peers import Peer
from kvlink.engines.sglang.server import Server
from kvlink.engines.sglang.stats import log
from kvlink.engines.sglang.worker import Worker, failure

_UNTIL_WE_END_IT_S = 1e9
_ABORTED = -1  # between pipeline stages: Failed, because somebody asked for that


class Manager(Worker):
    deferred_bootstrap = None

    def __init__(self, server: Server, kv_args: Any) -> None:
        super().__init__(server, kv_args, "prefill")
        rank = server.rank
        self.paths = PathLog(self.node, log, "pushes to")
        self.rooms: dict[int, Sender] = {}  # whose keys are live
        self.stages = None  # SGLang polls only the first stage, which must know of the others
        if rank.pp_size > 1:
            self.stages = PPConsensusStore(rank.pp_size, rank.pp_rank, server.pp_group)
        self.register_to_bootstrap()

    def register_to_bootstrap(self) -> None:
        registry.enter(self.server, self.node.address)

    def sender(self, req: Any) -> "Sender":
        return Sender(self, req)


class Sender(BaseKVSender):
    """The scheduler calls it, and so does the end of each handle, since it may not be polled."""

    def __init__(self, manager: Manager, req: Any) -> None:
        self.kv_mgr, self.bootstrap_room = manager, req.bootstrap_room
        self._next_send_wait_event: Any = None  # SGLang sets it while a forward pass still runs
        self._req, self._name = req, f"{req.bootstrap_room}/{req.rid!a}"
        self._lock = threading.RLock()
        self._lease: kvlink.Lease | None = None
        self._door: kvlink.Transfer | None = None  # until it has been answered
        self._invitation: messages.Invitation | None = None
        self._peers: list[Peer] = []
        self._pushes: dict[kvlink.Transfer, tuple[str, ...]] = {}
        self._metric = KVTransferMetric(transfer_latency_s=0.0, transfer_total_bytes=0)
        self._sent = self._row = 0  # `_sent`: the token at which the next chunk begins
        self._complete = self._failed = self._timed_out = False
        self._reason: str | None = None
        self._shared: int | None = None
        with self._step("bootstrap"):
            self._open()

    def _open(self) -> None:
        manager, room, req = self.kv_mgr, self.bootstrap_room, self._req
        node, server = manager.node, manager.server
        self._prompt, self._trace = messages.prompt(req), messages.traceparent(req)
        if (former := manager.rooms.get(room)) is not None:
            former._give_up_room()
        self._lease = node.publish(messages.lease(room), manager.token, ttl_s=_UNTIL_WE_END_IT_S)
        manager.rooms[room] = self
        self._open_door(envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get())
        self._lease.add_done_callback(self._changed)
        if server.dp_size == 1 or req.disagg_prefill_dp_rank is not None:
            return
        if not registry.follows_rooms(server):
            if server.rank.tp_rank == server.rank.pp_rank == 0:
                manager.executor.submit(self._announce)
        elif room % server.dp_size != server.rank.dp_rank:
            raise kvlink.InvalidRequestError(
                f"room {room} came to DP rank {server.rank.dp_rank}, and its decoder will ask "
                "another: set SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK=1"
            )

    def _open_door(self, wait_s: float) -> None:
        manager, door = self.kv_mgr, messages.door(self.bootstrap_room)
        self._door = manager.node.expect(door, manager.token, timeout_s=wait_s)
        self._door.add_done_callback(self._changed)

    def _announce(self) -> None:
        try:
            registry.announce(self.kv_mgr.server, self.bootstrap_room)
        except kvlink.KVLinkError as error:
            with self._step("bootstrap"):
                self._fail_in("bootstrap", error)

    def _give_up_room(self) -> None:
        with self._lock:
            if self.poll() == KVPoll.Failed:
                self._close_room()

    # SGLang's calls

    def pop_decode_prefix_len(self) -> int:
        """SGLang's chunks begin on our own pages, which may be larger than the decoder's."""
        prefix = self._invitation.prefix if self._invitation else 0
        self._sent = prefix - prefix % self.kv_mgr.server.pool.page_size
        return int(self._sent)

    def init(self, num_kv_indices: int, aux_index: int) -> None:
        self._row = aux_index

    def send(self, kv_indices: Any, state_indices: Any = None, *, num_kv_tokens: int) -> None:
        ready, self._next_send_wait_event = self._next_send_wait_event, None
        with self._step("push"):
            if not self._failed:
                self._push(kv_indices, num_kv_tokens, ready)

    def poll(self) -> Any:
        with self._lock:
            self._review()
            return self._state()

    def poll_pp_consensus(self) -> Any:
        self.poll()
        return max(KVPoll.Failed, min(self._of_all_stages()))

    def poll_pp_release(self) -> Any:
        """Each stage stops its own pushes when it is told of a failure."""
        state = self.poll_pp_consensus()
        return KVPoll.Transferring if state == KVPoll.Bootstrapping else state

    def failed_by_requested_abort(self) -> bool:
        if self.kv_mgr.stages is None:
            return bool(is_abort_failure_reason(self._reason))
        return KVPoll.Failed not in self._of_all_stages()

    def get_transfer_metric(self) -> Any:
        return self._metric

    def abort(self) -> None:
        self._stop(ABORT_REASON_REQUEST)

    def failure_exception(self) -> None:
        self._stop(None, even_if_done=True)
        self.clear()
        raise failure(self.bootstrap_room, self._reason)

    def clear(self) -> None:
        self._stop(None)
        with self._lock:
            self._req = None
            if (stages := self.kv_mgr.stages) is not None:
                stages.pop(self._name)

    # The work, which is under the lock

    @contextlib.contextmanager
    def _step(self, operation: str) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except Exception as error:
                self._fail_in(operation, error)
            self._review()

    def _changed(self, _: object) -> None:
        self.poll()
        self.kv_mgr.wake()

    def _stop(self, reason: str | None, *, even_if_done: bool = False) -> None:
        """Returns when nothing reads the request's pages, which SGLang may free next."""
        with self._step("push"):
            if even_if_done or self._state() != KVPoll.Success:
                self._fail(reason)
            pushes = list(self._pushes)
        for push in pushes:
            push.exception()

    def _push(self, pages: Any, tokens: int, ready: Any) -> None:
        manager, invitation, start = self.kv_mgr, self._invitation, self._sent
        if invitation is None or self._complete or self._req.start_send_idx != start:
            raise kvlink.InvalidRequestError("SGLang sent a chunk out of turn")
        self._sent = stop = start + tokens
        self._complete = stop == len(self._req.origin_input_ids)
        first, prefix = min(stop, max(start, invitation.prefix)), invitation.prefix
        kv_takers, row_takers = messages.takers(manager.shard, invitation.workers)
        kv = manager.pages.region([], layers=[]), kvlink.Region(invitation.key)
        row = manager.rows.region([], layers=[]), kvlink.Region(invitation.key)
        peers: dict[str, None] = {}
        if first < stop:
            peers |= dict.fromkeys(kv_takers)
            kv = (
                manager.pages.region(pages, range(first - start, tokens)),
                kvlink.Region(invitation.key, tokens=range(first - prefix, stop - prefix)),
            )
        if self._complete and row_takers:
            peers |= dict.fromkeys(row_takers)
            row = manager.rows.batch(self._row), row[1]
        if peers:
            push = manager.node.push(
                list(peers),
                [kv[0], row[0]],
                [kv[1], row[1]],
                timeout_s=envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get(),
                ready=ready,
                part_of=messages.lease(self.bootstrap_room),
                traceparent=self._trace,
            )
            self._pushes[push] = tuple(peers)
            push.add_done_callback(self._changed)

    def _state(self) -> Any:
        if self._pushes:
            return KVPoll.Transferring
        if self._failed:
            return KVPoll.Failed
        if self._complete:
            return KVPoll.Success
        return KVPoll.WaitingForInput if self._invitation else KVPoll.Bootstrapping

    def _review(self) -> None:
        if self._door is not None and self._door.done():
            door, self._door = self._door, None
            try:
                self._accept(msgspec.msgpack.decode(door.result().meta, type=messages.Invitation))
            except Exception as error:
                if not (self._lease and self._lease.done()):
                    self._fail_in("bootstrap", error)
                    late = isinstance(error, kvlink.DeadlineError) and not self._timed_out
                    # Also if it had failed already: an invitation needs every rank's door.
                    if late and self._has_room():
                        self._timed_out = True
                        with contextlib.suppress(kvlink.KVLinkError):
                            self._open_door(envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get())
        for push in [push for push in self._pushes if push.done()]:
            self._count(push, self._pushes.pop(push))
        if self._state() not in (KVPoll.Success, KVPoll.Failed):
            if self._lease is not None and self._lease.done():
                self._fail(ABORT_REASON_DECODE)
            elif lost := next((peer.lost for peer in self._peers if peer.lost), None):
                self._fail_in("push", lost)
        # A request that fails before its invitation keeps the room, to turn the decoder away.
        waits = self._door is not None and not (self._lease and self._lease.done())
        if self._state() in (KVPoll.Success, KVPoll.Failed) and not waits:
            self._close_room()
        self._share()

    def _accept(self, invitation: messages.Invitation) -> None:
        takers = messages.takers(self.kv_mgr.shard, invitation.workers)
        self._peers = [self.kv_mgr.peers.watch(address) for address in {*takers[0], *takers[1]}]
        self._invitation = invitation
        if self._failed:
            self._tell_decoder()
        elif invitation.prompt != self._prompt:
            raise kvlink.InvalidRequestError(
                f"room {self.bootstrap_room} has the prompt {self._prompt} here, "
                f"and {invitation.prompt!r:.80} at the decoder"
            )

    def _count(self, push: kvlink.Transfer, peers: tuple[str, ...]) -> None:
        if (error := push.exception()) is None:
            self.kv_mgr.stats.pushed(moved := push.result())
            self.kv_mgr.paths.note(moved, peers)
            self._metric.transfer_latency_s += moved.seconds
            self._metric.transfer_total_bytes += moved.nbytes
        elif self._lease is not None and self._lease.done():
            self._fail(ABORT_REASON_DECODE)
        else:
            self._fail_in("push", error)

    def _fail_in(self, operation: str, error: Exception) -> None:
        if not self._failed:
            self._fail(self.kv_mgr.stats.failure(operation, error))

    def _fail(self, reason: str | None) -> None:
        if not self._failed:
            self._failed, self._reason = True, reason
            self._tell_decoder()
            for push in self._pushes:
                push.cancel()

    def _tell_decoder(self) -> None:
        if self._invitation is not None and self._peers:
            with contextlib.suppress(kvlink.KVLinkError):
                self.kv_mgr.node.release(self._invitation.key, [p.address for p in self._peers])

    def _has_room(self) -> bool:
        return self.kv_mgr.rooms.get(self.bootstrap_room) is self

    def _close_room(self) -> None:
        if self._has_room():
            for handle in (self._door, self._lease):
                if handle is not None and not handle.done():
                    handle.cancel()
            del self.kv_mgr.rooms[self.bootstrap_room]

    def _share(self) -> None:
        if (stages := self.kv_mgr.stages) is not None and self._req is not None:
            state = self._state()
            if state == KVPoll.Failed and is_abort_failure_reason(self._reason):
                state = _ABORTED
            if state != self._shared:
                stages[self._name] = self._shared = state

    def _of_all_stages(self) -> list[int]:
        assert self.kv_mgr.stages is not None
        states = self.kv_mgr.stages.collect(self._name)
        return [KVPoll.Bootstrapping if state is None else state for state in states]
