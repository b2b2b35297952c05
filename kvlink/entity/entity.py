"""A link entity: one connection, with the guards and entry actions that its table names."""

import math
from collections import deque
from typing import ClassVar, Protocol

from kvlink import errors
from kvlink.entity.job import Job
from kvlink.errors import InvalidRequestError, KVLinkError, LinkError, typed
from kvlink.fsm.entity import ASKER, AT_REST, SERVER, Event, State
from kvlink.fsm.machine import Row, Table
from kvlink.runtime.base import Runtime
from kvlink.runtime.channel import Channel, too_long
from kvlink.transport import Route, Sending
from kvlink.wire import peer as wire

UNREADABLE = "Unreadable"  # the one kind of refusal after which the server hangs up

_EVENTS: dict[type[wire.Message], Event] = {
    **dict.fromkeys(wire.Request.__args__, Event.Request),
    **{getattr(wire, name): Event(name) for name in ("Fetch", "Read", "Write", "Fetched", "Data")},
    **{getattr(wire, name): Event(name) for name in ("Refusal", "Landed", "Confirm")},
}


def event_of(message: wire.Message) -> Event:
    return _EVENTS.get(type(message), Event.Reply)


class Owner(Protocol):
    """The link's side of an entity. It is called under the lock."""

    def rested(self, entity: "Entity") -> None:
        """It is Idle, and fit for more."""

    def destroyed(self, entity: "Entity") -> None: ...


class Service(Owner, Protocol):
    """What `link/server.py` does for serving entities. Only `answer` runs off the lock."""

    def admit(self, entity: "Entity", hello: wire.Hello) -> Route: ...

    def job_for(self, entity: "Entity", request: wire.Message) -> Job | None: ...

    def answer(self, entity: "Entity", request: wire.Message) -> wire.Message: ...

    def refused(self, error: KVLinkError) -> None: ...


class Entity:
    machine: ClassVar[Table]
    owner: Owner
    message: wire.Message  # the last that came
    identity: wire.Identity  # the peer's, from the handshake
    # An asker is made with these. A server learns them from the handshake too.
    route: Route  # of its link
    first: bool  # of its link's connections, which carries the heartbeat

    def __init__(
        self, id: int, runtime: Runtime, channel: Channel, state: State, max_bytes: int
    ) -> None:
        self.id, self.runtime, self.channel, self.state = id, runtime, channel, state
        self.max_bytes = max_bytes  # of a message
        self.history: deque[Row] = deque(maxlen=5)
        self.deadline = math.inf
        # Of the exchange that is under way:
        self.job: Job | None = None
        self.sending: Sending | None = None
        self.path, self.digest = "", b""
        self.error: KVLinkError | None = None

    def send(self, message: wire.Message) -> Event:
        body = wire.encode(message)
        if len(body) > self.max_bytes:
            raise too_long(len(body), self.max_bytes)
        self.channel.send(body)
        return event_of(message)

    def receive(self) -> Event:
        self.message = message = wire.decode(self.channel.receive(self.max_bytes))
        if isinstance(message, wire.Refusal):
            if message.kind == UNREADABLE:
                raise InvalidRequestError(errors.printable(message.text))
            self.error = errors.from_peer(message.kind, message.text)
        return event_of(message)

    @property
    def data(self) -> wire.Data:
        """Of the message that heads the KV that is coming."""
        message = self.message
        assert isinstance(message, wire.Data | wire.Write | wire.Fetched)
        return message if isinstance(message, wire.Data) else message.data

    def stop(self, reason: KVLinkError) -> None:
        """Destroy it now, or have the thread that drives it do so."""
        if self.state not in AT_REST:
            self.channel.interrupt(reason)
        elif self.state is not State.Destroy:
            self.machine.step(self, Event.close)

    # Guards

    def bytes_follow(self) -> bool:
        return self.data.offer is None

    def intact(self) -> bool:
        assert isinstance(self.message, wire.Confirm)
        if self.message.digest != self.digest:
            name = self.channel.name
            self.error = LinkError(f"KV from {name} was damaged on the way: it fails its checksum")
        return self.error is None

    # Entry actions

    def end_job(self) -> None:
        job, self.job = self.job, None
        if job is not None and self.error is None:
            job.succeeded(self.message, self.path)
        elif job is not None and self.error is not None:
            broken = self.state is State.Destroy or self.channel.error is not None
            job.failed(self.error, broken=broken)

    def rest(self) -> None:
        self.path, self.digest, self.error, self.deadline = "", b"", None, math.inf
        if self.channel.error is None:
            self.owner.rested(self)
        else:
            self.stop(self.channel.error)

    def destroy(self) -> None:
        self.runtime.unwatch(self.channel)
        self.channel.close()
        self.end_job()
        self.owner.destroyed(self)


class Asker(Entity):
    machine = ASKER

    def __init__(
        self, id: int, runtime: Runtime, channel: Channel, max_bytes: int, owner: Owner,
        route: Route, *, first: bool,
    ) -> None:  # fmt: skip
        super().__init__(id, runtime, channel, State.Init, max_bytes)
        self.owner, self.route, self.first = owner, route, first

    def welcomed(self, welcome: wire.Welcome) -> None:
        self.identity = welcome.identity

    def pushes(self) -> bool:
        return self.job is not None and self.job.pushes

    def expected(self) -> bool:
        return self.job is not None and isinstance(self.message, self.job.expects)

    def finish(self) -> None:
        self.runtime.finishing()
        self.end_job()
        self.rest()


class Serving(Entity):
    machine = SERVER
    owner: Service

    def __init__(
        self, id: int, runtime: Runtime, channel: Channel, max_bytes: int, owner: Service
    ) -> None:
        super().__init__(id, runtime, channel, State.Accepted, max_bytes)
        self.owner = owner

    def join(self, hello: wire.Hello) -> None:
        """The peer has proved itself, so it can be admitted to the link that it names."""
        with self.runtime.lock:
            self.identity, self.first = hello.identity, hello.first
            self.route = self.owner.admit(self, hello)

    def takes_job(self) -> bool:
        try:
            self.job = self.owner.job_for(self, self.message)
        except Exception as error:
            self.error = typed(error)
        return self.job is not None

    def refuse(self) -> None:
        assert self.error is not None
        self.owner.refused(self.error)
        self.end_job()
