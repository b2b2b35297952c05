"""A client's calls about links."""

import functools
from collections.abc import Callable, Sequence

from kvlink import address as addresses
from kvlink.daemon.core import Core
from kvlink.entity import choice
from kvlink.entity.entity import Entity
from kvlink.entity.guest import Guest
from kvlink.entity.link import Link
from kvlink.entity.operation import Ask, FindLinks, Operation
from kvlink.entity.peer import Peer
from kvlink.errors import CancelledError, InvalidRequestError, KVLinkError, LinkError, NotFoundError
from kvlink.transport import require_known
from kvlink.types import CheckResult
from kvlink.types import Link as LinkValue
from kvlink.wire import control as calls
from kvlink.wire.peer import Borrow, Lent, Ping, Pong


def resolve(core: Core, peers: Sequence[calls.PeerRef]) -> FindLinks:
    named = [addresses.canonical(peer.address) for peer in peers]
    if not named:
        raise InvalidRequestError("no peers were given")
    if len(set(named)) < len(named):
        raise InvalidRequestError(f"a peer is named twice in {named!s:.300}")

    def find(operation: Operation) -> None:
        for peer in peers:
            operation.use(core.links.get(peer.address, on_demand=peer.on_demand))

    return find


def link(core: Core, ask: Ask, call: calls.MakeLink) -> None:
    require_known(call.transport)
    made = core.links.get(call.address, on_demand=True, transport=call.transport)
    wanted = call.transport
    switch = wanted not in ("auto", made.wanted)
    if switch and made.peer is None:
        made.wanted = wanted

    def talk(entity: Entity, peer: Peer) -> LinkValue:
        if switch:
            choice.choose(entity, peer, wanted)
        identity = entity.ask(Ping(), Pong).identity
        return LinkValue(made.address, identity.name, identity.role, peer.transport)

    def linked(value: LinkValue) -> LinkValue:
        made.kept, made.wanted = True, wanted if switch else made.wanted
        return value

    ask.use(made)
    ask.each(talk, linked)


def check(core: Core, ask: Ask, call: calls.Check) -> None:
    def talk(entity: Entity, peer: Peer) -> CheckResult:
        started = core.context.now()
        identity = entity.ask(Ping(), Pong).identity
        seconds = core.context.now() - started
        return CheckResult(
            peer.address, identity.name, identity.role, peer.transport, peer.why, seconds
        )

    resolve(core, [call.peer])(ask)
    ask.each(talk, lambda result: result)


def borrow(core: Core, ask: Ask, call: calls.Borrow) -> None:
    resolve(core, [call.peer])(ask)
    ask.each(lambda entity, _: entity.ask(Borrow(call.layout), Lent), lambda lent: lent.cache_id)


class Unlinking(Operation):
    """Ends our link to an address, or else the links that came from it."""

    what = "the unlink"
    _waits: Sequence[tuple[Link | Guest, Callable[[], None]]] = ()

    def begin(self, core: Core, call: calls.Unlink) -> None:
        address = addresses.canonical(call.address)
        ours = core.links.by_address.get(address)
        ends: list[Link | Guest] = [ours] if ours else [*core.guests_at(address)]
        if not ends:
            raise NotFoundError(f"there is no link with {address}")
        self._left, self._address = set(ends), address
        self._waits = [(end, functools.partial(self._drop, end)) for end in ends]
        forced = CancelledError(f"the link with {address} was unlinked by force")
        for end, drop in self._waits:
            end.on_unused.append(drop)
            if isinstance(end, Guest):
                if call.force:
                    end.peer.lose(forced, bye=True)
                end.settle()
                continue
            for user in list(end.users) if call.force else ():
                user.fail(forced)
            end.settle()

    def _drop(self, end: Link | Guest) -> None:
        gone = LinkError(f"the link with {self._address} has been unlinked")
        if isinstance(end, Guest):
            end.peer.lose(gone, bye=True)
        else:
            end.close(gone, bye=True)
        self._left.remove(end)
        if not self._left:
            self.succeed(None)

    def waiting_for(self) -> str:
        return "transfers still run, so the link stays; force cancels them"

    def finish(self, error: KVLinkError | None) -> None:
        for end, drop in self._waits:
            if drop in end.on_unused:
                end.on_unused.remove(drop)
