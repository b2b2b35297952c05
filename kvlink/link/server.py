"""The serving end of a daemon: it admits connections to links, and hands their requests on."""

import logging

from kvlink.entity.entity import Entity
from kvlink.entity.job import Job
from kvlink.errors import BusyError, KVLinkError, LinkError
from kvlink.link.access import Grants
from kvlink.link.inbound import Inbound
from kvlink.link.requests import Requests
from kvlink.link.table import LinkTable
from kvlink.runtime.channel import Channel
from kvlink.transport import Route
from kvlink.wire import peer as wire

_MAX_STRANGERS = 128  # connections that have not finished the handshake
_STRANGER_GRACE_S = 0.5  # before one must make room for a newcomer
_MAX_ENTITIES = 1024  # of one link


class Server:
    def __init__(self, links: LinkTable, requests: Requests) -> None:
        self._links, self._entities, self._runtime = links, links.entities, links.runtime
        self._requests, self._grants = requests, Grants(requests)
        self.strangers: dict[Entity, None] = {}
        self._link_of: dict[Entity, Inbound] = {}
        self._fetchers: dict[Inbound, None] = {}  # which may have a `consumed` on the way
        self._closed: KVLinkError | None = None

    def make_room(self) -> bool:
        """Whether another connection can be taken now."""
        if len(self.strangers) >= _MAX_STRANGERS:
            due = self._runtime.now() + self._links.settings.peer_timeout_s - _STRANGER_GRACE_S
            for entity in [entity for entity in self.strangers if entity.deadline < due]:
                entity.stop(BusyError("too many connections are in their handshake"))
        return len(self.strangers) < _MAX_STRANGERS

    def adopt(self, channel: Channel) -> None:
        if self._closed is None:
            self.strangers[self._entities.accepted(channel, self)] = None
        else:
            channel.close()

    def admit(self, entity: Entity, hello: wire.Hello) -> Route:
        entity.channel.check()
        link = self._links.inbound.get(hello.session)
        if hello.first and link is None:
            self._links.require_room()
            route, keys = Route(self._links.paths, hello.session), self._requests.keys
            link = Inbound(self._entities, self._links.observer, keys, hello.identity, route)
            self._links.add(hello.session, link)
        elif link is None or hello.first:
            raise LinkError("it no longer knows this link")
        elif len(link.entities) >= _MAX_ENTITIES:
            raise BusyError(f"the link already has {_MAX_ENTITIES} connections")
        del self.strangers[entity]
        self._link_of[entity], link.entities[entity], entity.channel.name = link, None, link.address
        assert link.route is not None
        return link.route

    def job_for(self, entity: Entity, request: wire.Message) -> Job | None:
        link = self._link_of[entity]
        if isinstance(request, wire.Fetch):
            self.catch_up()
            self._fetchers[link] = None
            return self._grants.fetch(entity, link, request)
        assert isinstance(request, wire.Read | wire.Write)
        return self._grants.stripe(entity, link, request)

    def answer(self, entity: Entity, request: wire.Message) -> wire.Message:
        """Blocks."""
        with self._runtime.lock:
            link = self._link_of[entity]
            if isinstance(request, wire.Choose):
                self._runtime.after(self._links.settings.peer_timeout_s, entity.route.end_trials)
            self.catch_up()
            if not isinstance(request, wire.Choose | wire.Borrow | wire.Reserve | wire.MatchPrefix):
                return self._requests.answer(link, request)
        if isinstance(request, wire.Choose):
            return entity.route.answer(request, entity.channel.check_peer)
        if isinstance(request, wire.Borrow):
            return self._requests.lender.lend(entity, link, request)
        return self._requests.ask_store(entity, link, request)

    def catch_up(self) -> None:
        """A small pull ends as it says `consumed`. Hear that before anything that may follow it."""
        for link in list(self._fetchers):
            if link.unconsumed and link.heartbeat is not None:
                link.heartbeat.hear()
            if not link.unconsumed:
                del self._fetchers[link]

    def refused(self, error: KVLinkError) -> None:
        self._links.observer.count(error)

    def rested(self, entity: Entity) -> None:
        self._link_of[entity].rested(entity)

    def destroyed(self, entity: Entity) -> None:
        if (error := entity.error) is not None:
            self._links.observer.count(error)
            bug = type(error) is KVLinkError
            level = logging.ERROR if bug else logging.DEBUG
            name = entity.channel.name
            self._runtime.log.log(level, "serving %s: %s", name, error, exc_info=bug and error)
        self.strangers.pop(entity, None)
        if link := self._link_of.pop(entity, None):
            link.destroyed(entity)

    def tick(self) -> None:
        for entity in list(self.strangers):
            self._entities.stop_if_late(entity, self._runtime.now())
        self.catch_up()

    def close(self, error: KVLinkError) -> None:
        self._closed = error
        for entity in list(self.strangers):
            entity.stop(error)
        for link in list(self._links.inbound.values()):
            link.close(error, bye=False)
