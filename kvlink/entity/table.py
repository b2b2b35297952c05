"""A daemon's entities, and the loop that drives each through its table."""

import itertools
from collections.abc import Callable

from msgspec.structs import replace
from transitions import MachineError

from kvlink.entity import error, probe, receive, send
from kvlink.entity.entity import Asker, Entity, Owner, Service, Serving
from kvlink.entity.handshake import Handshake
from kvlink.entity.job import Job
from kvlink.errors import DeadlineError, KVLinkError, LinkError, typed
from kvlink.fsm.entity import AT_REST, Event, State
from kvlink.fsm.machine import quote
from kvlink.runtime import tls
from kvlink.runtime.base import Runtime
from kvlink.runtime.channel import Channel
from kvlink.settings import Settings
from kvlink.transport import Route
from kvlink.wire.peer import Identity

WORK: dict[State, Callable[[Entity], Event]] = {
    State.Probe: probe.request,
    State.SendRequest: send.request,
    State.SendKV: send.kv,
    State.SendLanded: send.landed,
    State.SendConfirm: send.confirm,
    State.SendReply: send.reply,
    State.SendOutcome: send.landed,
    State.SendRefusal: send.refusal,
    State.ReceiveReply: receive.reply,
    State.ReceiveDescription: receive.reply,
    State.ReceiveHeader: receive.header,
    State.ReceiveKV: receive.kv,
    State.ReceiveLanded: receive.landed,
    State.ReceiveConfirm: Entity.receive,
    State.ReceiveRefused: receive.refused_kv,
    State.Error: error.stop,
}


class EntityTable:
    def __init__(self, settings: Settings, runtime: Runtime, identity: Identity) -> None:
        self.settings, self.runtime = settings, runtime
        self.identity = identity  # ours
        self.working: dict[Entity, None] = {}  # those that a thread drives
        self.new_id = itertools.count(1).__next__  # of entities and transfers
        self._tls = tls.load(settings)

    def run(self, entity: Entity) -> KVLinkError | None:
        """Drive it until it is Idle or destroyed, and return why it was. Blocks."""
        while True:
            try:
                work = self._handshake if entity.state is State.Init else WORK[entity.state]
                event = work(entity)
            except Exception as raised:
                event = self._failed(entity, typed(raised))
            with self.runtime.lock:
                try:
                    entity.machine.step(entity, event)
                except MachineError:
                    wrong = (
                        f"{entity.channel.name} sent {type(entity.message).__name__} out of turn"
                    )
                    entity.machine.step(entity, self._failed(entity, LinkError(wrong)))
                except MemoryError as raised:  # in a guard or an entry action
                    if entity.state in AT_REST:
                        entity.stop(typed(raised))
                    else:
                        entity.machine.step(entity, self._failed(entity, typed(raised)))
                if entity.state in AT_REST:
                    del self.working[entity]
                    return entity.error

    def _failed(self, entity: Entity, why: KVLinkError) -> Event:
        if entity.state is State.Error:  # the first error stands
            return Event.stopped
        if type(why) in (LinkError, KVLinkError) and entity.state is not State.Init:
            cause, why = why.__cause__, type(why)(f"{why} [last moves: {quote(entity.history)}]")
            why.__cause__ = cause
        entity.error = why
        return Event.failed

    def _handshake(self, entity: Entity) -> Event:
        handshake = Handshake(entity, self.settings, self._tls)
        if isinstance(entity, Asker):
            handshake.greet(entity, self.identity)
        elif isinstance(entity, Serving):
            handshake.welcome(entity, self.identity)
        return Event.greeted

    # The rest runs under the lock.

    def switch_role(self, role: str) -> None:
        self.identity = replace(self.identity, role=role)

    def dialled(self, channel: Channel, owner: Owner, route: Route, *, first: bool) -> Asker:
        """The caller runs it through its handshake."""
        limit = self.settings.max_message_bytes
        entity = Asker(self.new_id(), self.runtime, channel, limit, owner, route, first=first)
        self.working[entity] = None
        self.set_deadline(entity)
        return entity

    def accepted(self, channel: Channel, service: Service) -> Serving:
        limit = self.settings.max_message_bytes
        entity = Serving(self.new_id(), self.runtime, channel, limit, service)
        self.set_deadline(entity)
        self.await_request(entity)
        return entity

    def start(self, entity: Entity, job: Job) -> None:
        entity.job, self.working[entity] = job, None
        entity.machine.step(entity, Event.job)
        self.runtime.spawn(lambda: self.run(entity))

    def await_request(self, entity: Entity) -> None:
        self.runtime.watch(entity.channel, lambda: self._arrived(entity), readable=True)

    def _arrived(self, entity: Entity) -> None:
        self.runtime.hurry()
        with self.runtime.lock:
            if entity.state is State.Destroy:
                return
            if entity.state is State.Idle:
                self.set_deadline(entity)
            self.working[entity] = None
            entity.machine.step(entity, Event.arrived)
        self.run(entity)

    def set_deadline(self, entity: Entity) -> None:
        """Give it as long for its exchange as a peer may be silent."""
        entity.deadline = self.runtime.now() + self.settings.peer_timeout_s

    def stop_if_late(self, entity: Entity, now: float) -> None:
        name, timeout_s = entity.channel.name, self.settings.peer_timeout_s
        if entity.deadline < now and isinstance(entity, Asker):
            entity.stop(LinkError(f"{name} did not finish the handshake within {timeout_s:g} s"))
        elif entity.deadline < now:
            entity.stop(DeadlineError(f"{name} did not finish its request in time"))
