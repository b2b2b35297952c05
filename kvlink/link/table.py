"""A daemon's links: ours by the address that was given, and peers' by their session."""

from collections.abc import Iterator

from kvlink import address as addresses
from kvlink.entity.table import EntityTable
from kvlink.errors import BusyError, InvalidRequestError, LinkError
from kvlink.fsm.link import State
from kvlink.link.base import Link, Observer
from kvlink.link.heartbeat import BEATS
from kvlink.link.inbound import Inbound
from kvlink.link.outbound import Outbound
from kvlink.transport import Paths

_LINKS_AT_FULL_RATE = 400  # more links beat more slowly, which bounds an idle daemon's work


class LinkTable:
    def __init__(self, entities: EntityTable, paths: Paths, observer: Observer) -> None:
        self.entities, self.paths, self.observer = entities, paths, observer
        self.settings, self.runtime = entities.settings, entities.runtime
        self.outbound: dict[str, Outbound] = {}
        self.inbound: dict[bytes, Inbound] = {}
        self.leaving: set[Link] = set()  # which have gone, and still hold something

    def __iter__(self) -> Iterator[Link]:
        return iter([*self.outbound.values(), *self.inbound.values()])

    def require_room(self) -> None:
        if len(self.outbound) + len(self.inbound) >= (most := self.settings.max_links):
            raise BusyError(f"the daemon is at max_links ({most})")

    def to(self, address: str, *, on_demand: bool, standing: bool = False) -> Outbound:
        address = addresses.canonical(address)
        link = self.outbound.get(address)
        if link is None:
            if not on_demand:
                raise LinkError(f"the link to {address} has been unlinked: link it again")
            self.require_room()
            link = Outbound(self.entities, self.observer, self.paths, address, standing=standing)
            self.outbound[address] = link
            link.gone.then(lambda: self._remove(self.outbound.pop(address)))
        elif link.state is State.Unlinking:
            raise LinkError(f"the link to {address} is being unlinked")
        return link

    def add(self, session: bytes, link: Inbound) -> None:
        self.inbound[session] = link
        link.gone.then(lambda: self._remove(self.inbound.pop(session)))
        self.observer.link_up(link)

    def _remove(self, link: Link) -> None:
        self.leaving.add(link)
        link.released.then(lambda: self.leaving.remove(link))

    def at(self, address: str) -> list[Link]:
        """Our link to an address, or else the links that came from it."""
        if ours := self.outbound.get(address):
            return [ours]
        return [link for link in self.inbound.values() if _canonical(link.address) == address]

    def switch_role(self, role: str) -> None:
        self.entities.switch_role(role)
        for link in self:
            link.tell_role()

    def tick(self) -> None:
        runtime, links = self.runtime, list(self)
        crowd = max(1.0, len(links) / _LINKS_AT_FULL_RATE)
        interval_s = self.settings.peer_timeout_s / BEATS * crowd
        runtime.for_each(links, lambda link: link.tick(runtime.now(), interval_s))
        for entity in list(self.entities.working):
            self.entities.stop_if_late(entity, runtime.now())


def _canonical(address: str) -> str | None:
    try:
        return addresses.canonical(address)
    except InvalidRequestError:
        return None
