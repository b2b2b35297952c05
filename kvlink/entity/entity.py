"""A link entity: one connection, which does only what its state allows."""

import contextlib
import math
from typing import TypeVar

from kvlink import errors, fsm
from kvlink.entity.context import Context
from kvlink.errors import InvalidRequestError, KVLinkError, LinkError
from kvlink.fsm import Event, State
from kvlink.runtime.channel import Channel, encoded
from kvlink.wire import peer as protocol
from kvlink.wire.peer import Message, Refusal

M = TypeVar("M", bound=Message)

UNREADABLE = "Unreadable"  # the one kind of refusal after which the server hangs up
_REFUSAL_BYTES = 1 << 14


class Entity:
    __slots__ = ("channel", "context", "deadline", "id", "owned", "state", "table")

    def __init__(self, context: Context, channel: Channel, table: dict["Entity", None]) -> None:
        self.context, self.channel, self.id = context, channel, context.new_id()
        self.state = State.Init
        self.owned = True  # by a thread, which alone may step or close it
        self.deadline = math.inf  # of what it is serving
        self.table = table
        table[self] = None

    def step(self, event: Event) -> None:
        fsm.step(self, event)

    def require(self, state: State) -> None:
        if self.state is not state:
            raise RuntimeError(f"entity {self.id} is in {self.state.name}, not {state.name}")

    def send(self, message: Message) -> None:
        self.require(State.Send)
        self.channel.send(encoded(message, self.context.settings.max_message_bytes))

    def receive_any(self) -> Message:
        self.require(State.Receive)
        return protocol.decode(self.channel.receive(self.context.settings.max_message_bytes))

    def receive(self, kind: type[M]) -> M:
        """The next message. A refusal ends the exchange, and leaves the entity Idle."""
        message = self.receive_any()
        if isinstance(message, kind):
            return message
        if isinstance(message, Refusal):
            if message.kind == UNREADABLE:  # not Idle, so it never goes back to the pool
                raise InvalidRequestError(errors.printable(message.text))
            self.step(Event.done)
            raise errors.from_peer(message.kind, message.text)
        raise unexpected(self.channel, message, kind)

    def parting_refusal(self) -> InvalidRequestError | None:
        """After a send broke: a server that cannot read a header says why before it hangs up."""
        if self.state is State.Send:
            with contextlib.suppress(KVLinkError):
                last = protocol.decode(self.channel.receive(_REFUSAL_BYTES, skip=False))
                if isinstance(last, Refusal) and last.kind == UNREADABLE:
                    return InvalidRequestError(errors.printable(last.text))
        return None

    def ask(self, request: Message, kind: type[M]) -> M:
        self.step(Event.request)
        self.send(request)
        self.step(Event.wait)
        reply = self.receive(kind)
        self.step(Event.done)
        return reply

    def answer(self, event: Event, reply: Message) -> None:
        self.step(event)
        try:
            self.send(reply)
        except InvalidRequestError as error:  # too long, so none of it was sent
            with self.context.lock:
                self.context.count(error)
            self.send(Refusal.of(error))
        self.step(Event.done)

    @property
    def reusable(self) -> bool:
        return self.state is State.Idle and self.channel.error is None

    def stop(self, reason: KVLinkError) -> None:
        """Destroy it now, or have its owner do so."""
        if self.owned:
            self.channel.interrupt(reason)
        else:
            self.destroy()

    def destroy(self) -> None:
        if self.state is State.Destroy:
            return
        if self.state not in (State.Idle, State.Probe) or self.channel.error is not None:
            self.step(Event.fail)
        self.step(Event.close)
        del self.table[self]
        self.context.runtime.unwatch(self.channel)
        self.channel.close()


def unexpected(channel: Channel, message: Message, kind: type[Message]) -> LinkError:
    return LinkError(f"{channel.name} sent {type(message).__name__} in place of {kind.__name__}")
