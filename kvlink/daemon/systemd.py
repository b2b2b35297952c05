"""The service's side of systemd's notify socket: see sd_notify(3) and sd_watchdog_enabled(3)."""

import logging
import os
import socket

log = logging.getLogger(__name__)


def send(*lines: str) -> None:
    """Tell systemd, if it is listening. This never blocks, and a failure is only logged."""
    path = os.environ.get("NOTIFY_SOCKET")
    if not path:
        return
    address = "\0" + path[1:] if path.startswith("@") else path
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, address)
    except OSError as error:
        log.warning("cannot notify systemd at %r: %s", path, error)


def ping_interval_s() -> float | None:
    """How often to send WATCHDOG=1, or None where no watchdog waits for this process."""
    pid, usec = str(os.getpid()), os.environ.get("WATCHDOG_USEC", "")
    if os.environ.get("WATCHDOG_PID", pid) != pid or not usec.isdecimal() or not int(usec):
        return None
    # A quarter of the limit, so that one missed ping does not end the daemon.
    return min(int(usec) / 4e6, 60.0)
