"""Choosing a link's transport. Only `tcp` is assumed: each end proves what it can read."""

from kvlink.entity.entity import Entity
from kvlink.entity.peer import Peer
from kvlink.errors import IncompatibleError, InvalidRequestError
from kvlink.protocol import Choose, Chosen, Sample
from kvlink.settings import FABRICS
from kvlink.transport.fabrics.fabric import Fabric
from kvlink.transport.local import PeerMemory, Shown

TRANSPORTS = ("auto", "tcp", "local", *FABRICS)
_ONE_WAY = "pushes use the socket: the peer may not read our memory"


def require_known(transport: str) -> None:
    if transport not in TRANSPORTS:
        raise InvalidRequestError(
            f"unknown transport {transport!r:.80}: use one of {', '.join(TRANSPORTS)}"
        )


def choose(entity: Entity, peer: Peer, wanted: str) -> None:
    """The asker's side."""
    if wanted in FABRICS:
        fabric = entity.context.fabrics.open(wanted)
        _join(
            entity, peer, fabric, entity.ask(Choose(wanted, None, fabric.sample()), Chosen).sample
        )
        return
    shown = None if wanted == "tcp" else Shown(peer.session, "asker")
    chosen = entity.ask(Choose(wanted, shown.card if shown else None), Chosen)
    memory = PeerMemory(chosen.card, peer.session, "server") if chosen.card else None
    why = memory.why if memory else "tcp was asked for"
    ours = memory.ways if memory else ()
    if wanted == "local" and not (ours or chosen.ways):
        raise IncompatibleError(f"transport 'local' cannot reach {peer.address}: {why}")
    if bool(ours) != bool(chosen.ways):
        why = f"pulls use the socket: {why}" if chosen.ways else _ONE_WAY
    with entity.context.lock:
        _settle(peer, memory, ours, chosen.ways, why)


def answer(entity: Entity, peer: Peer, request: Choose) -> Chosen:
    """The server's side."""
    require_known(request.transport)
    context, card = entity.context, request.card
    if request.transport in FABRICS:
        fabric = context.fabrics.open_for_peer(request.transport)
        _join(entity, peer, fabric, request.sample)
        return Chosen(None, (fabric.name,), fabric.sample())
    memory = PeerMemory(card, peer.session, "asker") if card else None
    ours = memory.ways if memory else ()
    shown = [Shown(peer.session, "server")] if card else []
    chosen = Chosen(shown[0].card if shown else None, ours)
    with context.lock:
        context.after(context.settings.peer_timeout_s, shown.clear)
        _settle(peer, memory, ours, (), memory.why if memory else "tcp was asked for")
    return chosen


def _join(entity: Entity, peer: Peer, fabric: Fabric, sample: Sample | None) -> None:
    if sample is None:
        raise IncompatibleError(f"{peer.address} showed nothing to read over {fabric.name}")
    with entity.context.lock:
        servers = peer.fabrics.setdefault(fabric.name, set())
        servers.add(sample.ticket.server)
    fabric.try_out(sample, entity.channel.check_peer)
    with entity.context.lock:
        peer.our_ways = peer.its_ways = (fabric.name,)
        peer.transport, peer.why = fabric.name, ""


def _settle(
    peer: Peer, memory: PeerMemory | None, ours: tuple[str, ...], its: tuple[str, ...], why: str
) -> None:
    if ours and peer.error is None:
        peer.memory = peer.memory or memory  # running transfers may still use it after a switch
    peer.our_ways, peer.its_ways, peer.why = ours, its, why
    peer.transport = "local" if ours or its else "tcp"
