"""A match: ask some stores at once, keep the longest answer, and release the others."""

from kvlink.errors import DeadlineError, KVLinkError
from kvlink.link.outbound import Outbound
from kvlink.link.table import LinkTable
from kvlink.runtime.channel import Channel
from kvlink.transfer.operation import Operation, OperationJob, Phase, Tell
from kvlink.transfer.save import require_a_store
from kvlink.transport import Route
from kvlink.types import Match
from kvlink.wire import control
from kvlink.wire.peer import Matched, Message, Release


class Matching(Operation[Match]):
    """A store that fails or is late is a miss, and counts as an error of this daemon."""

    what = "the match"

    def __init__(self, links: LinkTable, call: control.Match) -> None:
        super().__init__(links.runtime, call.timeout_s)
        self.link_table, self.call = links, call
        self._found: dict[Outbound, Matched] = {}
        self._errors: dict[str, str] = {}
        self._first: Outbound | None = None

    def begin(self) -> None:
        for store in self.call.stores:
            try:
                self.use(link := self.link_table.to(store.address, on_demand=store.on_demand))
                if store is self.call.stores[0]:
                    self._first = link
                link.require_room()
                self.submit(_MatchJob(self, link))
            except KVLinkError as error:
                self.missed(store.address, error)
        self.advance()

    def found(self, link: Outbound, reply: Matched) -> None:
        self._found[link] = reply

    def missed(self, address: str, error: KVLinkError) -> None:
        self.link_table.observer.count(error)
        self._errors[address] = type(error).__name__

    def advance(self) -> None:
        if not self.jobs:
            self.decide(self._best())

    def _best(self) -> Match:
        """Of equals, the store that was named first."""
        found = self._found
        known = found[self._first].chunk_tokens if self._first in found else 0, self._errors
        hits = [link for link in self.links if link in found and found[link].tokens]
        if not hits:
            return Match(0, None, None, *known)
        link = max(hits, key=lambda link: found[link].tokens)
        return Match(found[link].tokens, link.address, found[link].key, *known)

    def fail(self, error: KVLinkError) -> None:
        if isinstance(error, DeadlineError) and self.phase is Phase.running:
            for job in self.jobs:
                self.missed(job.link.address, error)
            self.decide(self._best())
        super().fail(error)

    def finish(self, error: KVLinkError | None) -> None:
        kept = self.outcome.key if isinstance(self.outcome, Match) else None
        for link, reply in self._found.items():
            if reply.tokens and reply.key != kept and link.is_up():
                Tell.on(self.link_table, link, Release(reply.key), self.call.request.ttl_s).start()


class _MatchJob(OperationJob):
    operation: Matching
    expects = Matched

    def request(self, route: Route, channel: Channel) -> Message:
        require_a_store(channel)
        return self.operation.call.request

    def succeeded(self, reply: Message, path: str) -> None:
        assert isinstance(reply, Matched)
        self.operation.found(self.link, reply)
        super().succeeded(reply, path)

    def done(self, reply: Message, path: str) -> None:
        self.operation.advance()

    def failed(self, error: KVLinkError, *, broken: bool) -> None:
        self._leave()
        if self.operation.phase is Phase.running:
            self.operation.missed(self.link.address, error)
            self.operation.advance()
