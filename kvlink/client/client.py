"""The client: everything an engine asks of kvlink."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from kvlink import settings
from kvlink.cache import layout as layouts
from kvlink.cache.memory import Memory, fits
from kvlink.cache.memory.host import Mapped, Segment
from kvlink.client import arguments
from kvlink.client.arguments import DAEMON_S, Named, Peer, Peers, Regions
from kvlink.client.cache import Cache, Facts
from kvlink.client.controls import Controls
from kvlink.client.handle import Handle
from kvlink.client.home import Home
from kvlink.client.readiness import DeviceEvent, Readiness
from kvlink.client.transfers import Lease, Transfer
from kvlink.errors import CapacityError, InvalidRequestError, KVLinkError
from kvlink.types import MAX_LAYERS, CheckResult, KeyInfo, Link, Shard, at_most, whole_number
from kvlink.wire import control as calls
from kvlink.wire.peer import Layout

if TYPE_CHECKING:
    import torch

    from kvlink.client.tensors import Entry

L = TypeVar("L", Lease, Transfer)

_ALLOCATE_S = 600.0


def start(
    listen: str = "127.0.0.1:0",
    *,
    secret: str | None = None,
    control: str | None = None,
    **options: Any,
) -> "Client":
    """Run a daemon on threads in this process. `options` are the daemon's other settings."""
    from kvlink.client.embedded import Embedded

    given = {"listen": listen, "secret": secret, "control": control and os.fspath(control)}
    return Client(Embedded(settings.parse(given | options)))


def connect(control: str, *, timeout_s: float = 5, secret: str | None = None) -> "Client":
    """Attach to a running daemon. A `tcp://` control socket needs its `secret`."""
    from kvlink.client.standalone import Standalone

    return Client(Standalone(control, arguments.seconds("timeout_s", timeout_s), secret))


