"""Send: the work of each of its steps. Each returns the message that it sent, as an event."""

from kvlink.entity.entity import UNREADABLE, Entity, Serving
from kvlink.entity.probe import UnreadableError
from kvlink.errors import InvalidRequestError, KVLinkError, typed
from kvlink.fsm.entity import Event
from kvlink.wire.peer import Confirm, Data, Landed, Refusal


def request(entity: Entity) -> Event:
    assert entity.job is not None
    return entity.send(entity.job.request(entity.route, entity.channel))


def kv(entity: Entity) -> Event:
    """A header, and then either the bytes or nothing, where the header holds an offer."""
    job, route, channel = entity.job, entity.route, entity.channel
    assert job is not None
    try:
        first, *others = every = job.runs(None)
        entity.sending = sending = route.send(first, job.paths(route), channel)
    except Exception as error:
        entity.error = typed(error)
        return Event.refused
    entity.send(job.header(Data(sum(runs.nbytes for runs in every), sending.offer)))
    if sending.offer is not None:
        return Event.Offer
    entity.digest = sending.write(channel)
    for runs in others:
        close(entity, abandoned=False)
        entity.sending = route.send(runs, (), channel)
        entity.digest += entity.sending.write(channel)
    close(entity, abandoned=False)
    return Event.Data


def close(entity: Entity, *, abandoned: bool) -> None:
    sending, entity.sending = entity.sending, None
    if sending is not None:
        sending.close(abandoned=abandoned)


def confirm(entity: Entity) -> Event:
    return entity.send(Confirm(entity.digest))


def landed(entity: Entity) -> Event:
    return entity.send(Landed(entity.path))


def reply(entity: Entity) -> Event:
    assert isinstance(entity, Serving)
    try:
        answer = entity.owner.answer(entity, entity.message)
    except KVLinkError as error:
        entity.error = typed(error)
        return Event.refused
    try:
        entity.send(answer)
    except InvalidRequestError as error:  # too long, so none of it was sent
        entity.error = typed(error)
        return Event.refused
    return Event.Reply


def refusal(entity: Entity) -> Event:
    assert entity.error is not None
    if isinstance(entity.error, UnreadableError):
        entity.send(Refusal(UNREADABLE, str(entity.error)))
        raise entity.error
    return entity.send(Refusal.of(entity.error))
