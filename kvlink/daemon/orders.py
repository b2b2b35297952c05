"""A client's calls that steer the daemon as a whole. Everything here runs under the lock."""

import logging

from msgspec.structs import replace

from kvlink.daemon import sleeping
from kvlink.daemon.core import Core
from kvlink.daemon.stopping import Abort
from kvlink.entity.operation import Operation
from kvlink.errors import InvalidRequestError, KVLinkError
from kvlink.settings import ROLES
from kvlink.wire import control as calls

log = logging.getLogger("kvlink")

_LOOK_S = 0.002


class Order(Operation):
    _working = False  # on a cache's memory, off the lock

    def begin(self, core: Core, call: calls.Order) -> None:
        match call:
            case calls.Pause():
                core.context.admission.pause(call.paused)
                log.info("paused" if call.paused else "resumed")
                self.succeed(None)
            case calls.SwitchRole():
                _switch_role(core, call.role)
                self.succeed(None)
            case calls.Abort():
                self._abort(core, call.keys)
            case calls.Drain():
                self._drain(core, call.grace_s)
            case calls.Sleep():
                turn = sleeping.sleep if call.asleep else sleeping.wake
                turn(core, core.context.caches.find(call.cache_id), self._turned)
                self._working = not self.outcome

    def _abort(self, core: Core, keys: tuple[str, ...] | None) -> None:
        for key in keys or ():
            core.context.keys.check_name(key)
        abort = Abort(core, None if keys is None else set(keys), "by an operator")
        found, asked = set(abort.names), dict.fromkeys(abort.names if keys is None else keys)
        report = {
            "aborted": [key for key in asked if key in found],
            "not_found": [key for key in asked if key not in found],
        }

        def look() -> None:
            if abort.over():
                self.succeed(calls.Report(report))
            elif not self.outcome:
                self.context.after(_LOOK_S, look)

        self.what = "the abort"
        look()

    def _drain(self, core: Core, grace_s: float | None) -> None:
        def drained() -> None:
            self.succeed(calls.Report({"aborted": core.drain.aborted}))

        core.drain.begin(grace_s)
        if core.drain.done:
            drained()
        else:
            core.drain.waiting.append(drained)

    def _turned(self, error: KVLinkError | None) -> None:
        self._working = False
        self.succeed(error)

    def busy(self) -> bool:
        return self._working


def _switch_role(core: Core, role: str) -> None:
    if role not in ROLES:
        raise InvalidRequestError(f"the role cannot be {role!r:.80}: choose {', '.join(ROLES)}")
    core.context.identity = replace(core.context.identity, role=role)
    log.info("the role is now %s", role)
    peers = [link.peer for link in core.links.by_address.values() if link.peer is not None]
    for peer in peers + [guest.peer for guest in core.server.guests.values()]:
        peer.tell_role()
