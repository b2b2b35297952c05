"""An operation: something that was asked for, which has a deadline and ends exactly once.

It ends only when none of its jobs runs, so after that nothing touches its memory.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, Generic, Self, TypeVar

from kvlink.entity.job import Job
from kvlink.errors import BusyError, DeadlineError, KVLinkError, typed
from kvlink.link.outbound import Outbound
from kvlink.link.table import LinkTable
from kvlink.runtime.base import Action, Runtime, Signal
from kvlink.runtime.channel import Channel
from kvlink.transport import Route
from kvlink.wire.control import PeerRef
from kvlink.wire.peer import Done, Message

R = TypeVar("R")


class Phase(Enum):
    running = auto()
    stopping = auto()  # its outcome is fixed, and is told once its jobs are over
    ended = auto()


class Operation(Generic[R]):
    what = "the request"
    outcome: R | KVLinkError  # from `stopping` on

    def __init__(self, runtime: Runtime, timeout_s: float) -> None:
        self.runtime, self.timeout_s, self.started = runtime, timeout_s, runtime.now()
        self.phase, self.ended = Phase.running, Signal()
        self.links: list[Outbound] = []
        self.jobs: dict[OperationJob, None] = {}
        self.pending = 0  # other work that it cannot end before
        self._timer = runtime.timers.at(self.started + timeout_s, self._late)

    def start(self) -> None:
        self.attempt(self.begin)

    def begin(self) -> None:
        raise NotImplementedError

    def advance(self) -> None:
        """Something has changed: start whatever can start."""

    def attempt(self, step: Callable[..., None], *arguments: Any) -> None:
        """Take a step, whose failure is the operation's."""
        try:
            if self.phase is Phase.running:
                step(*arguments)
        except Exception as error:
            self.fail(typed(error))

    def off_the_lock(self, work: Action, then: Action) -> None:
        """Do work that `pending` already counts, and take the step that follows it. Blocks."""
        error = None
        try:
            work()
        except Exception as raised:
            error = typed(raised)
        with self.runtime.lock:
            self.pending -= 1
            if error is not None:
                self.fail(error)
            self.attempt(then)
            self.review()

    def use(self, link: Outbound) -> None:
        if self not in link.users:
            self.links.append(link)
        link.users[self] = None

    def submit(self, job: "OperationJob") -> None:
        job.link.submit(job)
        self.jobs[job] = None

    def link_lost(self, route: Route, error: KVLinkError) -> None:
        """Jobs fail by themselves. This is for an operation that waits without one."""

    def left_s(self) -> float:
        return max(0.0, self.started + self.timeout_s - self.runtime.now())

    def waiting_for(self) -> str:
        peers = dict.fromkeys(job.link.address for job in self.jobs)
        return f"it was waiting for {', '.join(peers)}" if peers else ""

    def _late(self) -> None:
        text, detail = f"{self.what} did not end within {self.timeout_s:g} s", self.waiting_for()
        self.fail(DeadlineError(f"{text}: {detail}" if detail else text))

    def decide(self, outcome: R | KVLinkError) -> None:
        """The first outcome is final."""
        if self.phase is Phase.running:
            self.outcome, self.phase = outcome, Phase.stopping
        self.review()

    def cancel(self, error: KVLinkError) -> None:
        if self.phase is Phase.running:
            self.fail(error)

    def fail(self, error: KVLinkError) -> None:
        self.decide(error)
        for job in list(self.jobs):
            if job.channel is None:
                job.link.withdraw(job)
                del self.jobs[job]
            else:
                job.interrupt(job.channel, error)

    def review(self) -> None:
        if self.phase is Phase.stopping:
            self.runtime.lock.defer(self._end_if_quiet)

    def _end_if_quiet(self) -> None:
        if self.phase is Phase.stopping and not self.busy():
            self.phase = Phase.ended
            self.runtime.timers.cancel(self._timer)
            self.finish(self.outcome if isinstance(self.outcome, KVLinkError) else None)
            self.ended.fire()
            self.let_go()

    def busy(self) -> bool:
        return bool(self.jobs or self.pending)

    def finish(self, error: KVLinkError | None) -> None:
        """Just before the outcome is told."""

    def let_go(self) -> None:
        """Just after."""
        for link in self.links:
            link.drop_user(self)


class OperationJob(Job):
    """By default it sends one message, and its failure is its operation's."""

    channel: Channel | None = None  # while it runs
    route: Route  # once it has started

    def __init__(self, operation: Operation[Any], link: Outbound) -> None:
        self.operation, self.link = operation, link

    def started(self, route: Route, channel: Channel) -> None:
        self.route, self.channel = route, channel

    def interrupt(self, channel: Channel, error: KVLinkError) -> None:
        channel.interrupt(error)

    def succeeded(self, reply: Message, path: str) -> None:
        self._leave()
        self.operation.attempt(self.done, reply, path)

    def failed(self, error: KVLinkError, *, broken: bool) -> None:
        self._leave()
        self.operation.fail(error)

    def _leave(self) -> None:
        self.channel = None
        self.operation.jobs.pop(self, None)
        self.operation.review()

    def done(self, reply: Message, path: str) -> None:
        """It has succeeded, and its operation still runs."""


class RequestJob(OperationJob):
    operation: "Ask[Any]"

    def __init__(self, ask: "Ask[Any]", link: Outbound) -> None:
        super().__init__(ask, link)
        self.expects, self.seconds = ask.expects, 0.0

    def request(self, route: Route, channel: Channel) -> Message:
        self._sent = self.link.runtime.now()
        return self.operation.request

    def examine(self, reply: Message, route: Route) -> None:
        self.seconds = self.link.runtime.now() - self._sent

    def done(self, reply: Message, path: str) -> None:
        self.operation.answered(self.operation.result(self, reply))

    def failed(self, error: KVLinkError, *, broken: bool) -> None:
        self._leave()
        self.operation.answered(error)


class Ask(Operation[R]):
    """One request to each of some peers. One peer's failure does not stop the others."""

    expects: type[Message] = Done

    def __init__(
        self, links: LinkTable, timeout_s: float, peers: Sequence[PeerRef], request: Message
    ) -> None:
        super().__init__(links.runtime, timeout_s)
        self.link_table, self.request, self._peers = links, request, peers
        self._answers: list[R | KVLinkError] = []

    def begin(self) -> None:
        for peer in self._peers:
            self.use(self.link_table.to(peer.address, on_demand=peer.on_demand))
        self.advance()

    def advance(self) -> None:
        for link in self.links:
            try:
                link.require_room()
            except BusyError as error:
                self.answered(error.with_traceback(None))
            else:
                self.submit(RequestJob(self, link))

    def result(self, job: RequestJob, reply: Any) -> R:
        raise NotImplementedError

    def answered(self, outcome: R | KVLinkError) -> None:
        """The outcome is the first error, or else the last result."""
        self._answers.append(outcome)
        if len(self._answers) == len(self.links):
            self.decide(next((a for a in self._answers if isinstance(a, KVLinkError)), outcome))


class Tell(Ask[None]):
    @classmethod
    def on(cls, links: LinkTable, link: Outbound, request: Message, timeout_s: float) -> Self:
        """For an operation that already uses `link`, even while that is being unlinked."""
        (tell := cls(links, timeout_s, (), request)).use(link)
        return tell

    def result(self, job: RequestJob, reply: Any) -> None:
        return None
