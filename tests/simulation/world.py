"""A seeded schedule over three daemons. Replay one: `python -m tests.simulation.world SEED`."""

import collections
import itertools
import random
import sys

from kvlink.client import arguments
from kvlink.types import Prefix, Region
from kvlink.wire import control as calls
from kvlink.wire.peer import MatchPrefix
from tests.simulation.engine import PEER_TIMEOUT_S, TAG, Engine, require
from tests.simulation.machine import Network

ADDRESSES = ("a:1", "b:1", "c:1")
KEYS = {"one": 1, "two": 2, "three": 3, "four": 4}  # each is published over and over
ACTIONS = {
    "publish": 14, "pull": 22, "pull_by_id": 5, "push": 14, "retry_push": 2, "cancel": 6,
    "ready": 8, "renew": 2, "release": 4, "free": 1, "link": 2, "unlink": 1, "cut": 2, "stall": 2,
    "resume": 4, "freeze": 0.5, "restart": 0.7, "tick": 10, "jump": 1, "burst": 1, "abort": 0.7,
    "pull_early": 3, "save": 6, "match": 6, "load": 8, "clear": 0.5,
}  # fmt: skip
GRACE_S = PEER_TIMEOUT_S + 3  # for a handle to end, after its deadline


class World:
    def __init__(self, seed):
        self.rng, self.network = random.Random(seed), Network()
        self.stamp = itertools.count(1).__next__
        self.trace, self.seen = [], collections.Counter()
        self.memory, self.landed, self.pushes = [], set(), []
        self.prompts, self.matches = [self.stamp() for _ in range(3)], []
        self.failure, self.steps = None, 0
        self.engines = [Engine(self, at, 10_000.0 * i) for i, at in enumerate(ADDRESSES)]

    def note(self, what, *details):
        self.seen[what] += 1
        self.trace.append((self.steps, round(self.network.now, 3), what, *details))

    def run(self, actions):
        try:
            for _ in range(actions):
                (name,) = self.rng.choices(list(ACTIONS), list(ACTIONS.values()))
                ours, theirs = self.rng.sample(self.engines, 2)
                if not ours.machine.frozen:
                    self.note(name, ours.address, theirs.address)
                    getattr(self, name)(ours, theirs)
                    self.check()
                self.work(self.rng.choice((0, 2, 10, 30, 100)))
            self.finish()
        finally:
            for engine in self.engines:
                engine.machine.kill()
        return self

    def check(self):
        self.steps += 1
        if self.failure is not None:
            raise self.failure
        for engine in self.engines:
            engine.check()

    def sockets(self):
        return [sock for engine in self.engines for sock in engine.machine.sockets]

    def work(self, steps):
        """Each step runs one thread until it blocks, or lets some bytes arrive."""
        for _ in range(steps):
            threads = [thread for engine in self.engines for thread in engine.machine.runnable()]
            sockets = [sock for sock in self.sockets() if sock.pending()]
            if not threads and not sockets:
                return
            if (pick := self.rng.randrange(len(threads) + len(sockets))) < len(threads):
                threads[pick].switch()
            else:
                sockets[pick - len(threads)].deliver(self.rng.choice((100, 1000, 9000, 9000)))
            self.check()

    def advance(self, seconds):
        self.network.now += seconds
        for engine in self.engines:
            engine.machine.fire_timers()
        self.check()

    def elapse(self, seconds):
        """Time passes fairly, with every thread running. Then nothing may be overdue."""
        for _ in range(int(seconds * 2)):
            self.work(10_000)
            self.advance(0.5)
        self.work(10_000)
        for engine in self.engines:
            for handle in () if engine.machine.frozen else engine.handles.values():
                overdue = handle.deadline + GRACE_S < self.network.now and seconds >= GRACE_S
                renewable = isinstance(handle.call, calls.Publish)
                require(not overdue or renewable, 7, f"{handle.call} has not ended")

    def finish(self):
        """With the faults over, everything ends, and every pair of daemons works again."""
        self.resume(None, None)
        self.elapse(2 * GRACE_S + 5)
        for ours, theirs in itertools.permutations(self.engines, 2):
            require(not ours.handles, 4, f"{[h.call for h in ours.handles.values()]} never ended")
            before = self.seen["Pull ok"]
            self.pull_by_id(ours, theirs)
            self.work(10_000)
            require(self.seen["Pull ok"] > before, 6, f"no recovery: {self.trace[-1]}")
        for engine in self.engines:
            require(len(engine.core.caches.caches) == 1, 4, "a freed cache is still there")
            pinned = [
                chunk for chunk in engine.index.memory.chunks if chunk.pins or not chunk.known
            ]
            require(not pinned, 4, f"the store still holds {len(pinned)} chunks for nobody")
            with engine.machine.lock:
                engine.core.close()
                engine.core.release()
        self.elapse(1)
        require(not self.sockets(), 4, "a connection outlived its daemon")
        require(not any(e.machine.threads for e in self.engines), 7, "a thread never returned")

    def seconds(self):
        return self.rng.choice((0.05, 0.3, 2.0, 5.0))

    def peers(self, engine):
        return (calls.PeerRef(engine.address, True),)

    def publish(self, ours, _):
        (key, count), stamp = self.rng.choice(list(KEYS.items())), self.stamp()
        keep, gated = self.rng.random() < 0.2, self.rng.random() < 0.15
        if taken := ours.take(count, stamp):
            call = calls.Publish(key, taken[0], self.seconds(), keep, b"%d" % stamp, gated)
            ours.submit(call, **taken[1])

    def some_key(self, engine):
        live = [key for key in engine.core.keys.live if key in KEYS]
        return self.rng.choice(live if live and self.rng.random() < 0.9 else list(KEYS))

    def pull(self, ours, theirs):
        key, consume = self.some_key(theirs), self.rng.random() < 0.7
        if taken := ours.take(KEYS[key]):
            where = self.peers(theirs), (Region(key),), taken[0]
            id = ours.submit(calls.Pull(*where, self.seconds(), consume, False), **taken[1])
            if self.rng.random() < 0.4 and self._catch_reading(theirs, key):
                if self.rng.random() < 0.5:
                    ours.tell(calls.Cancel(id))
                    return
                ours.machine.frozen = True  # so the source reuses its blocks first
                theirs.submit(calls.Release(key, None, 1))
                self.work(20)
                ours.machine.frozen = False

    def pull_early(self, ours, theirs):
        """It waits for a key that may come."""
        key = self.rng.choice(list(KEYS))
        if taken := ours.take(KEYS[key]):
            where = self.peers(theirs), (Region(key),), taken[0]
            ours.submit(calls.Pull(*where, self.seconds(), True, False, wait=True), **taken[1])

    def _prefix(self):
        """Its tokens are the stamp of its KV."""
        stamp, count = self.rng.choice(self.prompts), self.rng.randint(1, 4)
        return stamp, count, arguments.prefix(Prefix([stamp] * count, tag=TAG))

    def save(self, ours, _):
        (stamp, count, prefix), store = self._prefix(), self.peers(self.engines[0])[0]
        if taken := ours.take(count, stamp):
            ours.submit(calls.Save(store, prefix, taken[0][0], self.seconds(), False), **taken[1])

    def match(self, ours, _):
        (stamp, _, prefix), stores = self._prefix(), sum(map(self.peers, self.engines[:2]), ())
        call = calls.Match(stores, MatchPrefix(prefix, None, self.seconds()), self.seconds())
        ours.submit(call, on_end=lambda match: match.tokens and self.matches.append((stamp, match)))

    def load(self, ours, _):
        if self.matches and (taken := ours.take(self.matches[-1][1].tokens)):
            stamp, match = self.matches.pop()
            where = (calls.PeerRef(match.peer, True),), (Region(match.key),), taken[0]
            call = calls.Pull(*where, self.seconds(), True, False)
            ours.submit(call, stamp=stamp, on_end=lambda _: self.note("hit"), **taken[1])

    def clear(self, *_):
        if not self.engines[0].machine.frozen:
            self.engines[0].submit(calls.ClearStore(5.0, None))

    def burst(self, ours, theirs):
        """Long and short transfers, more than the link's queue holds."""
        for _ in range(8):
            self.pull_by_id(ours, theirs, self.rng.randint(1, 3))

    def abort(self, ours, _):
        keys = self.rng.choice((None, tuple(self.rng.sample(list(KEYS), 3))))
        ours.submit(calls.Abort(5.0, keys))

    def _catch_reading(self, source, name):
        """Run into the middle of a read, where chance alone would seldom strike."""
        key = source.core.keys.live.get(name)
        for _ in range(80 if key and not source.machine.frozen else 0):
            self.work(1)
            if key.holds:
                self.work(self.rng.randrange(12))
                return True
        return False

    def pull_by_id(self, ours, theirs, count=3):
        if taken := ours.take(count):
            region = Region(theirs.pool.id, theirs.constant[:count])
            where = self.peers(theirs), (region,), taken[0]
            call = calls.Pull(*where, self.seconds(), True, False)
            ours.submit(call, stamp=theirs.constant_stamp, **taken[1])

    def push(self, ours, theirs):
        """The expect comes first, or after the push has had time to wait for it."""
        stamp, count = self.stamp(), self.rng.randint(1, 4)
        self.pushes.append((theirs.address, stamp, count))
        early = self.rng.random() < 0.4
        if early:
            self._push(ours, theirs, stamp, count)
            self.work(self.rng.choice((0, 30)))
        if not theirs.machine.frozen and (taken := theirs.take(count)):
            theirs.submit(calls.Expect(str(stamp), taken[0], self.seconds(), False), **taken[1])
        if not early:
            self._push(ours, theirs, stamp, count)

    def retry_push(self, ours, theirs):
        for address, stamp, count in self.pushes[-2:]:
            if address == theirs.address:
                self._push(ours, theirs, stamp, count)

    def _push(self, ours, theirs, stamp, count):
        if taken := ours.take(count, stamp):
            where, gated = (self.peers(theirs), taken[0], (Region(str(stamp)),)), self.rng.random()
            ours.submit(calls.Push(*where, self.seconds(), b"%d" % stamp, gated < 0.15), **taken[1])

    def cancel(self, ours, _):
        if ours.handles:
            ours.tell(calls.Cancel(self.rng.choice(list(ours.handles)[-4:])))

    def ready(self, ours, _):
        for id, handle in list(ours.handles.items()):
            if getattr(handle.call, "gated", False):
                ours.tell(calls.Ready(id, self.rng.choice(((0,), (1,), None))))

    def renew(self, ours, theirs):
        ours.submit(calls.Renew(self.some_key(theirs), self.peers(theirs), self.seconds()))

    def release(self, ours, theirs):
        at, peers = self.rng.choice(((ours, None), (theirs, self.peers(theirs))))
        ours.submit(calls.Release(self.some_key(at), peers, self.seconds()))

    def free(self, ours, _):
        ours.free()

    def link(self, ours, theirs):
        transport = self.rng.choice(("tcp", "tcp", "local", "auto"))
        ours.submit(calls.MakeLink(theirs.address, transport, self.seconds()))

    def unlink(self, ours, theirs):
        ours.submit(calls.Unlink(theirs.address, self.rng.random() < 0.5, self.seconds()))

    def cut(self, ours, _):
        if ours.machine.sockets:
            self.rng.choice(ours.machine.sockets).cut()

    def stall(self, ours, _):
        for sock in ours.machine.sockets:
            sock.stalled |= self.rng.random() < 0.3

    def freeze(self, ours, _):
        ours.machine.frozen = True

    def resume(self, *_):
        for sock in self.sockets():
            sock.stalled = False
        for engine in self.engines:
            engine.machine.frozen = False
            engine.machine.fire_timers()

    def restart(self, ours, _):
        ours.note_landed()
        ours.machine.kill()
        for pool in ours.pools:
            pool.write(slice(None), -1)
        self.engines[self.engines.index(ours)] = Engine(self, ours.address, self.rng.random() * 1e4)

    def tick(self, *_):
        self.advance(self.rng.choice((0.01, 0.06, 0.2)))

    def jump(self, *_):
        self.elapse(self.rng.choice((1, 2, GRACE_S)))


if __name__ == "__main__":
    world = World(int(sys.argv[1]))
    try:
        world.run(int(sys.argv[2]) if sys.argv[2:] else 200)
    finally:
        print(*world.trace, sep="\n")
