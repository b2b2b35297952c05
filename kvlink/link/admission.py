"""Whether a daemon takes new work. What it has taken goes on either way."""

from kvlink.errors import BusyError, printable


class Admission:
    def __init__(self, name: str) -> None:
        self._name = printable(name)
        self.paused = False
        self.draining = False  # for good, and never paused as well

    def require_unpaused(self) -> None:
        """For a pull of what is published, which a draining daemon still serves."""
        if self.paused:
            raise BusyError(f"{self._name} is paused, and takes no new work until it is resumed")

    def require_open(self) -> None:
        self.require_unpaused()
        if self.draining:
            raise BusyError(f"{self._name} is draining, and takes no new work: use another daemon")

    def pause(self, paused: bool) -> None:
        if self.draining:
            raise BusyError(f"{self._name} is draining, so it cannot be paused or resumed")
        self.paused = paused

    def drain(self) -> None:
        self.paused, self.draining = False, True
