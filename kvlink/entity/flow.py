"""How KV crosses an entity. A pull and a push differ only in which end asked.

Over the socket:    Data, the bytes, Confirm.
Read by the taker:  Data with an offer; Landed comes back; Confirm.
"""

import functools
from collections.abc import Callable

from kvlink.cache.manager import Cache, Side
from kvlink.cache.walk import Walk
from kvlink.entity.context import Context
from kvlink.entity.entity import Entity
from kvlink.entity.peer import Peer
from kvlink.errors import KVLinkError, LinkError
from kvlink.fsm import Event, State
from kvlink.protocol import Confirm, Cut, Data, Landed, Message, Offer, Ticket
from kvlink.transport import local, tcp
from kvlink.transport.fabrics import fabric as fabrics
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
    fabric = entity.context.fabrics.opened.get(ways[0]) if ways else None
    if fabric is not None and _suits_a_fabric(side, walk):
        _unpin_when_freed(entity.context, side.cache)
        layout, table, bases = side.cache.layout, side.window.table, source.memory.bases
        with fabric.offering(source.memory) as ticket:
            offered = Offer(layout, cut, table.tobytes(), bases.tobytes(), None, ticket)
            try:
                return _await_reader(entity, header(Data(walk.nbytes, offered)))
            except KVLinkError as error:
                if entity.state is not State.Idle:
                    raise
                refusal = error  # so no read was left running
        raise refusal
    offer = local.offer(source, side.cache.layout, side.window.table, cut, ways) if ways else None
    message = header(Data(walk.nbytes, offer))
    if offer is None:
        staging = entity.context.staging
        return Confirm(tcp.send(entity.channel, source, staging, lambda: entity.send(message)))
    return _await_reader(entity, message)


def _await_reader(entity: Entity, message: Message) -> Confirm:
    entity.send(message)
    entity.step(Event.data)
    entity.receive(Landed)
    entity.step(Event.confirm)
    return Confirm()


def _suits_a_fabric(side: Side, walk: Walk) -> bool:
    short = walk.mean_run < fabrics.SHORTEST_RUN_BYTES
    return not short and len(side.window.table) <= local.MAX_OFFERED_BLOCKS


def _unpin_when_freed(context: Context, cache: Cache) -> None:
    """Deregistering blocks, so it runs off the lock, under a last hold."""
    if cache.unpin is None:
        cache.unpin = functools.partial(_unpin, context, cache)


def _unpin(context: Context, cache: Cache) -> None:
    hold = cache.hold(lambda _: None)

    def work() -> None:
        try:
            context.fabrics.unpin(cache.memory)
        finally:
            with context.lock:
                hold.drop()

    context.runtime.spawn(work)


def _read_fabric(
    peer: Peer, side: Side, target: Span, offer: Offer, ticket: Ticket, check: Check
) -> str:
    if ticket.fabric not in peer.fabrics:
        raise LinkError(f"{peer.address} offered memory over a fabric that was not agreed")
    peer.fabrics[ticket.fabric].add(ticket.server)
    _unpin_when_freed(peer.context, side.cache)
    source = local.offered_walk(offer, 0, target.walk)
    fabric = peer.context.fabrics.opened[ticket.fabric]
    fabric.read(ticket, source, target, peer.context.staging, check)
    return ticket.fabric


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
    else:
        if data.offer.ticket is not None:
            path = _read_fabric(peer, side, target, data.offer, data.offer.ticket, check)
        elif memory is not None:
            path = memory.read(data.offer, target, staging, check)
        else:
            raise channel.error or LinkError(f"{channel.name} offered memory that we cannot read")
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
