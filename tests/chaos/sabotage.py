"""`python -m tests.chaos.sabotage BUG serve`: a daemon with a bug that a run has to find."""

import itertools
import os
import sys

from kvlink.cache.key_table import Keys
from kvlink.cache.manager import CacheManager
from kvlink.daemon.session import Session
from kvlink.errors import CancelledError
from kvlink.store.folder import Folder
from kvlink.types import TransferResult


def _wrap(owner, name, wrapper):
    real = getattr(owner, name)
    setattr(owner, name, lambda *args: wrapper(real, *args))


def early_release():
    """A lease's handle ends when its reader arrives."""

    def lease(real, *args):
        key = real(*args)
        outcome, key.outcome = key.outcome, "pulled"
        key.ended.fire()
        key.outcome = outcome
        return key

    _wrap(Keys, "lease", lease)


def early_failure():
    """A pull is reported as cancelled, and goes on."""

    def start(real, session, id, call):
        real(session, id, call)
        if type(call).__name__ == "Pull" and id % 10 == 0:
            session._send(id, CancelledError("the pull was cancelled"))

    _wrap(Session, "handle", start)


def unread_chunk():
    """A chunk that is on disk is served from its new slot, which still holds another."""
    _wrap(Folder, "read", lambda *_: None)


def lost_answer():
    """One success in a hundred is never reported."""
    successes = itertools.count(1)

    def answer(real, session, id, outcome):
        if not isinstance(outcome, TransferResult) or next(successes) % 100:
            real(session, id, outcome)

    _wrap(Session, "_answer", answer)


def kept_cache():
    """A dead client's cache is never freed."""
    _wrap(CacheManager, "free", lambda *_: None)


def kept_descriptor():
    """A descriptor stays open for each client that has gone."""
    _wrap(Session, "close", lambda real, *args: (os.dup(2), real(*args)))


BUGS = {
    bug.__name__.replace("_", "-"): bug
    for bug in (
        early_release,
        early_failure,
        unread_chunk,
        lost_answer,
        kept_cache,
        kept_descriptor,
    )
}

if __name__ == "__main__":
    from kvlink.cli import main

    BUGS[sys.argv.pop(1)]()
    main()
