"""An engine on a real daemon core. It reuses a block the moment its handle ends."""

import itertools
from dataclasses import dataclass

import numpy as np

from kvlink.cache import layout as layouts
from kvlink.cache.memory.host import ArrayMemory
from kvlink.daemon.admin import Drain
from kvlink.daemon.core import Core, Ports
from kvlink.daemon.monitoring.monitor import Monitor
from kvlink.daemon.session import Session
from kvlink.entity.entity import Serving
from kvlink.errors import KVLinkError
from kvlink.settings import Settings
from kvlink.store.index import Index
from kvlink.transport import Paths
from kvlink.types import Region
from kvlink.wire import control as calls
from kvlink.wire.peer import Identity
from tests.simulation.machine import Machine

LAYERS, BLOCKS, WORDS = 2, 24, 256
PEER_TIMEOUT_S = 4.0
TAG = "model"
LAYOUT = layouts.describe(
    [layouts.Form.dense("int32", 4, (BLOCKS, WORDS))], LAYERS, "block *", 1, None
)


class Broken(AssertionError):
    def __init__(self, invariant, text):
        super().__init__(f"invariant {invariant}: {text}")
        self.invariant = invariant


def require(condition, invariant, text):
    if not condition:
        raise Broken(invariant, text)


def content(stamp, count):
    """The KV of one request: no two requests, layers or blocks are alike."""
    cells = stamp * 64 + np.arange(LAYERS)[:, None] * 32 + np.arange(count)
    return np.repeat(cells[:, :, None], WORDS, 2).astype(np.int32)


class Pool:
    """A cache, and what each of its blocks must hold unless a transfer is writing it."""

    def __init__(self):
        self.data = np.zeros((LAYERS, BLOCKS, WORDS), np.int32)
        self.expected, self.writable = self.data.copy(), np.zeros(BLOCKS, bool)
        self.free, self.id = list(range(BLOCKS)), None

    def write(self, blocks, values):
        self.data[:, blocks] = self.expected[:, blocks] = values

    def check(self):
        if self.data.tobytes() != self.expected.tobytes():
            changed = (self.data != self.expected).any((0, 2)) & ~self.writable
            late = set(changed.nonzero()[0]) & set(self.free)
            require(not changed.any(), 3 if late else 1, f"blocks {changed.nonzero()[0]} changed")


@dataclass(eq=False)
class Handle:
    call: calls.Call
    deadline: float
    pool: Pool | None = None
    blocks: list | None = None
    stamp: int | None = None  # what must land, where `meta` will not say
    on_end: object = None


