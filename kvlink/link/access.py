"""A peer's use of our blocks for one exchange, under a hold that can be revoked."""

from collections.abc import Sequence

from msgspec.structs import replace

from kvlink.cache import plan as plans
from kvlink.cache.holds import Held
from kvlink.cache.keys import Expect, Key
from kvlink.cache.overlaps import require_apart
from kvlink.cache.progress import Account
from kvlink.cache.region import LocalRegion, by_id
from kvlink.cache.runs import Runs
from kvlink.entity.entity import Entity
from kvlink.entity.job import Job
from kvlink.errors import InvalidRequestError, KVLinkError, typed
from kvlink.link.inbound import Inbound, Served
from kvlink.link.requests import Requests, description
from kvlink.transport import Route
from kvlink.wire import peer as wire

_ASKER_FIRST_S = 0.5  # we outwait the asker's deadline, so that its own error names the cause

Slices = Sequence[tuple[LocalRegion, wire.Slice]]


class Grants:
    """Decides whether a peer's request can hold the blocks that it names."""

    def __init__(self, requests: Requests) -> None:
        self._requests, self.caches, self.keys = requests, requests.caches, requests.keys

    def fetch(self, entity: Entity, link: Inbound, request: wire.Fetch) -> Job | None:
        """None if the KV is large or not ready, or anything is wrong: a description will say."""
        asked, name = request.describe, request.describe.regions[0]._target
        if not isinstance(name, str) or asked.write:
            return None
        if not len(asked.regions) == len(asked.tags) == len(request.into):
            return None
        try:
            key, regions = self._requests.look_up(name, asked)
            moves = [
                (region, move)
                for region, into in zip(regions, request.into, strict=True)
                for move in plans.gather((region.extent,), into).moves
            ]
            described, nbytes = description(key, regions), sum(move.nbytes for _, move in moves)
            if described.ready is not None or not 0 < nbytes <= request.max_bytes:
                return None
            account = Account("served_pull", link.runtime.now(), name, asked.traceparent)
            served = self._begin(entity, link, request.transfer, account, asked.timeout_s, nbytes)
        except KVLinkError:
            return None
        if request.consume is not None:
            link.unconsumed[served.id] = replace(request.consume, key=name, serial=key.serial)
        slices = [(region, move.src) for region, move in moves]
        return _Fetch(entity, link, served, key, slices, described)

    def stripe(self, entity: Entity, link: Inbound, request: wire.Read | wire.Write) -> Job:
        stripe, writes, now = request.stripe, isinstance(request, wire.Write), link.runtime.now()
        key = name if isinstance(name := stripe.region._target, str) else None
        account = Account("served_push" if writes else "served_pull", now, key, stripe.traceparent)
        served = self._begin(
            entity, link, stripe.transfer, account, stripe.timeout_s, stripe.total_bytes
        )
        try:
            held, region = self._find(served, stripe, writes)
            region.cache.require_tag(stripe.tag)
        except Exception as error:
            link.fail(served, typed(error))
            raise
        if isinstance(request, wire.Write):
            return _Write(entity, link, served, held, region, request, self)
        return _Read(entity, link, served, held, [(region, stripe.slice)], request.paths)

    def _begin(
        self, entity: Entity, link: Inbound, id: int, account: Account, left_s: float, nbytes: int
    ) -> Served:
        entity.deadline = account.started + left_s + _ASKER_FIRST_S
        return link.serve(entity, Served(id, account, account.started + left_s, nbytes))

    def _find(self, served: Served, stripe: wire.Stripe, writes: bool) -> tuple[Held, LocalRegion]:
        if isinstance(name := stripe.region._target, int):
            if not served.caches:  # a transfer by id begins with its first stripe
                self._requests.admission.require_open()
            region = by_id(self.caches, stripe.region)
            return region.cache, region
        key = (self.keys.expect if writes else self.keys.lease)(name, stripe.serial)
        region, ready = self.keys.region(key, stripe.index, stripe.region), key.gate.layers
        if ready is not None and not ready.issuperset(stripe.slice.layers):
            raise InvalidRequestError(f"key {name!r} has layers that are not ready")
        return key, region


