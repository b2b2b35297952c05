"""How KV crosses an entity. A pull and a push differ only in which end asked.

Over the socket:    Data, the bytes, Confirm.
Read by the taker:  Data with an offer; Landed comes back; Confirm.
"""

from collections.abc import Callable

from kvlink.cache.runs import Runs
from kvlink.entity.entity import Entity
from kvlink.entity.peer import Peer
from kvlink.errors import LinkError
from kvlink.fsm import Event, State
from kvlink.transport import Check
from kvlink.wire.peer import Confirm, Data, Landed, Message


class DamagedError(LinkError):
    """The whole stripe has been read, so the sender can be told."""


def give(
    entity: Entity,
    peer: Peer,
    runs: Runs,
    paths: tuple[str, ...],
    header: Callable[[Data], Message],
) -> Confirm:
    """From Send to Send, where the caller sends the result. The blocks are not read after this."""
    entity.require(State.Send)
    sending, abandoned = peer.route.send(runs, paths, entity.channel), True
    try:
        entity.send(header(Data(runs.nbytes, sending.offer)))
        digest = sending.write(entity.channel)
        if sending.offer is not None:
            entity.step(Event.data)
            entity.receive(Landed)
            entity.step(Event.confirm)
        abandoned = False
    finally:
        sending.close(abandoned=abandoned and entity.state is not State.Idle)
    return Confirm(digest)


def take(entity: Entity, peer: Peer, runs: Runs, data: Data, check: Check) -> str:
    """From Receive to Receive, with the bytes landed and confirmed. Returns their path."""
    entity.require(State.Receive)
    channel = entity.channel
    if data.nbytes != runs.nbytes:
        raise LinkError(f"{channel.name} sent {data.nbytes} bytes in place of {runs.nbytes}")
    path, digest = peer.route.receive(data.offer, runs, channel, check)
    if data.offer is not None:
        entity.step(Event.landed)
        entity.send(Landed(path))
        entity.step(Event.wait)
    if entity.receive(Confirm).digest != digest:
        raise DamagedError(f"KV from {channel.name} was damaged on the way: it fails its checksum")
    return path
