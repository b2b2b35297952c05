"""An operation: something a client asked for, which has a deadline and ends exactly once.

It ends only when none of its jobs runs, so after that nothing touches its memory.
"""

from collections.abc import Callable
from typing import Any

from kvlink.cache.holds import Hold
from kvlink.entity.context import Context
from kvlink.entity.link import Job, Link
from kvlink.entity.peer import Peer
from kvlink.errors import BusyError, DeadlineError, KVLinkError, LinkError, typed

Reply = Callable[[Any], None]  # takes the result, or a KVLinkError
FindLinks = Callable[["Operation"], None]  # has the operation use each link that it needs


class Operation:
    what = "the request"
    spared: Job | None = None  # goes on through failures: it is finding out their cause

    def __init__(self, context: Context, timeout_s: float, reply: Reply) -> None:
        self.context, self.timeout_s = context, timeout_s
        self.started = context.now()
        self.links: list[Link] = []
        self.holds: list[Hold] = []
        self.jobs: dict[Job, None] = {}
        self.outcome: list[Any] = []  # the first is final
        self._reply: Reply | None = reply
        self._timer = context.timers.at(self.started + timeout_s, self._late)
        self._depth = 0

    def guarded(self, action: Callable[..., None], *arguments: Any) -> None:
        """Run a step. Its failure is the operation's, which cannot end in the middle of it."""
        self._depth += 1
        try:
            action(*arguments)
        except Exception as error:
            self.fail(typed(error))
        finally:
            self._depth -= 1
        self.settle()

    def use(self, link: Link) -> None:
        self.links.append(link)
        link.users[self] = None

    def submit(self, job: Job) -> None:
        if job.link.gone:
            raise job.link.error or LinkError(f"the link to {job.link.address} has been unlinked")
        job.user = self
        self.jobs[job] = None
        job.link.submit(job)

    def job_started(self, job: Job) -> None:
        """It has left its queue."""

    def job_ended(self, job: Job, result: Any, error: KVLinkError | None) -> None:
        del self.jobs[job]
        job.entity = None
        if error is not None:
            self.guarded(job.otherwise or self.fail, error)
        elif self.outcome:
            self.settle()
        else:
            self.guarded(job.then, result)

    def peer_lost(self, peer: Peer, error: KVLinkError) -> None:
        """Jobs fail by themselves. This is for an operation that waits without one."""

    def waiting_for(self) -> str:
        peers = dict.fromkeys(job.link.address for job in self.jobs)
        return f"it was waiting for {', '.join(peers)}" if peers else ""

    def _late(self) -> None:
        detail = self.waiting_for()
        text = f"{self.what} did not end within {self.timeout_s:g} s"
        self.fail(DeadlineError(f"{text}: {detail}" if detail else text))

    def succeed(self, result: Any) -> None:
        """The outcome is fixed now, and is told once the remaining jobs are over."""
        self.outcome = self.outcome or [result]
        self.settle()

    def cancel(self, error: KVLinkError) -> None:
        if not self.outcome:
            self.fail(error)

    def fail(self, error: KVLinkError) -> None:
        self.outcome = self.outcome or [error]
        for job in [job for job in self.jobs if job is not self.spared]:
            if job.entity is None:
                job.link.withdraw(job)
                del self.jobs[job]
            else:
                self.interrupt(job, error)
        self.settle()

    def interrupt(self, job: Job, error: KVLinkError) -> None:
        assert job.entity is not None
        job.entity.channel.interrupt(error)

    def busy(self) -> bool:
        return bool(self.jobs)

    def settle(self) -> None:
        if self._reply is None or self._depth or not self.outcome or self.busy():
            return
        reply, self._reply, outcome = self._reply, None, self.outcome[0]
        self.context.timers.cancel(self._timer)
        self.finish(outcome if isinstance(outcome, KVLinkError) else None)
        reply(outcome)
        for hold in self.holds:
            hold.drop()
        for link in self.links:
            link.leave(self)

    def finish(self, error: KVLinkError | None) -> None:
        """Just before the outcome is told."""


class Ask(Operation):
    """One exchange with each of some peers. One peer's failure does not stop the others."""

    def each(self, talk: Callable[..., Any], then: Callable[[Any], Any]) -> None:
        """The outcome is the first error, or else `then` of the last result."""
        failures: list[KVLinkError] = []

        def answered(result: Any) -> None:
            if not self.jobs:
                self.succeed(failures[0] if failures else then(result))

        def refused(error: KVLinkError) -> None:
            failures.append(error)
            answered(None)

        most = self.context.settings.max_queued_transfers
        for link in self.links:
            if len(link.users) - link.transfers > most:
                text = f"the link to {link.address} has max_queued_transfers ({most}) requests"
                failures.append(BusyError(text))
            else:
                self.submit(Job(link, "control", talk, answered, refused))
        if failures:
            answered(None)
