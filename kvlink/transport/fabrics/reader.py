"""The receiving end of a fabric: straight into the cache, or through a buffer where that pays."""

import functools
from collections.abc import Callable, Iterable

from kvlink.cache.memory import Memory
from kvlink.cache.runs import Runs
from kvlink.errors import InvalidRequestError
from kvlink.runtime.channel import Channel
from kvlink.runtime.syscalls import one_run
from kvlink.transport import offers
from kvlink.transport.base import CancelCheck, Reader
from kvlink.transport.copy.relay import LONG_RUN_BYTES, Buffer, Source, Wait, relay
from kvlink.transport.copy.staging import Staging
from kvlink.transport.fabrics.fabric import Fabric
from kvlink.transport.fabrics.windows import Cursor, windows
from kvlink.types import Ints
from kvlink.wire.peer import Offer

SHORTEST_RUN_BYTES = 1024  # each run is a request to the library: the socket wins below


class _Remote(Source):
    def __init__(self, fill: Callable[[Iterable[Ints]], None]) -> None:
        self._fill = fill

    def fill(self, buffer: Buffer) -> Wait:
        self._fill(one_run(buffer.ctypes.data, len(buffer)))
        return None


class FabricReader(Reader):
    def __init__(
        self, fabric: Fabric, staging: Staging, reaches: Callable[[Memory], bool], server: str
    ) -> None:
        self._fabric, self._staging, self._reaches = fabric, staging, reaches
        self._servers = {server}

    def read(
        self, offer: Offer | None, target: Runs, channel: Channel, check: CancelCheck
    ) -> bytes:
        if offer is None or (ticket := offer.ticket) is None:
            raise InvalidRequestError("the offer has no ticket for the fabric")
        self._servers.add(ticket.server)
        source, memory = offers.offered_runs(offer, target), target.memory
        whole = one_run(source.bases.item(0), source.nbytes)
        theirs = Cursor(iter(whole) if offer.packed else source.vectors())

        def fill(memory: Memory, vectors: Iterable[Ints]) -> None:
            for window in windows(theirs, Cursor(iter(vectors))):
                self._fabric.read(ticket, window, memory, check)

        if memory.on_host and not offer.packed:
            straight = target.mean_run >= min(SHORTEST_RUN_BYTES, source.mean_run)
        else:
            straight = target.mean_merged_run >= LONG_RUN_BYTES
        if straight and self._reaches(memory):
            fill(memory, target.vectors())
            return b""
        with self._staging.slot("receive", check) as slot:
            if (lane := slot.lanes.get(memory.device)) and self._reaches(lane.memory):
                end, step = lane.end(target, write=True), len(lane.scratch)
                for nbytes in (min(step, left) for left in range(target.nbytes, 0, -step)):
                    fill(lane.memory, one_run(lane.address, nbytes))
                    end.cross_now(nbytes)
            else:
                self._reaches(slot.memory)  # if not, the read says why
                remote = _Remote(functools.partial(fill, slot.memory))
                relay(remote, slot.end(target, write=True), target.nbytes, slot.buffer, check)
        return b""

    def close(self) -> None:
        for server in self._servers:
            self._fabric.forget(server)
