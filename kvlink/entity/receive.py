"""Receive: the work of each of its steps. Each returns the message that came, or a fact."""

from collections.abc import Sequence

from kvlink.cache.runs import Runs
from kvlink.entity import send
from kvlink.entity.entity import Entity, Serving
from kvlink.errors import LinkError, NoBuffersError, typed
from kvlink.fsm.entity import Event
from kvlink.transport import CancelCheck
from kvlink.wire.peer import Landed


def reply(entity: Entity) -> Event:
    job, event = entity.job, entity.receive()
    assert job is not None
    if isinstance(entity.message, job.expects):
        job.examine(entity.message, entity.route)
    if isinstance(entity.message, Landed):
        entity.path = entity.message.path
    return event


def header(entity: Entity) -> Event:
    assert entity.job is not None
    entity.job.runs(None)  # it keeps them; meanwhile the peer works out its own
    return entity.receive()


def kv(entity: Entity) -> Event:
    """Land the KV whose header has just come."""
    assert entity.job is not None
    try:
        every = entity.job.runs(entity.message)
    except Exception as error:
        entity.error = typed(error)
        return Event.refused
    try:
        if isinstance(entity, Serving):
            entity.channel.check_peer()  # a push that was given up must not go on landing
            with entity.channel.landing():
                return _land(entity, every, entity.channel.check_peer)
        return _land(entity, every, entity.channel.check)
    except NoBuffersError as error:
        if entity.path:  # an earlier region has landed
            raise
        entity.error = typed(error)
        return Event.refused


def _land(entity: Entity, every: Sequence[Runs], check: CancelCheck) -> Event:
    data, channel = entity.data, entity.channel
    if data.nbytes != (planned := sum(runs.nbytes for runs in every)):
        raise LinkError(f"{channel.name} sent {data.nbytes} bytes in place of {planned}")
    for runs in every:
        entity.path, digest = entity.route.receive(data.offer, runs, channel, check)
        entity.digest += digest
    return Event.received if data.offer is None else Event.copied


def landed(entity: Entity) -> Event:
    """The receiver says that it has read the offered memory, or will not."""
    event = entity.receive()
    send.close(entity, abandoned=event not in (Event.Landed, Event.Refusal))
    return event


def refused_kv(entity: Entity) -> Event:
    """Read past it, so that the connection can serve again."""
    entity.channel.skip(entity.data.nbytes)
    return entity.receive()
