"""Choosing a link's transport. Only `tcp` is assumed: each end proves what it can read."""

from kvlink.entity.entity import Entity
from kvlink.entity.peer import Peer
from kvlink.wire.peer import Choose, Chosen


def choose(entity: Entity, peer: Peer, wanted: str) -> None:
    chosen = entity.ask(peer.route.propose(wanted, entity.channel.check_peer), Chosen)
    peer.route.conclude(wanted, chosen, peer.address)


def answer(entity: Entity, peer: Peer, request: Choose) -> Chosen:
    with entity.context.lock:
        entity.context.after(entity.context.settings.peer_timeout_s, peer.route.end_trials)
    return peer.route.answer(request, entity.channel.check_peer)
