"""The client: everything an engine asks of kvlink."""

import contextlib
import io
import itertools
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from kvlink import settings
from kvlink.cache import layout as layouts
from kvlink.cache.memory import Memory, fits
from kvlink.cache.memory.host import Mapped, Segment
from kvlink.client import arguments
from kvlink.client.arguments import Named, Peers, Regions
from kvlink.client.cache import Cache, CacheInfo
from kvlink.client.connection import BULK_S, DAEMON_S, Connection, open_connection
from kvlink.client.handle import Handle
from kvlink.client.readiness import DeviceEvent, Readiness
from kvlink.client.transfers import Lease, Transfer
from kvlink.errors import CapacityError, InvalidRequestError, KVLinkError
from kvlink.types import (
    MAX_LAYERS,
    CheckResult,
    KeyInfo,
    Link,
    Match,
    Prefix,
    Region,
    Shard,
    at_most,
    whole_number,
)
from kvlink.wire import control
from kvlink.wire.peer import Layout, MatchPrefix

if TYPE_CHECKING:
    import torch

    from kvlink.client.tensors import Entry

_MAX_KEYS = 1 << 20
_DRAIN_S = 1e9  # for the default grace period, which only the daemon knows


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
    parsed = settings.parse(given | options)
    if parsed.devices:  # here, since the daemon's threads do not have the caller's current device
        from kvlink.cache.memory.device import resolve

        parsed = replace(parsed, devices=",".join(map(resolve, settings.listed(parsed.devices))))
    return Client(open_connection(lambda: Embedded(parsed)))


def connect(control: str, *, timeout_s: float = 5, secret: str | None = None) -> "Client":
    """Attach to a running daemon. A `tcp://` control socket needs its `secret`."""
    from kvlink.client.standalone import Standalone

    timeout_s = arguments.seconds("timeout_s", timeout_s)
    return Client(open_connection(lambda: Standalone(control, timeout_s, secret)))


