"""An operator's ways to empty a daemon: abort its work, drain it, or clear its store."""

import io
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from msgspec import json

from kvlink.cache.keys import Key
from kvlink.daemon.core import Core
from kvlink.errors import CancelledError, CapacityError, NotFoundError
from kvlink.link.inbound import Inbound, Served
from kvlink.runtime.base import Action, Signal, T
from kvlink.transfer.operation import Operation
from kvlink.transfer.transfer import Transfer
from kvlink.wire import control
from kvlink.wire.control import Report

_LOOK_S = 0.02
_LINGER_S = 0.2  # a peer that saw the link end before our last reply would fail its transfer
_ABORT_S = 600.0


class Abort(Operation[Report]):
    """Stops these keys and our transfers that name them. With None, every key and transfer.

    It ends when all of them have let go of their memory.
    """

    what = "the abort"

    def __init__(self, core: Core, timeout_s: float, names: Sequence[str] | None, why: str) -> None:
        super().__init__(core.runtime, timeout_s)
        self._core, self._names, self._why = core, names, why
        self._wanted: dict[str, None] = {}
        # The names found, a line each. As strings they would pin the memory of the keys around
        # them, and Python would later give all of that back at once, holding the GIL.
        self._lines = io.BytesIO()
        self._found: dict[str, None] = {}
        self._served: list[Served] = []
        self._left = 0

    def begin(self) -> None:
        self._walk(iter(self._names or ()), self._want, self._stop_all)

    def _walk(self, items: Iterator[T], step: Callable[[T], None], then: Action) -> None:
        self.runtime.walk(items, lambda item: self.attempt(step, item), lambda: self.attempt(then))

    def _want(self, name: str) -> None:
        self._core.keys.check_name(name)
        self._wanted[name] = None

    def _stop_all(self) -> None:
        core = self._core
        links = core.links.inbound.values() if self._names is None else ()
        work = itertools.chain(iter(core.keys.unended), [*core.operations, *links])
        self._walk(work, self._stop, self._look)

    def _stop(self, work: object) -> None:
        if isinstance(work, Inbound):
            for served in work.transfers():
                work.stop(
                    served, CancelledError(f"the transfer was aborted at the peer {self._why}")
                )
                self._served.append(served)
        elif isinstance(work, Key | Transfer):
            if self._names is not None and work.account.key not in self._wanted:
                return
            if work.account.key is not None:
                self._lines.write(json.encode(work.account.key) + b"\n")
            self._left += 1
            work.ended.then(self._one_ended)
            if isinstance(work, Key):
                self._core.keys.release(work)
            else:
                work.cancel(CancelledError(f"{work.what} was aborted {self._why}"))

    def _one_ended(self) -> None:
        self._left -= 1

    def _look(self) -> None:
        if self._left or any(served.stripes for served in self._served):
            self.runtime.after(_LOOK_S / 10, lambda: self.attempt(self._look))
        else:
            self._lines.seek(0)
            self._walk(self._lines, self._read, self._report)

    def _read(self, line: bytes) -> None:
        self._found[json.decode(line)] = None

    def _report(self) -> None:
        report: dict[str, list[str]] = {"aborted": [], "not_found": []}
        self._walk(
            iter(self._found if self._names is None else self._wanted),
            lambda name: report["aborted" if name in self._found else "not_found"].append(name),
            lambda: self.decide(Report(report)),
        )


class ClearStore(Operation[Report]):
    """It ends when the chunks have left the disk too."""

    what = "the clearing of the store"

    def __init__(self, core: Core, call: control.ClearStore) -> None:
        super().__init__(core.runtime, call.timeout_s)
        self._store, self._tag = core.store, call.tag

    def begin(self) -> None:
        if self._store is None:
            raise NotFoundError("this daemon has no store")
        gone, counts = Signal(), self._store.index.counts
        errors = counts["disk_errors"]
        report = Report({"chunks": self._store.clear(self._tag, gone.fire)})
        failed = CapacityError("the store's disk is failing, so a restart may bring them back")
        gone.then(lambda: self.decide(report if counts["disk_errors"] == errors else failed))


class Drain:
    """A daemon's one drain. It goes on if the client that asked for it has gone."""

    def __init__(self, core: Core) -> None:
        self._core, self._runtime = core, core.runtime
        self.deadline = math.inf
        self.aborted: list[str] = []  # the keys that outlasted the grace period
        self.begun, self.ended = Signal(), Signal()

    def begin(self, grace_s: float | None = None) -> None:
        """Again, it can only bring the end closer."""
        core = self._core
        grace_s = core.settings.drain_grace_s if grace_s is None else grace_s
        self.deadline = min(self.deadline, self._runtime.now() + grace_s)
        if not core.admission.draining:
            core.admission.drain()
            self._runtime.log.info("draining %d keys, for up to %g s", len(core.keys.live), grace_s)
            self.begun.fire()
            self._look()

    def _look(self) -> None:
        core, runtime = self._core, self._runtime
        if not (core.keys.unended or core.running or any(link.running for link in core.links)):
            runtime.after(_LINGER_S, self.ended.fire)
        elif runtime.now() < self.deadline:
            runtime.after(_LOOK_S, self._look)
        else:
            abort = Abort(core, _ABORT_S, None, "at the end of a drain's grace period")
            abort.ended.then(lambda: self._aborted(abort.outcome))
            abort.start()

    def _aborted(self, outcome: object) -> None:
        self.aborted = outcome.data["aborted"] if isinstance(outcome, Report) else []
        self._runtime.log.warning(
            "the drain's grace period is over: aborted %d keys", len(self.aborted)
        )
        self._runtime.after(_LINGER_S, self.ended.fire)


class AwaitDrain(Operation[Report]):
    def __init__(self, core: Core, timeout_s: float, drain: Drain, grace_s: float | None) -> None:
        super().__init__(core.runtime, timeout_s)
        self._drain, self._grace_s = drain, grace_s

    def begin(self) -> None:
        self._drain.begin(self._grace_s)
        self._drain.ended.then(lambda: self.decide(Report({"aborted": self._drain.aborted})))
