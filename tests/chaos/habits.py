"""What real engines do to kvlink. A client does each when it gets that one's signal."""

import contextlib
import os
import signal
import time

import kvlink
from tests.chaos import network

FORK, CLOSE, INTERRUPT, BURST = SIGNALS = [signal.SIGRTMIN + n for n in range(4)]
QUEUED = 512  # the daemons' max_queued_transfers
_CHILD_S = 60.0  # longer than a run waits for what a dead client held


def adopt(engine):
    """Forks and closes happen in the handler, so at any point of any call."""
    signal.signal(FORK, lambda *_: _fork(engine))
    signal.signal(CLOSE, lambda *_: engine.node and engine.node.close())
    signal.signal(INTERRUPT, lambda *_: engine.events.put(_interrupt))
    signal.signal(BURST, lambda *_: engine.events.put(_burst))


def _fork(engine):
    if not os.fork():
        engine.socket.close()
        time.sleep(_CHILD_S)
        os._exit(0)


def _interrupt(engine, region):
    """Its keys must end by themselves, which the run checks at rest."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(50):
        with contextlib.suppress(KeyboardInterrupt):
            try:
                signal.setitimer(signal.ITIMER_REAL, engine.rng.uniform(1e-5, 2e-3))
                for _ in range(20):
                    with contextlib.suppress(kvlink.BusyError):
                        engine.node.publish(os.urandom(8).hex(), region, ttl_s=0.2).cancel()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)


def _burst(engine, region):
    """More pulls at once than a link queues, all of a key that is not there."""
    peer = network.address(engine.rng.choice(engine.peers)[:2])
    pulls = [engine.node.pull(peer, "absent", region, timeout_s=2) for _ in range(2 * QUEUED)]
    for pull in pulls:
        engine.excuse(pull.exception(), "a pull of a burst")