class Client:
    """Made by `kvlink.start` or `kvlink.connect`. Any thread may call it."""

    def __init__(self, daemon: Connection) -> None:
        self._daemon, self._readiness = daemon, Readiness()
        self._caches: dict[int, CacheInfo] = {}
        self._allocated: set[int] = set()  # the ids among them that others may be views of

    @property
    def address(self) -> str:
        """The "host:port" that peers link to."""
        return self._daemon.address

    def status(self) -> dict[str, Any]:
        """Plain data, as `kvlink status --json` prints it."""
        return self._daemon.call(control.Status(), 5).data

    def close(self) -> None:
        """Stop this client's transfers and free its caches; an embedded daemon stops too."""
        self._readiness.look_once_more()  # a key outlives its client only if it is ready
        self._daemon.close()
        self._caches.clear()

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
        if not self._daemon.shares_memory:
            raise InvalidRequestError(
                "this client is not on its daemon's host, so it maps no cache"
            )
        device, export = devices.resolve(device), not self._daemon.embedded
        uuid = devices.accelerator(device).uuid if export and device != "cpu" else ""
        call = control.Allocate(layout, arguments.tag(tag), device, export, uuid)
        allocated = self._daemon.call(call, BULK_S)
        try:
            whole: Mapped | torch.Tensor
            if allocated.exported is not None:
                whole = devices.attach(allocated.exported, device)
            elif device != "cpu":
                whole = devices.adopt(allocated.memory.whole)
            else:
                whole = _mapping(allocated.memory)
            entries = tensors.over(whole, layout, dtype)
        except BaseException:
            self._daemon.start(control.Free(allocated.cache_id))
            raise
        cache = Cache(self._daemon, allocated.cache_id, entries, tag, self._caches)
        self._caches[cache.id] = info = CacheInfo(layout, device, whole)
        self._allocated.add(cache.id)
        weakref.finalize(info, self._allocated.discard, cache.id)
        return cache

    def register(
        self,
        tensors: "Iterable[Entry] | Mapping[Any, Entry]",
        *,
        axes: str | Sequence[str] = "block *",
        block_size: int | None = None,
        shard: Shard | None = None,
        tag: str = "",
    ) -> Cache:
        """A cache over existing tensors: for each layer a tensor, or a tuple of them.

        The layers come as a list, as a dict, or as one tensor whose first axis they are.
        """
        from kvlink.client.tensors import entries_of, survey

        entries = entries_of(tensors)
        forms, memory, kept = survey(entries)
        if isinstance(axes, tuple | list) and len(axes) == len(kept):
            axes = list(itertools.compress(axes, kept))
        layout = layouts.describe(forms, len(entries), axes, block_size, shard)
        call = self._registration(layout, arguments.tag(tag), memory)
        allocated = self._daemon.call(call, BULK_S)
        self._caches[allocated.cache_id] = CacheInfo(layout, memory.device, None)
        return Cache(self._daemon, allocated.cache_id, entries, tag, self._caches)

    def _registration(
        self, layout: Layout, tag: str, memory: Memory
    ) -> control.Call[control.Allocated]:
        for id in sorted(self._allocated, reverse=True):
            info = self._caches.get(id)
            if info and info.device == memory.device and (whole := info.address_range()):
                offsets = memory.bases - whole[0]
                if fits(layout, offsets, whole[1]):
                    return control.Alias(layout, tag, id, offsets.tobytes())
        if not self._daemon.embedded:
            raise InvalidRequestError(
                "a standalone daemon cannot reach this process's memory: register views of a "
                "cache from allocate(), or embed the daemon with kvlink.start()"
            )
        return control.Register(layout, tag, memory)

    def link(self, address: str, *, transport: str = "auto", timeout_s: float = 10) -> Link:
        """Link to a peer, and keep it linked. Again, it changes only a transport that is named."""
        timeout_s = arguments.seconds("timeout_s", timeout_s)
        peer, transport = arguments.peer(address), arguments.text("transport", transport)
        return self._daemon.call(control.MakeLink(peer.address, transport, timeout_s), timeout_s)

    def check(self, peer: Link | str, *, timeout_s: float = 5) -> CheckResult:
        """One round trip to the peer's daemon."""
        timeout_s = arguments.seconds("timeout_s", timeout_s)
        return self._daemon.call(control.Check(arguments.peer(peer), timeout_s), timeout_s)

    def unlink(self, peer: Link | str, *, force: bool = False, timeout_s: float = 60) -> None:
        """Wait for the link's transfers, or with `force` cancel them, and then end it."""
        timeout_s = arguments.seconds("timeout_s", timeout_s)
        self._daemon.call(
            control.Unlink(arguments.peer(peer).address, bool(force), timeout_s), timeout_s
        )

    def stat(self, key: str, peer: Link | str | None = None, *, timeout_s: float = 5) -> KeyInfo:
        """What a key holds, at a peer or here."""
        timeout_s = arguments.seconds("timeout_s", timeout_s)
        at = None if peer is None else arguments.peer(peer)
        return self._daemon.call(control.Stat(_key(key), at, timeout_s), timeout_s)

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
        regions, ttl_s = arguments.regions(region), arguments.seconds("ttl_s", ttl_s)
        meta = arguments.data("meta", meta)
        trace = arguments.traceparent(traceparent)
        lease = Lease(
            self._daemon, self._readiness, self._caches, regions, ready=ready, layered=layered
        )
        call = control.Publish(_key(key), regions, ttl_s, bool(keep), meta, lease._gated, trace)
        return lease._start(call)

    def pull(
        self,
        peers: Peers,
        source: Named,
        into: Regions,
        *,
        timeout_s: float = 30,
        consume: bool = True,
        wait: bool = False,
        traceparent: str | None = None,
    ) -> Transfer:
        """Fill `into` from one peer, or from all ranks of a group.

        With `wait`, a key that is not published yet is waited for, within `timeout_s`.
        """
        refs, timeout_s = arguments.peers(peers), arguments.seconds("timeout_s", timeout_s)
        targets = arguments.regions(into)
        sources = arguments.regions(source, len(targets))
        trace = arguments.traceparent(traceparent)
        pull = self._transfer(targets)
        call = control.Pull(
            refs, sources, targets, timeout_s, bool(consume), pull._gated, trace, bool(wait)
        )
        return pull._start(call)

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
        part_of: str | None = None,
        traceparent: str | None = None,
    ) -> Transfer:
        """Send each peer its share of `region`. It succeeds when they say that it has landed.

        While this daemon has the key `part_of`, a pause or a drain does not refuse the push.
        """
        refs, timeout_s = arguments.peers(peers), arguments.seconds("timeout_s", timeout_s)
        sources, meta = arguments.regions(region), arguments.data("meta", meta)
        targets = arguments.regions(to, len(sources))
        trace = arguments.traceparent(traceparent)
        whole = None if part_of is None else arguments.text("part_of", part_of)
        push = self._transfer(sources, ready=ready, layered=layered)
        return push._start(
            control.Push(refs, sources, targets, timeout_s, meta, push._gated, trace, whole)
        )

    def expect(
        self, key: str, region: Regions, *, timeout_s: float = 30, traceparent: str | None = None
    ) -> Transfer:
        """The receiver's side of pushes to `key`. It ends when they cover `region`."""
        regions, timeout_s = arguments.regions(region), arguments.seconds("timeout_s", timeout_s)
        trace = arguments.traceparent(traceparent)
        expect = self._transfer(regions)
        return expect._start(control.Expect(_key(key), regions, timeout_s, expect._gated, trace))

    def copy(
        self,
        region: Regions,
        into: Regions,
        *,
        timeout_s: float = 30,
        traceparent: str | None = None,
    ) -> Transfer:
        """Copy between this daemon's caches."""
        sources, targets = arguments.regions(region), arguments.regions(into)
        timeout_s = arguments.seconds("timeout_s", timeout_s)
        trace = arguments.traceparent(traceparent)
        copy = self._transfer(targets, also=sources)
        return copy._start(control.Copy(sources, targets, timeout_s, copy._gated, trace))

    def save(
        self,
        store: Link | str,
        prefix: Prefix,
        region: Region,
        *,
        timeout_s: float = 30,
        ready: DeviceEvent | None = None,
        traceparent: str | None = None,
    ) -> Transfer:
        """Give a store this rank's share of the whole chunks in `region` that it lacks."""
        at, timeout_s = arguments.peer(store), arguments.seconds("timeout_s", timeout_s)
        named, trace = arguments.prefix(prefix), arguments.traceparent(traceparent)
        if not isinstance(region, Region):
            raise InvalidRequestError(f"a save takes one kvlink.Region, not {region!r:.80}")
        save = self._transfer((region,), ready=ready)
        return save._start(control.Save(at, named, region, timeout_s, save._gated, trace))

    def match(
        self,
        stores: Peers,
        prefix: Prefix,
        *,
        ttl_s: float = 30,
        timeout_s: float = 1,
        window: int | None = None,
        traceparent: str | None = None,
    ) -> Handle[Match]:
        """Lease the longest start of `prefix` that a store has. A store that fails is a miss."""
        request = MatchPrefix(
            arguments.prefix(prefix),
            None if window is None else whole_number("window", window, 1),
            arguments.seconds("ttl_s", ttl_s),
            arguments.traceparent(traceparent),
        )
        timeout_s = arguments.seconds("timeout_s", timeout_s)
        return self._daemon.start(control.Match(arguments.peers(stores), request, timeout_s))

    def clear_store(self, tag: str | None = None, *, all: bool = False) -> int:
        """Have this daemon's store forget a tag, or with `all` everything. Returns the chunks."""
        if (tag is None) != bool(all):
            raise InvalidRequestError("clear_store takes either a tag or all=True")
        call = control.ClearStore(BULK_S, None if tag is None else arguments.tag(tag))
        return int(self._daemon.call(call, BULK_S).data["chunks"])

    def renew(self, key: str, peers: Peers | None = None, *, timeout_s: float = 10) -> Handle[None]:
        """Start a key's time again, here or at `peers`."""
        return self._about(control.Renew, key, peers, timeout_s)

    def release(
        self, key: str, peers: Peers | None = None, *, timeout_s: float = 10
    ) -> Handle[None]:
        """End a key, here or at `peers`. One that has already ended is no error."""
        return self._about(control.Release, key, peers, timeout_s)

    def pause(self) -> None:
        """Refuse new keys and transfers, ours and peers', with BusyError. Running ones go on."""
        self._daemon.call(control.Pause(DAEMON_S, True))

    def resume(self) -> None:
        """Take new work again."""
        self._daemon.call(control.Pause(DAEMON_S, False))

    def abort(
        self, keys: str | Iterable[str] | None = None, *, all: bool = False
    ) -> dict[str, list[str]]:
        """End keys and their transfers, or with `all` every key and transfer, and wait for that.

        Returns the keys as {"aborted": [...], "not_found": [...]}.
        """
        if (keys is None) != bool(all):
            raise InvalidRequestError("abort takes either keys or all=True")
        names = None
        if keys is not None:
            several = isinstance(keys, Iterable) and not isinstance(keys, str | bytes)
            given = at_most("keys", keys, _MAX_KEYS) if several else [keys]
            names = tuple(arguments.text("a key", key) for key in given)  # type: ignore[arg-type]
        return self._daemon.call(control.Abort(BULK_S, names), BULK_S).data

    def drain(self, grace_s: float | None = None) -> dict[str, list[str]]:
        """Take no new work, and wait until every key and transfer has ended. `serve` then exits.

        What outlasts `grace_s`, by default the setting `drain_grace_s`, is aborted. Returns those
        keys as {"aborted": [...]}.
        """
        if grace_s is not None:
            grace_s = 0.0 if grace_s == 0 else arguments.seconds("grace_s", grace_s)
        wait_s = _DRAIN_S if grace_s is None else min(_DRAIN_S, grace_s + DAEMON_S)
        return self._daemon.call(control.Drain(wait_s, grace_s), wait_s).data

    def switch_role(self, role: str) -> None:
        """Show peers another role: "prefill", "decode" or "mixed". Links and keys stay."""
        self._daemon.call(control.SwitchRole(DAEMON_S, arguments.text("role", role)))

    def _emit(self, kind: Any, **fields: Any) -> None:
        """Give the daemon's subscribers a pool event of plain data. It never waits or fails."""
        with contextlib.suppress(KVLinkError):
            self._daemon.tell(control.Emit(kind, fields))

    def _about(
        self,
        kind: type[control.Renew | control.Release],
        key: str,
        peers: Peers | None,
        timeout_s: float,
    ) -> Handle[None]:
        refs = None if peers is None else arguments.peers(peers)
        call = kind(_key(key), refs, arguments.seconds("timeout_s", timeout_s))
        return self._daemon.start(call)

    def _transfer(
        self, ours: control.Regions, *, also: control.Regions = (),
        ready: DeviceEvent | None = None, layered: bool = False,
    ) -> Transfer:  # fmt: skip
        daemon, readiness, caches = self._daemon, self._readiness, self._caches
        return Transfer(daemon, readiness, caches, ours, also=also, ready=ready, layered=layered)


def _key(key: str) -> str:
    return arguments.text("the key", key)


def _mapping(shared: Segment | io.FileIO | None) -> Mapped:
    if isinstance(shared, Segment):
        return shared.mapped
    if shared is None:
        raise CapacityError("cannot receive the cache's memory: this process is out of descriptors")
    with shared:
        mapped = Mapped(shared.fileno(), os.fstat(shared.fileno()).st_size, writable=True)
    mapped.populate(writable=True)
    return mapped
