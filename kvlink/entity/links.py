"""The table of links that we made, by the address that was given."""

from kvlink import address as addresses
from kvlink.entity.context import Context
from kvlink.entity.link import Link
from kvlink.errors import BusyError, LinkError


def require_room(context: Context) -> None:
    if context.link_count >= context.settings.max_links:
        raise BusyError(f"the daemon is at max_links ({context.settings.max_links})")


class Links:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.by_address: dict[str, Link] = {}

    def get(self, address: str, *, on_demand: bool, transport: str = "auto") -> Link:
        address = addresses.canonical(address)
        link = self.by_address.get(address)
        if link is None:
            if not on_demand:
                raise LinkError(f"the link to {address} has been unlinked: link it again")
            require_room(self._context)
            link = self.by_address[address] = Link(self._context, address, transport, self._remove)
            self._context.link_count += 1
        elif link.on_unused:
            raise LinkError(f"the link to {address} is being unlinked")
        return link

    def _remove(self, link: Link) -> None:
        del self.by_address[link.address]
        self._context.link_count -= 1
