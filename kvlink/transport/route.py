"""The paths that the two ends of one link have proved, and the choice among them for a stripe."""

from collections.abc import Sequence

from kvlink.cache.memory import Memory
from kvlink.cache.runs import Runs
from kvlink.errors import IncompatibleError, LinkError
from kvlink.runtime.channel import Channel
from kvlink.transport.base import Check, Evidence, Path, Reader, Sending, Side, Trial, UnprovenError
from kvlink.transport.paths import Paths, require_known
from kvlink.wire.peer import Choose, Chosen, Offer


class Route:
    def __init__(self, paths: Paths, session: bytes) -> None:
        self._paths, self.session = paths, session
        self.transport, self.why = paths.socket.transport, ""  # `why` nothing faster was chosen
        self._ours: Sequence[Path] = ()  # by which we read the peer's memory
        self.theirs: tuple[str, ...] = ()  # by which it reads ours
        self._readers: dict[str, Reader] = {}  # running transfers may use those of a past choice
        self._trials: list[Trial] = []

    def propose(self, wanted: str, check: Check) -> Choose:
        """The asker begins. `conclude` takes the reply."""
        shown = self._show("asker", wanted, check).shown
        return Choose(wanted, shown.card, shown.sample, shown.others)

    def answer(self, request: Choose, check: Check) -> Chosen:
        require_known(request.transport)
        trial = self._show("server", request.transport, check)
        theirs = Evidence(request.card, request.sample, request.others)
        self._agree(*self._prove(trial, request.transport, theirs), ())
        names = tuple(path.name for path in self._ours)
        return Chosen(trial.shown.card, names, trial.shown.sample, trial.shown.others)

    def conclude(self, wanted: str, reply: Chosen, peer: str) -> None:
        theirs = Evidence(reply.card, reply.sample, reply.others)
        ours, why = self._prove(self._trials[-1], wanted, theirs)
        self.end_trials()
        if wanted not in ("auto", self._paths.socket.transport) and not (ours or reply.paths):
            raise IncompatibleError(f"transport {wanted!r} cannot reach {peer}: {why}")
        if reply.paths and not ours:
            why = f"pulls use the socket: {why}"
        elif ours and not reply.paths:
            why = "pushes use the socket: the peer may not read our memory"
        self._agree(ours, why, reply.paths)

    def _candidates(self, wanted: str) -> list[Path]:
        paths = self._paths.others
        return [p for p in paths if p.transport == wanted or (wanted == "auto" and p.automatic())]

    def _show(self, side: Side, wanted: str, check: Check) -> Trial:
        self.end_trials()
        self._trials.append(trial := Trial(self.session, side, check))
        for path in self._candidates(wanted):
            path.show(trial)
        return trial

    def _prove(self, trial: Trial, wanted: str, theirs: Evidence) -> tuple[list[Path], str]:
        proved, whys = [], []
        for path in (candidates := self._candidates(wanted)):
            try:
                reader = path.prove(trial, theirs)
            except UnprovenError as why:
                whys.append(str(why))
            else:
                self._readers.setdefault(path.name, reader)
                proved.append(path)
        return proved, "; ".join(dict.fromkeys(whys)) if candidates else f"{wanted} was asked for"

    def _agree(self, ours: Sequence[Path], why: str, theirs: tuple[str, ...]) -> None:
        used = [path for path in self._paths.others if path in ours or path.name in theirs]
        self._ours, self.theirs, self.why = ours, theirs, why
        self.transport = (*used, self._paths.socket)[0].transport

    def end_trials(self) -> None:
        """The peer has had its time to try our evidence. It does not block."""
        while self._trials:
            self._trials.pop().cleanup.close()

    def readable(self, target: Memory) -> tuple[str, ...]:
        """The paths by which we can fill `target`, for the sender to choose from."""
        return tuple(p.name for p in self._ours if self._readers[p.name].fills(target))

    def stripes(self, nbytes: int, memory: Memory, *, sending: bool) -> int:
        """Into how many stripes to cut a large move of our `memory`. It does not block."""
        names = self.theirs if sending else self.readable(memory)
        path = next((p for p in self._paths.others if p.name in names), self._paths.socket)
        return path.stripes(nbytes, memory, self._paths.settings.stripes)

    def send(self, source: Runs, names: Sequence[str], channel: Channel) -> Sending:
        """By the first path in `names` that suits `source`, or else the socket."""
        for path in self._paths.others if names else ():
            if path.name in names and (sending := path.send(source, channel)):
                return sending
        return self._paths.socket.send(source, channel)

    def receive(
        self, offer: Offer | None, target: Runs, channel: Channel, check: Check
    ) -> tuple[str, bytes]:
        """Fill `target`. Returns the path's name, and the digest that Confirm must repeat."""
        if offer is None:
            return self._paths.socket.name, self._paths.socket.read(None, target, channel, check)
        if (reader := self._readers.get(offer.path_name)) is None:
            raise LinkError(f"{channel.name} offered memory by a path that was not agreed")
        return offer.path_name, reader.read(offer, target, channel, check)

    def tick(self) -> None:
        """It does not block."""
        for reader in list(self._readers.values()):
            reader.tick()

    def close(self) -> None:
        """The link has gone, and none of its connections is at work."""
        self.end_trials()
        self._ours = ()
        while self._readers:
            self._readers.popitem()[1].close()
