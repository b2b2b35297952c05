"""The client's calls that steer its daemon as a whole."""

from collections.abc import Iterable

from kvlink.client import arguments
from kvlink.client.arguments import DAEMON_S
from kvlink.client.home import Home
from kvlink.errors import InvalidRequestError
from kvlink.types import at_most
from kvlink.wire import control as calls

_MAX_KEYS = 1 << 20
_DRAIN_S = 1e9  # for the default grace period, which only the daemon knows


class Controls:
    """A part of `Client`."""

    _home: Home

    def pause(self) -> None:
        """Refuse new keys and transfers, ours and peers', with BusyError. Running ones go on."""
        self._home.wait(calls.Pause(DAEMON_S, True), DAEMON_S)

    def resume(self) -> None:
        """Take new work again."""
        self._home.wait(calls.Pause(DAEMON_S, False), DAEMON_S)

    def abort(
        self, keys: str | Iterable[str] | None = None, *, all: bool = False
    ) -> dict[str, list[str]]:
        """End keys and their transfers, or with `all` every key and transfer, and wait for that.

        Returns the keys as {"aborted": [...], "not_found": [...]}.
        """
        if (keys is None) != bool(all):
            raise InvalidRequestError("abort takes either keys or all=True")
        names = None
        if keys is not None:
            several = isinstance(keys, Iterable) and not isinstance(keys, str | bytes)
            given = at_most("keys", keys, _MAX_KEYS) if several else [keys]
            names = tuple(arguments.text("a key", key) for key in given)  # type: ignore[arg-type]
        report: calls.Report = self._home.wait(calls.Abort(DAEMON_S, names), DAEMON_S)
        return report.data

    def drain(self, grace_s: float | None = None) -> dict[str, list[str]]:
        """Take no new work, and wait until every key and transfer has ended. `serve` then exits.

        What outlasts `grace_s`, by default the setting `drain_grace_s`, is aborted. Returns those
        keys as {"aborted": [...]}.
        """
        if grace_s is not None:
            grace_s = 0.0 if grace_s == 0 else arguments.seconds("grace_s", grace_s)
        wait_s = _DRAIN_S if grace_s is None else min(_DRAIN_S, grace_s + arguments.DAEMON_S)
        report: calls.Report = self._home.wait(calls.Drain(wait_s, grace_s), wait_s)
        return report.data

    def switch_role(self, role: str) -> None:
        """Show peers another role: "prefill", "decode" or "mixed". Links and keys stay."""
        self._home.wait(calls.SwitchRole(DAEMON_S, arguments.text("role", role)), DAEMON_S)
