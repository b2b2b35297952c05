"""How KV crosses an entity. A pull and a push differ only in which end asked.

Over the socket:    Data, the bytes, Confirm.
Read by the taker:  Data with an offer; Landed comes back; Confirm.
"""

from collections.abc import Callable

from kvlink.cache.manager import Side
from kvlink.cache.walk import Walk
from kvlink.entity.entity import Entity
from kvlink.entity.peer import Peer
from kvlink.errors import LinkError
from kvlink.fsm import Event, State
from kvlink.protocol import Confirm, Cut, Data, Landed, Message
from kvlink.transport import local, tcp
from kvlink.transport.staging import Check, Span

_DAMAGED = "The whole stripe has been read."


def give(
    entity: Entity,
    side: Side,
    cut: Cut,
    walk: Walk,
    ways: tuple[str, ...],
    header: Callable[[Data], Message],
) -> Confirm:
    """From Send to Send, where the caller sends the result. The blocks are not read after this."""
    entity.require(State.Send)
    source = Span(side.cache.memory, walk)
    offer = local.offer(source, side.cache.layout, side.window.table, cut, ways) if ways else None
    message = header(Data(walk.nbytes, offer))
    if offer is None:
        staging = entity.context.staging
        return Confirm(tcp.send(entity.channel, source, staging, lambda: entity.send(message)))
    entity.send(message)
    entity.step(Event.data)
    entity.receive(Landed)
    entity.step(Event.confirm)
    return Confirm()


def take(entity: Entity, peer: Peer, side: Side, walk: Walk, data: Data, check: Check) -> str:
    """From Receive to Receive, with the bytes landed and confirmed. Returns their path."""
    entity.require(State.Receive)
    channel, staging, memory = entity.channel, entity.context.staging, peer.memory
    target = Span(side.cache.memory, walk)
    if data.nbytes != walk.nbytes:
        raise LinkError(f"{channel.name} sent {data.nbytes} bytes in place of {walk.nbytes}")
    digest = b""
    if data.offer is None:
        path = "socket"
        digest = tcp.receive(channel, target, staging)
    elif memory is None:
        raise channel.error or LinkError(f"{channel.name} offered memory that we cannot read")
    else:
        path = memory.read(data.offer, target, staging, check)
        entity.step(Event.landed)
        entity.send(Landed(path))
        entity.step(Event.wait)
    if entity.receive(Confirm).digest != digest:
        error = LinkError(f"KV from {channel.name} was damaged on the way: it fails its checksum")
        error.add_note(_DAMAGED)
        raise error
    return path


def damaged(error: Exception) -> bool:
    """Whether `take` failed only on the checksum, so that the sender can be told."""
    return _DAMAGED in getattr(error, "__notes__", ())
