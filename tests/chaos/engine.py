"""A client process. Prefill clients make requests and offer them to decode clients by datagram."""

import collections
import contextlib
import dataclasses
import gc
import json
import os
import queue
import random
import re
import socket
import threading
import time

import kvlink
from tests.chaos import habits, network, prompts
from tests.chaos.blocks import BLOCK_SIZE, BLOCKS, Pool

CLIENTS = [host + letter for host in network.HOSTS for letter in "ab"]
SMALL_BYTES = 32 << 10  # four blocks
TIMEOUT_S = 2.0
STUCK_S = 20.0  # well past the timeout and the longest fault
WATCH_S = 3.0  # how long a failed transfer's blocks are watched for late writes
REVIEW_S = 0.2
WINDOW = 3  # requests under way between two clients
STORE_PAUSE_S = 0.03  # between a client's uses of a store

_EXCUSED = (
    kvlink.LinkError,
    kvlink.DeadlineError,
    kvlink.NotFoundError,
    kvlink.CancelledError,
    kvlink.ClosedError,
)
_EXCUSED_FOR = {
    kvlink.BusyError: "draining|max_queued_transfers",  # on SIGTERM, and in a burst
    kvlink.CapacityError: "open files",
}
_MISSES = {error.__name__ for error in (*_EXCUSED, *_EXCUSED_FOR)}


def _inbox(name):
    return "127.0.0.1", 7000 + CLIENTS.index(name)


@dataclasses.dataclass
class Job:
    kind: str
    peer: str
    request: int | list[int]
    tokens: int
    blocks: list[int]
    store: str = ""  # of a load
    age_s: float = 0.0  # counted in reviews, so time without a core is left out

    def __str__(self):
        return f"{self.kind} of request {self.request} ({self.tokens} tokens) with {self.peer}"