class Engine:
    def __init__(self, world, address, skew_s):
        self.world, self.address = world, address
        self.machine = Machine(world.network, skew_s)
        settings = Settings(
            name=address, stripes=2, connections=2, small_bytes=2048, max_queued_transfers=6,
            peer_timeout_s=PEER_TIMEOUT_S, store_bytes=6 * LAYERS * WORDS * 4, store_chunk_tokens=1,
        )  # fmt: skip
        identity = Identity(address, "mixed", f"{world.stamp():016}", address)
        paths, monitor = Paths(settings, address), Monitor(settings, self.machine)
        self.index = Index(settings, self.machine, paths)
        self.core = Core(settings, self.machine, identity, paths, monitor, Ports(), self.index)
        self.session = Session(self.core, Drain(self.core), self._answered)
        with self.machine.lock:
            self.core.start()
        world.network.listeners[address] = self.machine, self.core.server.adopt
        self.handles, self.pools, self._ids = {}, [], itertools.count(1)
        self.register()

    def submit(self, call, **details):
        life_s = getattr(call, "timeout_s", getattr(call, "ttl_s", np.inf))
        id = next(self._ids)
        self.handles[id] = Handle(call, self.world.network.now + life_s, **details)
        with self.machine.lock:
            self.session.handle(id, call)
        return id

    def tell(self, call):
        with self.machine.lock:
            self.session.handle(0, call)

    def register(self):
        self.pool = pool = Pool()
        self.pools.append(pool)
        self.world.memory.append(pool)  # a peer may still read it after we have died
        offsets = np.arange(LAYERS)[:, None] * pool.data[0].nbytes
        call = calls.Register(LAYOUT, TAG, ArrayMemory(pool.data, offsets))
        self.submit(call, on_end=lambda made: setattr(pool, "id", made.cache_id))
        while pool.id is None:  # the engine waits for it
            self.machine.threads[-1].switch()
        self.constant = [pool.free.pop() for _ in range(3)]  # for pulls by id
        self.constant_stamp = self.world.stamp()
        pool.write(self.constant, content(self.constant_stamp, 3))

    def free(self):
        pool = self.pool

        def gone(_):
            users = [h.call for h in self.handles.values() if h.pool is pool]
            require(not users, 4, f"a cache went while in use by {users}")
            pool.write(slice(None), -1)

        self.submit(calls.Free(pool.id), on_end=gone)
        self.register()

    def take(self, count, stamp=None):
        """Blocks to read, holding `stamp`'s KV, or else blocks to write. None if too few."""
        pool = self.pool
        if len(pool.free) < count:
            return None
        blocks = [pool.free.pop(self.world.rng.randrange(len(pool.free))) for _ in range(count)]
        if stamp is None:
            pool.writable[blocks] = True
        else:
            pool.write(blocks, content(stamp, count))
        return (Region(pool.id, blocks),), {"pool": pool, "blocks": blocks}

    def _answered(self, id, outcome):
        """The daemon catches what its callbacks raise, so a failure is kept for the world."""
        try:
            if not isinstance(outcome, calls.Ack) and not self.machine.dead:
                self._end(id, outcome)
        except Exception as error:
            self.world.failure = self.world.failure or error

    def _end(self, id, outcome):
        require(id in self.handles, 3, f"call {id} ended twice")
        handle, failed = self.handles.pop(id), isinstance(outcome, KVLinkError)
        require(type(outcome) is not KVLinkError, 7, f"{handle.call} crashed: {outcome}")
        said = outcome if isinstance(outcome, str) else type(outcome).__name__ if failed else "ok"
        self.world.note(f"{type(handle.call).__name__} {said}", self.address, id)
        if not failed and isinstance(handle.call, calls.Pull | calls.Expect):
            stamp, count = handle.stamp or int(outcome.meta), len(handle.blocks)
            landed = handle.pool.data[:, handle.blocks]
            require(np.array_equal(landed, content(stamp, count)), 2, f"{handle.call} is wrong")
            require(outcome.nbytes == landed.nbytes, 5, f"{handle.call} moved {outcome.nbytes}")
            self.world.landed.add(stamp)
        if not failed and isinstance(handle.call, calls.Push):
            for engine in self.world.engines:
                engine.note_landed()
            require(int(handle.call.meta) in self.world.landed, 2, f"{handle.call} has not landed")
        if handle.pool is not None:
            handle.pool.write(handle.blocks, -self.world.stamp())
            handle.pool.writable[handle.blocks] = False
            handle.pool.free += handle.blocks
        if handle.on_end is not None and not failed:
            handle.on_end(outcome)

    def note_landed(self):
        """An expect that is covered ends only when a second push that it refused has let go."""
        for handle in self.handles.values():
            if isinstance(handle.call, calls.Expect):
                wanted = content(int(handle.call.key), len(handle.blocks))
                if np.array_equal(handle.pool.data[:, handle.blocks], wanted):
                    self.world.landed.add(int(handle.call.key))

    def check(self):
        for pool in self.pools:
            pool.check()
        core = self.core
        serving = sum(isinstance(entity, Serving) for entity in core.entities.working)
        holds = sum(len(cache.holds) for cache in core.caches.caches.values())
        holds += sum(len(key.holds) for key in core.keys.unended)
        owners = serving + sum(handle.pool is not None for handle in self.handles.values())
        require(holds <= owners, 4, f"{holds} holds have only {owners} owners")
        if not self.machine.frozen:
            late = [
                key.name for key in core.keys.live.values() if key.deadline < self.machine.now()
            ]
            require(not late, 4, f"keys {late} are past their deadline")
