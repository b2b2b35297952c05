"""Error: wait until nothing that the entity set going can touch its job's memory any more."""

import contextlib

from kvlink.entity import send
from kvlink.entity.entity import UNREADABLE, Entity
from kvlink.errors import InvalidRequestError, KVLinkError, LinkError, printable
from kvlink.fsm.entity import Event
from kvlink.wire import peer as wire

_REFUSAL_BYTES = 1 << 14


def stop(entity: Entity) -> Event:
    send.close(entity, abandoned=True)
    if entity.job is None or not entity.job.pushes:
        return Event.stopped
    last = entity.history[-1]
    if isinstance(entity.error, LinkError) and last.source.startswith("Send"):
        with contextlib.suppress(KVLinkError):  # a server says why it cannot read a header
            parting = wire.decode(entity.channel.receive(_REFUSAL_BYTES, skip=False))
            if isinstance(parting, wire.Refusal) and parting.kind == UNREADABLE:
                entity.error = InvalidRequestError(printable(parting.text))
    if entity.channel.error is not None:
        entity.channel.await_close()  # the receiver hangs up once it has stopped writing
    return Event.stopped