class Client(Controls):
    """Made by `kvlink.start` or `kvlink.connect`. Any thread may call it."""

    def __init__(self, home: Home) -> None:
        self._home, self._readiness = home, Readiness()
        self._known: dict[int, Facts] = {}

    @property
    def address(self) -> str:
        """The "host:port" that peers link to."""
        return self._home.address

    def status(self) -> dict[str, Any]:
        """Plain data, as `kvlink status --json` prints it."""
        report: calls.Report = self._home.wait(calls.Status(), 5)
        return report.data

    def close(self) -> None:
        """Stop this client's transfers and free its caches; an embedded daemon stops too."""
        self._home.close()
        self._known.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def allocate(
        self,
        layers: int,
        shape: Sequence[int],
        dtype: "torch.dtype",
        *,
        axes: str = "block *",
        block_size: int | None = None,
        shard: Shard | None = None,
        tag: str = "",
        device: "str | torch.device" = "cpu",
    ) -> Cache:
        """A zeroed tensor of `shape` for each layer, in memory that the daemon owns."""
        from kvlink.cache.memory import device as devices
        from kvlink.client import tensors

        if (count := whole_number("layers", layers, 1)) > MAX_LAYERS:
            raise InvalidRequestError(f"a cache has up to {MAX_LAYERS} layers, not {count}")
        form = tensors.dense_form(shape, dtype)
        if form.strides and form.strides[0] * form.shape[0] >= 1 << 62:
            raise CapacityError(f"cannot allocate tensors of shape {form.shape}")
        layout = layouts.describe([form], count, axes, block_size, shard)
        if not self._home.shares_memory:
            raise InvalidRequestError(
                "this client is not on its daemon's host, so it maps no cache"
            )
        device = devices.resolve(device)
        call = calls.Allocate(layout, arguments.text("tag", tag), device, not self._home.embedded)
        allocated: calls.Allocated = self._home.wait(call, _ALLOCATE_S)
        cache = Cache(self._home, allocated.cache_id, [], tag, self._known)
        try:
            whole: Mapped | torch.Tensor
            if allocated.exported is not None:
                whole = devices.attach(allocated.exported, device)
            elif device != "cpu":
                whole = devices.adopt(allocated.memory.allocation.whole)
            else:
                whole = _mapping(allocated.memory)
            cache.tensors = tensors.over(whole, layout, dtype)
        except BaseException:
            cache.free()
            raise
        self._known[cache.id] = Facts(layout, device, whole)
        return cache

    def register(
        self,
        tensors: "Iterable[Entry]",
        *,
        axes: str | Sequence[str] = "block *",
        block_size: int | None = None,
        shard: Shard | None = None,
        tag: str = "",
    ) -> Cache:
        """A cache over existing tensors: for each layer a tensor, or a tuple of them."""
        from kvlink.client.tensors import survey

        if not isinstance(tensors, Iterable) or hasattr(tensors, "shape"):
            raise InvalidRequestError("tensors must be a list with one entry a layer")
        entries = at_most("tensors", tensors, MAX_LAYERS)
        forms, memory = survey(entries)
        layout = layouts.describe(forms, len(entries), axes, block_size, shard)
        call = self._registration(layout, arguments.text("tag", tag), memory)
        allocated: calls.Allocated = self._home.wait(call, DAEMON_S)
        self._known[allocated.cache_id] = Facts(layout, memory.device, None)
        return Cache(self._home, allocated.cache_id, entries, tag, self._known)

    def _registration(self, layout: Layout, tag: str, memory: Memory) -> calls.Call:
        for id, facts in list(self._known.items()):
            if facts.device == memory.device and (extent := facts.extent()):
                offsets = memory.bases - extent[0]
                if fits(layout, offsets, extent[1]):
                    return calls.Alias(layout, tag, id, offsets.tobytes())
        if not self._home.embedded:
            raise InvalidRequestError(
                "a standalone daemon cannot reach this process's memory: register views of a "
                "cache from allocate(), or embed the daemon with kvlink.start()"
            )
        return calls.Register(layout, tag, memory)

    def link(self, address: str, *, transport: str = "auto", timeout_s: float = 10) -> Link:
        """Link to a peer, and keep it linked. Again, it changes only a transport that is named."""
        timeout_s = arguments.seconds("timeout_s", timeout_s)
        peer, transport = arguments.peer(address), arguments.text("transport", transport)
        link: Link = self._home.wait(calls.MakeLink(peer.address, transport, timeout_s), timeout_s)
        return link

    def check(self, peer: Peer, *, timeout_s: float = 5) -> CheckResult:
        """One round trip to the peer's daemon."""
        timeout_s = arguments.seconds("timeout_s", timeout_s)
        result: CheckResult = self._home.wait(
            calls.Check(arguments.peer(peer), timeout_s), timeout_s
        )
        return result

    def unlink(self, peer: Peer, *, force: bool = False, timeout_s: float = 60) -> None:
        """Wait for the link's transfers, or with `force` cancel them, and then end it."""
        timeout_s = arguments.seconds("timeout_s", timeout_s)
        self._home.wait(
            calls.Unlink(arguments.peer(peer).address, bool(force), timeout_s), timeout_s
        )

    def stat(self, key: str, peer: Peer | None = None, *, timeout_s: float = 5) -> KeyInfo:
        """What a key holds, at a peer or here."""
        timeout_s = arguments.seconds("timeout_s", timeout_s)
        at = None if peer is None else arguments.peer(peer)
        info: KeyInfo = self._home.wait(calls.Stat(_key(key), at, timeout_s), timeout_s)
        return info

    def publish(
        self,
        key: str,
        region: Regions,
        *,
        ttl_s: float = 30,
        keep: bool = False,
        meta: bytes = b"",
        ready: DeviceEvent | None = None,
        layered: bool = False,
        traceparent: str | None = None,
    ) -> Lease:
        """Let peers pull `region` by `key`. Leave its blocks alone until the lease ends.

        `keep` makes a prefix, which pulls never consume. With `layered`, each layer is read only
        after `lease.layer_ready`.
        """
        places, ttl_s = arguments.places(region), arguments.seconds("ttl_s", ttl_s)
        meta = arguments.data("meta", meta)
        trace = arguments.traceparent(traceparent)
        return self._begin(
            Lease(self._home, self._readiness),
            lambda gated: calls.Publish(_key(key), places, ttl_s, bool(keep), meta, gated, trace),
            places,
            ready=ready,
            layered=layered,
        )

    def pull(
        self,
        peers: Peers,
        source: Named,
        into: Regions,
        *,
        timeout_s: float = 30,
        consume: bool = True,
        traceparent: str | None = None,
    ) -> Transfer:
        """Fill `into` from one peer, or from all ranks of a group."""
        refs, timeout_s = arguments.peers(peers), arguments.seconds("timeout_s", timeout_s)
        targets = arguments.places(into)
        sources = arguments.places(source, len(targets))
        trace = arguments.traceparent(traceparent)
        return self._begin(
            Transfer(self._home, self._readiness),
            lambda gated: calls.Pull(
                refs, sources, targets, timeout_s, bool(consume), gated, trace
            ),
            targets,
        )

    def push(
        self,
        peers: Peers,
        region: Regions,
        to: Named,
        *,
        timeout_s: float = 30,
        meta: bytes = b"",
        ready: DeviceEvent | None = None,
        layered: bool = False,
        traceparent: str | None = None,
    ) -> Transfer:
        """Send each peer its share of `region`. It succeeds when they say that it has landed."""
        refs, timeout_s = arguments.peers(peers), arguments.seconds("timeout_s", timeout_s)
        sources, meta = arguments.places(region), arguments.data("meta", meta)
        targets = arguments.places(to, len(sources))
        trace = arguments.traceparent(traceparent)
        return self._begin(
            Transfer(self._home, self._readiness),
            lambda gated: calls.Push(refs, sources, targets, timeout_s, meta, gated, trace),
            sources,
            ready=ready,
            layered=layered,
        )

    def expect(
        self, key: str, region: Regions, *, timeout_s: float = 30, traceparent: str | None = None
    ) -> Transfer:
        """The receiver's side of pushes to `key`. It ends when they cover `region`."""
        places, timeout_s = arguments.places(region), arguments.seconds("timeout_s", timeout_s)
        trace = arguments.traceparent(traceparent)
        return self._begin(
            Transfer(self._home, self._readiness),
            lambda gated: calls.Expect(_key(key), places, timeout_s, gated, trace),
            places,
        )

    def copy(
        self,
        region: Regions,
        into: Regions,
        *,
        timeout_s: float = 30,
        traceparent: str | None = None,
    ) -> Transfer:
        """Copy between this daemon's caches."""
        sources, targets = arguments.places(region), arguments.places(into)
        timeout_s = arguments.seconds("timeout_s", timeout_s)
        trace = arguments.traceparent(traceparent)
        return self._begin(
            Transfer(self._home, self._readiness),
            lambda gated: calls.Copy(sources, targets, timeout_s, gated, trace),
            targets,
            also=sources,
        )

    def renew(self, key: str, peers: Peers | None = None, *, timeout_s: float = 10) -> Handle[None]:
        """Start a key's time again, here or at `peers`."""
        return self._about(calls.Renew, key, peers, timeout_s)

    def release(
        self, key: str, peers: Peers | None = None, *, timeout_s: float = 10
    ) -> Handle[None]:
        """End a key, here or at `peers`. One that has already ended is no error."""
        return self._about(calls.Release, key, peers, timeout_s)

    def _emit(self, kind: Any, **fields: Any) -> None:
        """Give the daemon's subscribers a pool event of plain data. It never waits or fails."""
        with contextlib.suppress(KVLinkError):
            self._home.tell(calls.Emit(kind, fields))

    def _about(
        self,
        kind: type[calls.Renew | calls.Release],
        key: str,
        peers: Peers | None,
        timeout_s: float,
    ) -> Handle[None]:
        refs = None if peers is None else arguments.peers(peers)
        call = kind(_key(key), refs, arguments.seconds("timeout_s", timeout_s))
        return self._home.submit(self._home.new_id(), call, Handle[None]())

    def _begin(
        self,
        handle: L,
        make: Callable[[bool], calls.Call],
        ours: calls.Places,
        *,
        also: calls.Places = (),
        ready: DeviceEvent | None = None,
        layered: bool = False,
    ) -> L:
        """Submit a call that is gated until the engine's devices are done with our regions."""
        for place in ours + also:
            facts = self._known.get(place.target)  # type: ignore[arg-type]
            if facts and facts.device != "cpu" and facts.device not in handle._devices:
                handle._devices += (facts.device,)
            handle._regions.append((place, facts))
        del handle._regions[len(ours) :]
        handle._layered = bool(layered)
        marked = () if layered else handle._devices
        events = self._readiness.events(marked, ready) if marked or ready is not None else []
        call = make(bool(layered or events))
        if isinstance(handle, Lease):
            self._home.acknowledged(handle._id, call, handle, DAEMON_S)
        else:
            self._home.submit(handle._id, call, handle)
        if layered:
            handle._before = events
        elif events:
            handle._open(None, events)
        return handle


def _key(key: str) -> str:
    return arguments.text("the key", key)


def _mapping(shared: Any) -> Mapped:
    if isinstance(shared, Memory):
        assert isinstance(shared.allocation, Segment)
        return shared.allocation.mapped
    if shared is None:
        raise CapacityError("cannot receive the cache's memory: this process is out of descriptors")
    with shared:
        mapped = Mapped(shared.fileno(), os.fstat(shared.fileno()).st_size, writable=True)
    mapped.populate(writable=True)
    return mapped
