"""A client's calls about links, and its questions to peers."""

from collections.abc import Sequence

from kvlink import address as addresses
from kvlink.errors import CancelledError, InvalidRequestError, KVLinkError, NotFoundError
from kvlink.link.base import Link
from kvlink.link.outbound import ChooseJob, Outbound
from kvlink.link.table import LinkTable
from kvlink.transfer.operation import Ask, Operation, OperationJob, RequestJob
from kvlink.transport import require_known
from kvlink.types import CheckResult, KeyInfo
from kvlink.types import Link as LinkValue
from kvlink.wire import control, peer


def require_peers(peers: Sequence[control.PeerRef]) -> None:
    named = [addresses.canonical(each.address) for each in peers]
    if not named:
        raise InvalidRequestError("no peers were given")
    if len(set(named)) < len(named):
        raise InvalidRequestError(f"a peer is named twice in {named!s:.300}")


class _Switch(OperationJob, ChooseJob):
    def __init__(self, making: "MakeLink", link: Outbound, transport: str) -> None:
        OperationJob.__init__(self, making, link)
        ChooseJob.__init__(self, link, transport)

    def done(self, reply: peer.Message, path: str) -> None:
        self.link.want(self._transport)
        self.operation.advance()


class MakeLink(Ask[LinkValue]):
    expects = peer.Pong

    def __init__(self, links: LinkTable, call: control.MakeLink) -> None:
        super().__init__(links, call.timeout_s, [control.PeerRef(call.address, True)], peer.Ping())
        self._address, self._transport = call.address, call.transport

    def begin(self) -> None:
        require_known(self._transport)
        self.use(link := self.link_table.to(self._address, on_demand=True))
        if self._transport in ("auto", link.wanted):
            self.advance()
        elif link.route is None:  # its next life will choose
            link.want(self._transport)
            self.advance()
        else:
            self.submit(_Switch(self, link, self._transport))

    def result(self, job: RequestJob, reply: peer.Pong) -> LinkValue:
        job.link.keep()
        who = reply.identity
        return LinkValue(job.link.address, who.name, who.role, job.route.transport)


class Check(Ask[CheckResult]):
    expects = peer.Pong

    def result(self, job: RequestJob, reply: peer.Pong) -> CheckResult:
        who, route = reply.identity, job.route
        return CheckResult(
            job.link.address, who.name, who.role, route.transport, route.why, job.seconds
        )


class Stat(Ask[KeyInfo]):
    expects = peer.Stated

    def result(self, job: RequestJob, reply: peer.Stated) -> KeyInfo:
        return reply.info


class Borrow(Ask[int]):
    expects = peer.Lent

    def result(self, job: RequestJob, reply: peer.Lent) -> int:
        return reply.cache_id


class Unlink(Operation[None]):
    """Ends our link to an address, or else the links that came from it."""

    what = "the unlink"

    def __init__(self, links: LinkTable, call: control.Unlink) -> None:
        super().__init__(links.runtime, call.timeout_s)
        self._link_table, self._call, self._ends = links, call, list[Link]()

    def begin(self) -> None:
        address = addresses.canonical(self._call.address)
        self._ends = self._link_table.at(address)
        if not self._ends:
            raise NotFoundError(f"there is no link with {address}")
        for link in self._ends:
            link.unlink()
            if self._call.force:
                link.cancel_all(CancelledError(f"the link with {address} was unlinked by force"))
            link.released.then(self.advance)

    def advance(self) -> None:
        if all(link.released.fired for link in self._ends):
            self.decide(None)

    def waiting_for(self) -> str:
        return "transfers still run, so the link stays; force cancels them"

    def finish(self, error: KVLinkError | None) -> None:
        for link in self._ends:
            link.stay()