class _Access(Job):
    def __init__(self, entity: Entity, link: Inbound, served: Served, held: Held, slices: Slices):
        self._link, self._served, self._slices, self._nbytes = link, served, slices, 0
        self._hold = held.hold(entity.channel.interrupt)
        served.stripes += 1
        served.caches.update(region.cache.id for region, _ in slices)
        if isinstance(held, Key):
            served.account.key_traceparent = held.account.traceparent

    def runs(self, header: wire.Message | None) -> Sequence[Runs]:
        written = isinstance(header, wire.Write)
        found = [region.admit(slice, written=written) for region, slice in self._slices]
        self._nbytes = sum(runs.nbytes for runs in found)
        return found

    def succeeded(self, reply: wire.Message, path: str) -> None:
        self._served.stripes -= 1
        self._link.moved(self._served, self._nbytes)
        self._hold.drop()

    def failed(self, error: KVLinkError, *, broken: bool) -> None:
        self._served.stripes -= 1
        self._hold.drop()  # first, or the expect's end would cut off our refusal
        self._link.fail(self._served, error)


class _Read(_Access):
    def __init__(
        self, entity: Entity, link: Inbound, served: Served, held: Held, slices: Slices,
        paths: Sequence[str],
    ) -> None:  # fmt: skip
        super().__init__(entity, link, served, held, slices)
        self._paths = paths

    def paths(self, route: Route) -> Sequence[str]:
        return self._paths


class _Fetch(_Access):
    def __init__(
        self, entity: Entity, link: Inbound, served: Served, held: Held, slices: Slices,
        described: wire.Described,
    ) -> None:  # fmt: skip
        super().__init__(entity, link, served, held, slices)
        self._described = described

    def header(self, data: wire.Data) -> wire.Message:
        return wire.Fetched(self._described, data)


class _Write(_Access):
    def __init__(
        self, entity: Entity, link: Inbound, served: Served, held: Held, region: LocalRegion,
        request: wire.Write, grants: Grants,
    ) -> None:  # fmt: skip
        super().__init__(entity, link, served, held, [(region, request.stripe.slice)])
        self._request, self._grants = request, grants
        self._expect = held if isinstance(held, Expect) else None

    def runs(self, header: wire.Message | None) -> Sequence[Runs]:
        found, pushed = super().runs(header), self._request.data.nbytes
        if pushed != self._nbytes:
            raise InvalidRequestError(
                f"sizes differ: {pushed} bytes pushed, {self._nbytes} planned"
            )
        with self._link.runtime.lock:
            self._claim()
        return found

    def _claim(self) -> None:
        """Its first stripe shows a push's whole share, which is checked before any of it lands."""
        request, stripe, served = self._request, self._request.stripe, self._served
        own = wire.Claim(None, stripe.index, stripe.slice)
        share = () if served.admitted else request.share or (own,)
        if self._expect is not None:
            self._grants.keys.check_meta(request.meta)
            self._expect.claim(stripe.index, stripe.slice, request.tokens, share)
            self._expect.account.change(self._link.runtime.now(), moving=1)
            served.expect = self._expect
        elif len(share) > 1:  # only we can tell if two of our caches alias each other
            caches = self._grants.caches
            uses = [(c.index, by_id(caches, c.region or stripe.region), c.slice) for c in share]
            for _, region, slice in uses:
                region.admit(slice, written=True)
            require_apart(uses)
        served.admitted = True

    def succeeded(self, reply: wire.Message, path: str) -> None:
        if (expect := self._expect) is not None and expect.outcome is None:
            account = expect.account
            account.meta = self._request.meta or account.meta
            account.transport = self._served.account.transport
            account.landed(self._nbytes, path)
            account.change(self._link.runtime.now(), moving=-1)
            expect.coverage.land(self._request.stripe.slice)
            self._grants.keys.changed(expect)
        super().succeeded(reply, path)
