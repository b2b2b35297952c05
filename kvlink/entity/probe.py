"""Probe: bytes have come on an idle connection. The request's kind decides what follows."""

from kvlink.entity.entity import Entity
from kvlink.errors import InvalidRequestError
from kvlink.fsm.entity import Event


class UnreadableError(InvalidRequestError):
    """KV may follow a message that we cannot read, so its connection goes no further."""


def request(entity: Entity) -> Event:
    if not entity.channel.probe():
        return Event.close
    try:
        return entity.receive()
    except InvalidRequestError as error:
        entity.error = UnreadableError(*error.args)
        return Event.unreadable
