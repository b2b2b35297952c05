"""What the entities of one daemon share."""

import itertools
from collections import Counter
from collections.abc import Callable

from kvlink.cache.keys import Keys
from kvlink.cache.manager import CacheManager
from kvlink.entity.admission import Admission
from kvlink.entity.observer import Observer
from kvlink.errors import KVLinkError
from kvlink.runtime import tls
from kvlink.runtime.base import Runtime
from kvlink.runtime.timers import Timer
from kvlink.settings import Settings
from kvlink.transport import Paths
from kvlink.wire.peer import Identity

Action = Callable[[], None]


class Context:
    def __init__(self, settings: Settings, runtime: Runtime, identity: Identity) -> None:
        self.settings, self.runtime, self.identity = settings, runtime, identity
        self.lock, self.now, self.timers = runtime.lock, runtime.now, runtime.timers
        self.tls = tls.load(settings)
        self.admission = Admission(identity.name)
        self.paths = Paths(settings, identity.address)
        self.caches = CacheManager(settings, runtime, self.paths.forget)
        self.keys = Keys(settings, runtime.timers)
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
