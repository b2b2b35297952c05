"""Faults at a chosen message of the protocol, on any transport."""

import contextlib
import re
import threading

from kvlink.wire.peer import Data, Fetched
from tests.support.nodes import WAIT_S


def at(relay, kind, action):
    """Call `action` before the relay passes on any message of this kind."""
    kinds = (Data, Fetched) if kind is Data else (kind,)  # each heads the KV of a pull
    tag = b"[%s]" % re.escape(bytes(each.__struct_config__.tag for each in kinds))
    frame = re.compile(b"KVLK....[\x90-\x9f]" + tag, re.DOTALL)

    def watch(chunk, inbound):
        if frame.search(chunk):
            action()
        return chunk

    relay.corrupt(watch)


@contextlib.contextmanager
def withheld(relay, kind):
    """Hold back each stream at a message of this kind. Gives a wait for the first of them."""
    came, free = threading.Event(), threading.Event()

    def hold():
        came.set()
        free.wait()

    def wait():
        assert came.wait(WAIT_S), f"no {kind.__name__} came"

    at(relay, kind, hold)
    try:
        yield wait
    finally:
        free.set()
