"""Choosing a link's transport. `local` is never assumed: each end proves what it can read."""

from kvlink.entity.entity import Entity
from kvlink.entity.peer import Peer
from kvlink.errors import IncompatibleError, InvalidRequestError
from kvlink.protocol import Choose, Chosen
from kvlink.transport.local import PeerMemory, Shown

TRANSPORTS = ("auto", "tcp", "local")
_ONE_WAY = "pushes use the socket: the peer may not read our memory"


def require_known(transport: str) -> None:
    if transport not in TRANSPORTS:
        raise InvalidRequestError(
            f"unknown transport {transport!r:.80}: use one of {', '.join(TRANSPORTS)}"
        )


def choose(entity: Entity, peer: Peer, wanted: str) -> None:
    """The asker's side."""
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
    memory = PeerMemory(card, peer.session, "asker") if card else None
    ours = memory.ways if memory else ()
    shown = [Shown(peer.session, "server")] if card else []
    chosen = Chosen(shown[0].card if shown else None, ours)
    with context.lock:
        context.after(context.settings.peer_timeout_s, shown.clear)
        _settle(peer, memory, ours, (), memory.why if memory else "tcp was asked for")
    return chosen


def _settle(
    peer: Peer, memory: PeerMemory | None, ours: tuple[str, ...], its: tuple[str, ...], why: str
) -> None:
    if ours and peer.error is None:
        peer.memory = peer.memory or memory  # running transfers may still use it after a switch
    peer.our_ways, peer.its_ways, peer.why = ours, its, why
    peer.transport = "local" if ours or its else "tcp"
