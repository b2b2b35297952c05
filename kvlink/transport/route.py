"""The paths that the two ends of one link have proved, and the choice among them for a stripe."""

from collections.abc import Iterator, Sequence

from kvlink.cache.memory import Memory
from kvlink.cache.plan import Move
from kvlink.cache.runs import Runs
from kvlink.errors import IncompatibleError, LinkError
from kvlink.runtime.channel import Channel
from kvlink.transport.base import (
    CancelCheck,
    Ends,
    Evidence,
    Path,
    Reader,
    Sending,
    Side,
    Trial,
    UnprovenError,
)
from kvlink.transport.offers import path_name
from kvlink.transport.paths import Paths, require_known
from kvlink.wire.peer import Choose, Chosen, Offer


class Route:
    def __init__(self, paths: Paths, session: bytes) -> None:
        self._paths, self.session = paths, session
        self.transport, self._why = paths.socket.transport, ""
        self.ours: tuple[str, ...] = ()  # the paths by which we read the peer's memory
        self.theirs: tuple[str, ...] = ()  # by which it reads ours
        self._readers: dict[str, Reader] = {}  # running transfers may use those of a past choice
        self._trials: list[Trial] = []
        self._agreed = Trial(session, "server", "tcp", lambda: None, Evidence())

    @property
    def why(self) -> str:
        """Why nothing faster is used."""
        readers = [reader for name, reader in list(self._readers.items()) if name in self.ours]
        return "; ".join(filter(None, [self._why, *(reader.why for reader in readers)]))

    def propose(self, wanted: str, check: CancelCheck) -> Choose:
        """The asker begins. `conclude` takes the reply."""
        shown = self._show("asker", wanted, check).shown
        return Choose(wanted, shown.card, shown.sample, shown.others, shown.chunk_bytes)

    def answer(self, request: Choose, check: CancelCheck) -> Chosen:
        require_known(request.transport)
        trial = self._show("server", request.transport, check)
        self._agree(trial, *self._prove(trial, request), ())
        shown = trial.shown
        return Chosen(shown.card, self.ours, shown.sample, shown.others, shown.chunk_bytes)

    def conclude(self, wanted: str, reply: Chosen, peer: str) -> None:
        ours, why = self._prove(trial := self._trials[-1], reply)
        self.end_trials()
        if wanted not in ("auto", self._paths.socket.transport) and not (ours or reply.paths):
            raise IncompatibleError(f"transport {wanted!r} cannot reach {peer}: {why}")
        if reply.paths and not ours:
            why = f"pulls use the socket: {why}"
        elif ours and not reply.paths:
            why = "pushes use the socket: the peer may not read our memory"
        self._agree(trial, ours, why, reply.paths)

    def _candidates(self, wanted: str) -> list[Path]:
        paths = self._paths.others
        return [p for p in paths if p.transport == wanted or (wanted == "auto" and p.automatic())]

    def _show(self, side: Side, wanted: str, check: CancelCheck) -> Trial:
        self.end_trials()
        shown = Evidence(chunk_bytes=self._paths.staging.chunk_bytes)
        self._trials.append(trial := Trial(self.session, side, wanted, check, shown))
        for path in self._candidates(wanted):
            path.show(trial)
        return trial

    def _prove(self, trial: Trial, theirs: Choose | Chosen) -> tuple[list[Path], str]:
        """The paths of the first transport that has any."""
        trial.theirs = Evidence(theirs.card, theirs.sample, theirs.others, theirs.chunk_bytes)
        proved, whys = list[Path](), list[str]()
        for path in (candidates := self._candidates(trial.wanted)):
            if proved and path.transport != proved[0].transport:
                break
            try:
                reader = path.prove(trial)
            except UnprovenError as why:
                whys.append(str(why))
            else:
                self._readers.setdefault(path.name, reader)
                proved.append(path)
        if not candidates:
            return [], f"{trial.wanted} was asked for"
        return proved, "; ".join(dict.fromkeys(filter(None, whys)))

    def _agree(self, trial: Trial, ours: list[Path], why: str, theirs: tuple[str, ...]) -> None:
        self._agreed, self._why = trial, why
        self.ours, self.theirs = tuple(path.name for path in ours), theirs
        self.transport = next(self._named(self.ours + theirs), self._paths.socket).transport

    def _named(self, names: Sequence[str]) -> Iterator[Path]:
        return (path for path in self._paths.others if path.name in names)

    def end_trials(self) -> None:
        """The peer has had its time to try our evidence. It does not block."""
        while self._trials:
            self._trials.pop().cleanup.close()

    def stripes(self, move: Move, ours: Memory, theirs: str, *, sending: bool) -> list[Move]:
        """A large move, cut to suit its path. `theirs` is the peer's device. It does not block."""
        how = move, Ends(ours, theirs, sending), self._paths.settings.stripes, self._agreed
        for path in self._named(self.theirs if sending else self.ours):
            if stripes := path.stripes(*how):
                return stripes
        return self._paths.socket.stripes(*how)

    def send(self, source: Runs, names: Sequence[str], channel: Channel) -> Sending:
        """By the first path in `names` that suits `source`, or else the socket."""
        for path in self._named(names) if names else ():
            if sending := path.send(source, channel, self._agreed):
                return sending
        return self._paths.socket.send(source, channel, self._agreed)

    def receive(
        self, offer: Offer | None, target: Runs, channel: Channel, check: CancelCheck
    ) -> tuple[str, bytes]:
        """Fill `target`. Returns the path's name, and the digest that Confirm must repeat."""
        if offer is None:
            return self._paths.socket.name, self._paths.socket.read(None, target, channel, check)
        name = path_name(offer)
        if (reader := self._readers.get(offer.path or name)) is None:
            raise LinkError(f"{channel.name} offered memory by a path that was not agreed")
        return name, reader.read(offer, target, channel, check)

    def tick(self) -> None:
        """It does not block."""
        for reader in list(self._readers.values()):
            reader.tick()

    def close(self) -> None:
        """The link has gone, and none of its connections is at work."""
        self.end_trials()
        self.ours = ()
        while self._readers:
            self._readers.popitem()[1].close()
