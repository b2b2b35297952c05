"""One run: warm up, take a baseline at rest, inject faults, recover, and compare at rest."""

import math
import random
import sys
import time

from kvlink.runtime.workers import IDLE_S
from kvlink.store.index import COUNTS
from tests.chaos import faults, network, prompts
from tests.chaos.engine import CLIENTS, STUCK_S
from tests.chaos.fleet import Fleet

AT_ONCE = 3  # faults
PATIENCE_S = 2 * STUCK_S
SLACK = {"descriptors": 0, "threads": 0, "memory_kib": 8 << 10}  # an allocator keeps its peak
# A daemon's bounded tables and its allocator take this many transfers to fill. A longer run stops
# there, and the rest of it is held to the memory that it has then.
FILLED = 250_000


class Violated(Exception):
    pass


class Run:
    def __init__(self, seed, transfers, faults, sabotage):
        self.seed, self.transfers, self.faults = seed, transfers, faults
        self.fleet, self.active = Fleet(seed, sabotage), {}
        self.counts, self.usage, self.started = self.fleet.counts, {}, time.monotonic()
        self.stepped, self.running_s, self.longest_stall_s = self.started, 0.0, 0.0
        self.stores = {}  # their counts, each since its last start

    def perform(self):
        fleet = self.fleet
        network.build()
        try:
            for name in [*network.HOSTS, *CLIENTS]:
                fleet.start(name)
            self._until(self._unrested)
            self._exercise()
            baseline = self._rest("before", {}, SLACK)
            planned = list(enumerate(faults.schedule(random.Random(self.seed), self.faults)))
            first = self.counts["transfers"]
            if self.transfers > FILLED:
                early = self.faults * FILLED // self.transfers
                self._storm(planned[:early], first, FILLED)
                baseline = self._rest("filled", baseline, SLACK | {"memory_kib": math.inf})
                planned = planned[early:]
            self._storm(planned, first, self.transfers)
            self._rest("after", baseline, SLACK)
        except Violated:
            pass
        except KeyboardInterrupt:
            fleet.violations.append("interrupted")
        finally:
            fleet.close()
        report = {"seed": self.seed, "seconds": round(time.monotonic() - self.started, 1)}
        report["longest_stall_s"] = round(self.longest_stall_s, 1)
        for name, count in sorted(self.counts.items()):
            group, _, item = name.rpartition("/")
            (report.setdefault(group, {}) if group else report)[item] = count
        report["stores"] = self.stores
        return report | self.usage | {"violations": [*fleet.violations[:20], *fleet.tracebacks()]}

    def _milestone(self, text):
        seconds = time.monotonic() - self.started
        print(f"{seconds:6.1f} s, {self.counts['transfers']} transfers: {text}", file=sys.stderr)
        if any(self.fleet.tracebacks()):
            raise Violated

    def _step(self):
        fleet = self.fleet
        fleet.listen(0.02)
        now = time.monotonic()
        self.longest_stall_s = max(self.longest_stall_s, now - self.stepped)
        self.running_s += min(now - self.stepped, 0.1)  # time without a core is nobody's fault
        self.stepped = now
        for target, (due, fault) in list(self.active.items()):
            if time.monotonic() >= due:
                if (wait_s := next(fault, None)) is None:
                    del self.active[target]
                else:
                    self.active[target] = time.monotonic() + wait_s, fault
        for name in set(fleet.pids) - set(self.active):
            if (code := fleet.exit_code(name)) is not None:
                fleet.violations.append(f"crash: {name} exited with {code}")
        if fleet.violations:
            raise Violated

    def _until(self, complaints, patience_s=PATIENCE_S):
        """Go on until there are no complaints. Those that last are violations."""
        deadline = self.running_s + patience_s
        while found := complaints():
            if self.running_s > deadline:
                self.fleet.violations += found
            self._step()

    def _pause(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self._step()

    def _traffic(self, wanted):
        self.fleet.phase[0] += self.fleet.phase[0] % 2 != wanted

    def _exercise(self):
        """With no fault under way, every pair must pull and push, and every store give hits."""
        self._traffic(True)
        ways = [f"pairs/{kind} {p} {d}" for kind in ("pull", "expect") for p, d in network.PAIRS]
        goals = {way: self.counts[way] + 30 for way in ways}
        for way in (f"hits/{network.address(host)}" for host in prompts.STORES):
            goals[way] = self.counts[way] + 10
        self._until(lambda: [f"no progress: {w}" for w in goals if self.counts[w] < goals[w]])

    def _storm(self, planned, first, transfers):
        """Faults are spread over the transfers, so a slow machine runs the same mix."""
        self._traffic(True)
        for index, (kind, target, seconds) in planned:
            self._reach(first + self.transfers * index // self.faults)
            while target in self.active or len(self.active) >= AT_ONCE:
                self._step()
            self.counts[f"faults/{kind}"] += 1
            self.counts["overlapping_faults"] += bool(self.active)
            self.active[target] = 0, faults.KINDS[kind][0](self.fleet, target, seconds)
            self._milestone(f"fault {index + 1}: {kind} {target}, {seconds:.1f} s")
            self._step()
        self._reach(first + transfers)
        while self.active:
            self._step()
        self._exercise()

    def _reach(self, transfers):
        while (done := self.counts["transfers"]) < transfers:
            self._until(lambda: ["no progress: at all"] * (self.counts["transfers"] == done))

    def _unrested(self):
        fleet = self.fleet
        return [f"no rest: {n}" for n in CLIENTS if fleet.resting.get(n) != fleet.phase[0]]

    def _rest(self, name, baseline, slack):
        """Stop the traffic but not the links, and return what the survivors hold."""
        self._milestone("resting")
        self._traffic(False)
        self._until(self._unrested)
        self._pause(IDLE_S)
        usage = self.usage[name] = {}

        def complaints():
            if not (statuses := self.fleet.statuses()):
                return ["no rest: a daemon gives no status"]
            usage.update(self._measure(statuses))
            self.stores = {
                host: {name: statuses[host]["store"][name] for name in COUNTS}
                for host in prompts.STORES
            }
            return [*self._held(statuses), *self._grown(baseline, usage, slack)]

        self._until(complaints, STUCK_S)
        return usage

    def _measure(self, statuses):
        """The least of some samples, since heartbeats start threads even at rest."""
        samples = []
        for _ in range(20):
            self._pause(0.05)
            samples.append({name: self.fleet.usage(name) for name in faults.SURVIVORS})
        usage = {
            name: {what: min(sample[name][what] for sample in samples) for what in held}
            for name, held in samples[0].items()
        }
        for host in usage.keys() & statuses.keys():
            # A link's pool of connections grows with the load, so it is counted apart.
            usage[host]["pooled"] = sum(len(link["entities"]) for link in statuses[host]["links"])
            usage[host]["descriptors"] -= usage[host]["pooled"]
        return usage

    def _held(self, statuses):
        live = set().union(*map(self.fleet.mapped, CLIENTS))
        for host in prompts.STORES:
            if len(segments := self.fleet.store_segments(host)) != 1:
                yield f"leak: {host} has {len(segments)} stores"
            live |= segments
        for name in CLIENTS:
            if (count := len(self.fleet.mapped(name))) != 1:
                yield f"leak: {name} maps {count} caches"
        for host, status in statuses.items():
            caches = status["caches"]
            if len(caches) != 2 or status["key_count"] or any(c["holds"] for c in caches):
                yield f"lost block: {host} has {caches} and keys {status['keys'][:3]}"
            if status["running"] or not status["healthy"]:
                yield f"no rest: {host} is busy or unhealthy"
            if len(status["links"]) != 4:  # to each of two peers, and from each
                yield f"leak: {host} has {len(status['links'])} links"
            if stale := self.fleet.mapped(host) - live:
                yield f"leak: {host} maps {len(stale)} caches that were freed"

    def _grown(self, before, after, slack):
        for name, held in before.items():
            for what in slack:
                if after[name][what] > held[what] + slack[what]:
                    yield f"leak: {name} went from {held[what]} to {after[name][what]} {what}"
