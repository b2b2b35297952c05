"""What the entities of one daemon share."""

import itertools
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from kvlink.cache.keys import Keys
from kvlink.cache.manager import CacheManager
from kvlink.entity.admission import Admission
from kvlink.entity.observer import Observer
from kvlink.errors import KVLinkError
from kvlink.protocol import Identity
from kvlink.settings import Settings
from kvlink.timers import Timer, Timers
from kvlink.transport import tls
from kvlink.transport.channel import Channel
from kvlink.transport.fabrics import Fabrics
from kvlink.transport.staging import Staging

Action = Callable[[], None]


class Runtime(Protocol):
    """Time, threads and sockets. The daemon's are real, and a simulation's are not."""

    timers: Timers  # whose actions run under the lock

    @property
    def lock(self) -> AbstractContextManager[object]: ...

    def now(self) -> float: ...

    def soon(self, action: Action) -> None:
        """Run a short action on another thread."""

    def spawn(self, action: Action) -> None:
        """Run an action that may block."""

    def watch(self, channel: Channel, action: Action, *, readable: bool) -> None:
        """Spawn `action` once, when the peer hangs up or, with `readable`, sends something."""

    def unwatch(self, channel: Channel) -> None: ...

    def dial(self, address: str, timeout_s: float) -> Channel:
        """Blocks."""


class Context:
    def __init__(
        self, settings: Settings, runtime: Runtime, identity: Identity, first_cache_id: int
    ) -> None:
        self.settings, self.runtime, self.identity = settings, runtime, identity
        self.lock, self.now, self.timers = runtime.lock, runtime.now, runtime.timers
        self.tls = tls.load(settings)
        self.admission = Admission(identity.name)
        self.caches = CacheManager(settings, first_cache_id)
        self.keys = Keys(settings, runtime.timers)
        self.staging = Staging(settings.max_staging_bytes)
        self.fabrics = Fabrics(settings, identity.address)
        self.errors: Counter[str] = Counter()
        self.observer = Observer()
        self.new_id = itertools.count(1).__next__
        self.hurry: Action = lambda: None  # a transfer is starting
        self.link_count = 0  # in both directions
        self.lending = False  # a scratch cache, to a peer's bench

    def after(self, seconds: float, action: Action) -> Timer:
        return self.timers.at(self.now() + seconds, action)

    def count(self, error: KVLinkError) -> None:
        self.errors[type(error).__name__] += 1