class Engine:
    """`phase[0]` is odd while the run wants traffic. Lines of JSON go to the descriptor `out`."""

    def __init__(self, name, life, seed, secret, phase, out):
        self.name, self.host, self.secret, self.phase, self.out = name, name[:2], secret, phase, out
        self.rng, self.request = random.Random(f"{seed} {life}"), life << 24
        self.peers = [other for other in CLIENTS if other[0] != name[0]]
        self.events, self.counts = queue.SimpleQueue(), collections.Counter()
        self.socket = socket.socket(type=socket.SOCK_DGRAM)
        self.socket.bind(_inbox(name))
        self.node, self.habits = None, []

    def tell(self, **message):
        os.write(self.out, json.dumps({"name": self.name} | message).encode() + b"\n")

    def violation(self, kind, text):
        self.tell(violation=f"{kind}: {self.name}: {text:.1000}")

    def run(self):
        habits.adopt(self)
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            with (
                contextlib.suppress(kvlink.LinkError, kvlink.ClosedError, kvlink.CapacityError),
                kvlink.connect(network.control(self.host), secret=self.secret) as self.node,
            ):
                self._serve()
            self.node = self.pool = None
            gc.collect()
            time.sleep(0.05)

    def _listen(self):
        while True:
            self.events.put(json.loads(self.socket.recv(1024)))

    def _link(self, node, host, linked):
        """Only once: after any later loss, the link has to come back by itself."""
        transport = network.transport(self.host, host)
        while host not in linked:
            try:
                node.link(network.address(host), transport=transport, timeout_s=TIMEOUT_S)
                linked.add(host)
            except kvlink.ClosedError:
                return
            except kvlink.KVLinkError as error:
                # A peer that dies while `local` is being proved cannot be read.
                if not isinstance(error, kvlink.IncompatibleError):
                    self.excuse(error, f"link to {host}")
                time.sleep(0.1)

    def _serve(self):
        """Work until this daemon has gone and every handle has ended."""
        self.pool = Pool(self.node, self.rng, self.violation)
        self.jobs, self.watched, self.linked = {}, collections.deque(), set()
        self.load, self.not_before = collections.Counter(), collections.Counter()
        self.closed, due = False, 0.0
        for host in {peer[:2] for peer in self.peers}:
            threading.Thread(target=self._link, args=(self.node, host, self.linked)).start()
        while self.jobs or not self.closed:
            try:
                with contextlib.suppress(queue.Empty):
                    self._handle(self.events.get(timeout=0.05))
                if self.name[0] == "p" and self.phase[0] % 2 and not self.closed:
                    self._offer()
                if self.phase[0] % 2 and not self.closed:
                    self._use_a_store()
                if self.habits and len(self.linked) == 2 and not self.closed:
                    self._indulge()
                if time.monotonic() > due:
                    due = time.monotonic() + REVIEW_S
                    self._review()
            except kvlink.ClosedError:
                self.closed = True
        for _, blocks in self.watched:
            self.pool.check_poison(blocks)
        self.pool.check_poison(self.pool.free)

    def _handle(self, event):
        if isinstance(event, kvlink.Handle):
            self._finish(event)
        elif callable(event):
            self.habits.append(event)
        elif not self.closed:
            self._accept(*event)

    def _indulge(self):
        if blocks := self.pool.take(1):
            habit = self.habits.pop()
            self.counts[f"habits/{habit.__name__.strip('_')}"] += 1
            habit(self, self.pool.cache.region(blocks))
            self.watched.append((time.monotonic() + WATCH_S, blocks))

    def _offer(self):
        for peer in self.peers:
            if peer[:2] not in self.linked or time.monotonic() < self.not_before[peer]:
                continue
            while self.load[peer] < WINDOW:
                most = 4 if self.rng.random() < 0.75 else 48
                tokens = self.rng.randint(1, most * BLOCK_SIZE)
                self.request += 1
                request, blocks = self.request, self.pool.take(tokens)
                self.pool.fill(blocks, request, tokens)
                key, region = str(request), self.pool.cache.region(blocks, tokens)
                if self.rng.random() < 0.5:
                    # Some leases run out while they are being read.
                    brief = self.rng.random() < 0.05
                    ttl_s = self.rng.uniform(0.001, 0.05) if brief else TIMEOUT_S
                    kind, asked = "publish", "pull"
                    try:
                        handle = self.node.publish(key, region, ttl_s=ttl_s)
                    except kvlink.BusyError as error:
                        self.excuse(error, f"publish of request {request}")
                        self.pool.poison(blocks)
                        self.pool.free += blocks
                        return
                else:
                    kind, asked, at = "push", "expect", network.address(peer[:2])
                    handle = self.node.push(at, region, key, timeout_s=TIMEOUT_S)
                self._track(handle, Job(kind, peer, request, tokens, blocks))
                offer = json.dumps([asked, self.name, request, tokens])
                self.socket.sendto(offer.encode(), _inbox(peer))

    def _accept(self, kind, peer, request, tokens):
        if peer[:2] not in self.linked or not (blocks := self.pool.take(tokens)):
            return
        key, region = str(request), self.pool.cache.region(blocks, tokens)
        if kind == "pull":
            handle = self.node.pull(network.address(peer[:2]), key, region, timeout_s=TIMEOUT_S)
        else:
            handle = self.node.expect(key, region, timeout_s=TIMEOUT_S)
        self._track(handle, Job(kind, peer, request, tokens, blocks))

    def _use_a_store(self):
        """One save, or one match and its pull, at a time."""
        stores = [network.address(host) for host in prompts.STORES if host in self.linked]
        if not stores or self.load["store"] or time.monotonic() < self.not_before["store"]:
            return
        self.not_before["store"] = time.monotonic() + STORE_PAUSE_S
        self.rng.shuffle(stores)
        prefix, numbers = prompts.draw(self.rng)
        job = Job("match", "store", numbers, len(prefix), [])
        if self.rng.random() < 0.6:
            ttl_s = self.rng.uniform(0.001, 0.05) if self.rng.random() < 0.05 else TIMEOUT_S
            self._track(self.node.match(stores, prefix, ttl_s=ttl_s, timeout_s=TIMEOUT_S), job)
        elif blocks := self.pool.take(job.tokens):
            self.pool.fill(blocks, numbers, job.tokens)
            region = self.pool.cache.region(blocks, job.tokens)
            handle = self.node.save(stores[0], prefix, region, timeout_s=TIMEOUT_S)
            self._track(handle, dataclasses.replace(job, kind="save", blocks=blocks))

    def _load(self, job, match):
        if match.tokens > job.tokens or not _MISSES.issuperset(match.errors.values()):
            self.violation("wrong match", f"{job}: {match}")
        elif not match.tokens:
            self.counts["store/misses"] += 1
        elif not self.closed and (blocks := self.pool.take(match.tokens)):
            region = self.pool.cache.region(blocks, match.tokens)
            handle = self.node.pull(match.peer, match.key, region, timeout_s=TIMEOUT_S)
            self._track(handle, Job("load", "store", job.request, match.tokens, blocks, match.peer))

    def _track(self, handle, job):
        self.jobs[handle] = job
        self.load[job.peer] += 1
        handle.add_done_callback(self.events.put)
        if self.rng.random() < 0.02:
            self.counts["cancels"] += 1
            self.rng.choice(list(self.jobs)).cancel()

    def _finish(self, handle):
        job = self.jobs.pop(handle)
        self.load[job.peer] -= 1
        self.counts["handles"] += 1
        result, receiving = None, job.kind in ("pull", "expect", "load")
        try:
            result = handle.result(0)
        except kvlink.KVLinkError as error:
            self.excuse(error, job)
            group = "store_errors" if job.peer == "store" else "errors"
            self.counts[f"{group}/{type(error).__name__}"] += 1
            if isinstance(error, kvlink.LinkError):
                self.not_before[job.peer] = time.monotonic() + 0.2
            if isinstance(error, kvlink.ClosedError):
                self._require_gone(f"{job}: {error!r}")
                if job.kind == "publish":
                    return  # a lease may outlive its client, so its blocks are left alone
        if job.kind == "match":
            if result is not None:
                self._load(job, result)
            return
        if result or not receiving:
            self.pool.compare(job.blocks, job.request, job.tokens, job)
        self.pool.poison(job.blocks)
        size = "small" if result and receiving and result.nbytes <= SMALL_BYTES else "large"
        if result and job.kind == "save":
            self.counts["store/saves"] += bool(result.nbytes)
        elif result and job.kind == "load":
            self.counts.update([f"hits/{job.store}", f"hit_kinds/{result.transport} {size}"])
        elif receiving and result:
            self.counts[f"kinds/{job.kind} {result.transport} {size}"] += 1
            self.counts[f"pairs/{job.kind} {job.peer[:2]} {self.host}"] += 1
            self.counts.update(f"paths/{path}" for path in result.paths)
            self.counts.update(transfers=1, bytes=result.nbytes)
        # The next transfer could hide a late write, so half of the likely ones are set aside.
        spare = len(self.pool.free) > BLOCKS // 2
        if receiving and not result and spare and self.rng.random() < 0.5:
            self.watched.append((time.monotonic() + WATCH_S, job.blocks))
        else:
            self.pool.free += job.blocks

    def excuse(self, error, what):
        cause = _EXCUSED_FOR.get(type(error))
        if not isinstance(error, _EXCUSED) and not (cause and re.search(cause, str(error))):
            self.violation("wrong error", f"{what}: {error!r}")

    def _require_gone(self, what):
        try:
            self.node.status()
            self.violation("wrong error", f"{what}, but its daemon still answers")
        except kvlink.ClosedError:
            self.closed = True

    def _review(self):
        now, phase = time.monotonic(), self.phase[0]
        for handle, job in self.jobs.items():
            job.age_s += REVIEW_S
            if job.age_s > STUCK_S and not handle.done():
                self.violation("stuck handle", f"{job} has not ended in {STUCK_S:g} s")
        while self.watched and self.watched[0][0] < now:
            self.pool.check_poison(blocks := self.watched.popleft()[1])
            self.pool.free += blocks
        idle = not (self.jobs or self.watched or self.closed)
        if idle:
            self.node.status()  # raises if the daemon has gone
        if resting := idle and phase % 2 == 0 and len(self.linked) == 2:
            self.pool.check_poison(self.pool.free)
            if sorted(self.pool.free) != list(range(BLOCKS)):
                self.violation("lost block", f"{len(self.pool.free)} of {BLOCKS} are free")
        self.tell(counts=self.counts, resting=phase if resting else None)
        self.counts.clear()
