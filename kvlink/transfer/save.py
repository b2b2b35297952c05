"""A save: ask a store which chunks it lacks, and push our share of those."""

from collections.abc import Sequence

from msgspec.structs import replace

from kvlink.cache.key_table import Keys
from kvlink.cache.manager import CacheManager
from kvlink.errors import IncompatibleError, InvalidRequestError, KVLinkError, LinkError
from kvlink.link.table import LinkTable
from kvlink.runtime.channel import Channel
from kvlink.store.chunks import store_key
from kvlink.transfer.operation import OperationJob, Tell
from kvlink.transfer.push import Push
from kvlink.transport import Route
from kvlink.types import Region, TokenRange
from kvlink.wire import control
from kvlink.wire.peer import Message, Release, Reserve, Reserved


class Save(Push):
    kind = "save"

    def __init__(self, links: LinkTable, caches: CacheManager, keys: Keys, call: control.Save):
        regions = (call.region,)
        push = control.Push((call.store,), regions, regions, call.timeout_s, b"", call.gated)
        super().__init__(links, caches, keys, replace(push, traceparent=call.traceparent))
        self._prefix, self._key = call.prefix, store_key()
        self._lacking: Sequence[TokenRange] = ()

    def begin(self) -> None:
        self.ours = self.hold(self.call.sources)
        (region,), (store,), prefix = self.ours, self.call.peers, self._prefix
        if region.cache.tag != prefix.tag:
            raise IncompatibleError(
                f"tag differs: the cache has {region.cache.tag!r:.200}, "
                f"and the prefix {prefix.tag!r:.200}"
            )
        if region.extent.layers is not None:
            raise InvalidRequestError("a save takes every layer of its cache: name none")
        tokens = region.extent.tokens or region.extent.held_tokens
        if tokens[1] > prefix.length:
            raise InvalidRequestError(
                f"the region runs to token {tokens[1]}, but its prefix has only {prefix.length}: "
                "give the region's tokens"
            )
        region.check(tokens, written=False)
        self.use(link := self.link_table.to(store.address, on_demand=store.on_demand))
        self.account.peers = [link.address]
        link.require_room()
        layout, trace = region.cache.layout, self.account.traceparent
        self.submit(
            _ReserveJob(self, Reserve(self._key, prefix, layout, tokens, self.timeout_s, trace))
        )

    def reserved(self, reply: Reserved, asked: TokenRange) -> None:
        if not all(asked[0] <= start < stop <= asked[1] for start, stop in reply.lacking):
            raise LinkError(f"{self.links[0].address} asked for tokens that were not offered")
        self._lacking, (whole,) = reply.lacking, self.ours
        if not reply.lacking:
            self.complete()
            return
        self.ours = [whole._replace(extent=replace(whole.extent, tokens=t)) for t in reply.lacking]
        self.call = replace(self.call, targets=(Region(self._key),) * len(self.ours))
        self.connect(self.call.peers, self.call.targets, write=True)
        self.describe()

    def advance(self) -> None:
        if self.legs:
            super().advance()

    def complete(self) -> None:
        self.account.tokens = sum(stop - start for start, stop in self._lacking)
        super().complete()

    def finish(self, error: KVLinkError | None) -> None:
        super().finish(error)
        if error is not None and self.links and self.links[0].is_up():  # let others save them
            notice = Release(self._key)
            Tell.on(self.link_table, self.links[0], notice, self.settings.peer_timeout_s).start()


class _ReserveJob(OperationJob):
    operation: Save
    expects, priority = Reserved, "bulk"  # it may wait for the store's disk, and matches must not

    def __init__(self, save: Save, request: Reserve) -> None:
        super().__init__(save, save.links[0])
        self._request = request

    def request(self, route: Route, channel: Channel) -> Message:
        require_a_store(channel)
        return self._request

    def done(self, reply: Message, path: str) -> None:
        assert isinstance(reply, Reserved)
        self.operation.reserved(reply, self._request.tokens)


def require_a_store(channel: Channel) -> None:
    if channel.version < 2:
        raise IncompatibleError(f"{channel.name} runs a kvlink that has no store: upgrade it")
