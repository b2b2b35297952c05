"""The faults. Each is a generator that yields the seconds to wait before its next step."""

import resource
import signal

from tests.chaos import habits, network
from tests.chaos.engine import CLIENTS, STUCK_S
from tests.chaos.fleet import PEER_TIMEOUT_S

# These are stopped and cut off, but never ended, so whatever they leak adds up.
SURVIVORS = ["p0", "d0", "p0a", "p1a", "d0a", "d1a"]


def _end(number, wanted):
    def fault(fleet, name, seconds):
        fleet.signal(name, number)
        for _ in range(int(STUCK_S / 0.02)):
            if (code := fleet.exit_code(name)) is not None:
                break
            yield 0.02
        if code not in (wanted, -number):  # it may not have set its handlers yet
            fleet.violations.append(f"bad exit: {name} gave {code} after {number.name}")
        yield seconds / 4
        fleet.start(name)

    return fault


def _stop(fleet, name, seconds):
    fleet.signal(name, signal.SIGSTOP)
    yield seconds
    fleet.signal(name, signal.SIGCONT)


def _habit(number):
    def fault(fleet, name, seconds):
        fleet.signal(name, number)
        yield seconds / 4

    return fault


def _fork_and_die(fleet, name, seconds):
    yield from _habit(habits.FORK)(fleet, name, seconds)
    yield from _end(signal.SIGKILL, -signal.SIGKILL)(fleet, name, seconds)


def _no_descriptors(fleet, host, seconds):
    """Cut off too, so that it must make new connections as soon as it can reach anyone."""
    pid, files = fleet.pids[host], resource.RLIMIT_NOFILE
    yield from _partition(fleet, host, seconds)
    soft, hard = resource.prlimit(pid, files)
    if fleet.usage(host)["threads"] > 4:  # it has started, and imports nothing more
        resource.prlimit(pid, files, (fleet.usage(host)["descriptors"] + int(3 * seconds), hard))
        yield seconds / 2
        resource.prlimit(pid, files, (soft, hard))


def _partition(fleet, host, seconds):
    repair = network.unplug(host)
    yield seconds
    repair()


def _one_way(fleet, pair, seconds):
    repair = network.mute(*pair)
    yield seconds
    repair()


_MORTAL_DAEMONS = [host for host in network.HOSTS if host not in SURVIVORS]
_MORTAL_CLIENTS = [name for name in CLIENTS if name not in SURVIVORS]
KINDS = {
    "kill daemon": (_end(signal.SIGKILL, -signal.SIGKILL), _MORTAL_DAEMONS),
    "restart daemon": (_end(signal.SIGTERM, 0), _MORTAL_DAEMONS),
    "kill client": (_end(signal.SIGKILL, -signal.SIGKILL), _MORTAL_CLIENTS),
    "stop daemon": (_stop, list(network.HOSTS)),
    "stop client": (_stop, CLIENTS),
    "fork and kill client": (_fork_and_die, _MORTAL_CLIENTS),
    "close in a signal handler": (_habit(habits.CLOSE), _MORTAL_CLIENTS),
    "interrupts": (_habit(habits.INTERRUPT), CLIENTS),
    "burst": (_habit(habits.BURST), ["p1b", "d1b"]),  # an allocator keeps its peak
    "no descriptors": (_no_descriptors, list(network.HOSTS)),
    "partition": (_partition, list(network.HOSTS)),
    "one-way partition": (_one_way, network.PAIRS + [pair[::-1] for pair in network.PAIRS]),
}


def schedule(rng, count):
    """Every kind in turn, shuffled. Some end before a peer notices, some after every timeout."""
    planned = []
    while len(planned) < count:
        for kind in rng.sample(list(KINDS), len(KINDS)):
            seconds = rng.uniform(0.1, 2.5) * PEER_TIMEOUT_S
            planned.append((kind, rng.choice(KINDS[kind][1]), seconds))
    return planned[:count]
