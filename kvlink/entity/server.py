"""The serving end of entities: from accept, through Idle and Probe, to a request's handler."""

import functools
import logging
import math

from kvlink.entity import handshake, serving
from kvlink.entity.context import Context
from kvlink.entity.entity import UNREADABLE, Entity
from kvlink.entity.guest import Guest
from kvlink.entity.links import require_room
from kvlink.entity.peer import Peer
from kvlink.errors import (
    BusyError,
    DeadlineError,
    InvalidRequestError,
    KVLinkError,
    LinkError,
    printable,
    typed,
)
from kvlink.fsm import Event, State
from kvlink.runtime.channel import Channel
from kvlink.wire.peer import Hello, Refusal

log = logging.getLogger("kvlink")

_MAX_STRANGERS = 128  # connections that have not finished the handshake
_STRANGER_GRACE_S = 0.5  # before one must make room for a newcomer
_MAX_ENTITIES = 1024  # of one link


class Server:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.guests: dict[bytes, Guest] = {}
        self.strangers: dict[Entity, None] = {}
        self.serving: dict[Entity, None] = {}
        self._closed: KVLinkError | None = None

    def make_room(self) -> bool:
        """Whether another connection can be taken now."""
        if len(self.strangers) < _MAX_STRANGERS:
            return True
        due = self._context.now() + self._context.settings.peer_timeout_s - _STRANGER_GRACE_S
        for entity in [entity for entity in self.strangers if entity.deadline < due]:
            entity.stop(BusyError("too many connections are in their handshake"))
        return len(self.strangers) < _MAX_STRANGERS

    def adopt(self, channel: Channel) -> None:
        context = self._context
        entity = Entity(context, channel, self.strangers)
        entity.owned, entity.deadline = False, context.now() + context.settings.peer_timeout_s
        if self._closed is None:
            context.runtime.watch(channel, functools.partial(self._welcome, entity), readable=True)
        else:
            entity.destroy()

    def _welcome(self, entity: Entity) -> None:
        context, admitted = self._context, list[tuple[Guest, bool]]()
        with context.lock:
            if entity.state is not State.Init:
                return
            entity.owned = True

        def admit(hello: Hello) -> None:
            with context.lock:
                admitted.append((self._admit(entity, hello), hello.first))

        error = None
        try:
            handshake.welcome(entity, admit)
        except Exception as raised:
            error = typed(raised)
        with context.lock:
            if error is not None:
                context.count(error)
                log.debug("no handshake with %s: %s", entity.channel.name, error)
            if not admitted:
                entity.destroy()
                return
            guest, first = admitted[0]
            if first and entity.reusable:
                self.serving.pop(entity)
                guest.peer.start_pulse(entity)
                return
            self._put_back(entity, guest)
            if first:
                guest.peer.lose(error or LinkError("the handshake was interrupted"))

    def _admit(self, entity: Entity, hello: Hello) -> Guest:
        entity.channel.check()
        guest = self.guests.get(hello.session)
        if hello.first and guest is None:
            require_room(self._context)
            peer = Peer(self._context, hello.session, printable(hello.identity.address))
            peer.identity = hello.identity
            guest = self.guests[hello.session] = Guest(peer)
            peer.on_lost = functools.partial(self._lost, guest)
            self._context.link_count += 1
            self._context.observer.link_up(peer, ours=False)
        elif guest is None or hello.first:
            raise LinkError("it no longer knows this link")
        elif len(guest.peer.entities) >= _MAX_ENTITIES:
            raise BusyError(f"the link already has {_MAX_ENTITIES} connections")
        del self.strangers[entity]
        entity.table, entity.channel.name = guest.peer.entities, guest.peer.address
        entity.table[entity] = self.serving[entity] = None
        return guest

    def _lost(self, guest: Guest, error: KVLinkError) -> None:
        del self.guests[guest.peer.session]
        self._context.link_count -= 1
        guest.fail_all(error)
        meant = self._closed is not None
        self._context.observer.link_down(guest.peer, error, ours=False, meant=meant)
        guest.settle()

    def _put_back(self, entity: Entity, guest: Guest) -> None:
        del self.serving[entity]
        entity.owned, entity.deadline = False, math.inf
        if entity.reusable:
            serve = functools.partial(self._serve, entity, guest)
            self._context.runtime.watch(entity.channel, serve, readable=True)
        else:
            entity.destroy()
        guest.settle()

    def _serve(self, entity: Entity, guest: Guest) -> None:
        context = self._context
        context.hurry()
        with context.lock:
            if entity.state is not State.Idle:
                return
            entity.owned, entity.deadline = True, context.now() + context.settings.peer_timeout_s
            self.serving[entity] = None
        error = None
        try:
            entity.step(Event.arrive)
            if entity.channel.probe():
                entity.step(Event.request)
                self._dispatch(entity, guest)
        except Exception as raised:
            error = typed(raised)
        with context.lock:
            if error is not None:
                context.count(error)
                loud = type(error) is KVLinkError
                level = logging.ERROR if loud else logging.DEBUG
                log.log(
                    level, "serving %s: %s", entity.channel.name, error, exc_info=loud and error
                )
            self._put_back(entity, guest)

    def _dispatch(self, entity: Entity, guest: Guest) -> None:
        try:
            request = entity.receive_any()
        except InvalidRequestError as error:
            # KV may follow a message that we cannot read, so this connection goes no further.
            entity.step(Event.refuse)
            entity.send(Refusal(UNREADABLE, str(error)))
            raise
        serving.serve(entity, guest, request)

    def tick(self, now: float) -> None:
        for entity in [e for e in (*self.strangers, *self.serving) if e.deadline < now]:
            entity.stop(DeadlineError(f"{entity.channel.name} did not finish its request in time"))
        for guest in list(self.guests.values()):
            guest.tick(now)

    def close(self, error: KVLinkError) -> None:
        self._closed = error
        for entity in list(self.strangers):
            entity.stop(error)
        for guest in list(self.guests.values()):
            guest.peer.lose(error)
