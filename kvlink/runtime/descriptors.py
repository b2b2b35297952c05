"""Descriptors: how many the process may have, and keeping ours from a forked child."""

import contextlib
import errno
import io
import os
import resource
import select
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from kvlink.errors import CapacityError, KVLinkError

_FEWEST_DESCRIPTORS, _WANTED_DESCRIPTORS = 32, 1 << 16
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOSPC)

T = TypeVar("T")

_owned: "weakref.WeakSet[Any]" = weakref.WeakSet()
_opening = threading.RLock()  # so that no fork falls between a descriptor's making and its entry


class Epoll:
    """`select.epoll`, which no weak reference can name."""

    def __init__(self) -> None:
        self.poller = select.epoll()
        self.close = self.poller.close


def own(make: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """A socket or a file that no forked child keeps open. `make` must not block."""
    with _opening:
        _owned.add(made := make(*arguments, **options))
    return made


def eventfd() -> io.FileIO:
    return own(lambda: io.FileIO(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)))


def _disown() -> None:
    """A child that kept them would keep its parent's port, links and caches alive after it."""
    _opening._at_fork_reinit()  # type: ignore[attr-defined]
    for each in list(_owned):
        with contextlib.suppress(OSError):
            each.close()


os.register_at_fork(
    before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_disown
)


def raise_limit() -> None:
    """The usual soft limit of 1,024 would end at a few hundred links."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    unlimited = resource.RLIM_INFINITY
    wanted = _WANTED_DESCRIPTORS if hard == unlimited else min(hard, _WANTED_DESCRIPTORS)
    if wanted < _FEWEST_DESCRIPTORS:
        raise CapacityError(
            f"cannot start: the limit of open files is {hard}, and a daemon needs "
            f"{_FEWEST_DESCRIPTORS} at the least (ulimit -n)"
        )
    if soft != unlimited and soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextlib.contextmanager
def shortages(what: str) -> Iterator[None]:
    """The system's refusals, as typed errors. Any other exception is a bug, and stays as it is."""
    try:
        yield
    except MemoryError:
        raise CapacityError(f"{what}: out of memory") from None
    except OSError as error:
        kind = CapacityError if error.errno in _SHORTAGES else KVLinkError
        raise kind(f"{what}: {error}") from None
    except RuntimeError as error:
        if "start new thread" not in str(error):
            raise
        raise CapacityError(
            f"{what}: no thread can be made, for lack of memory or by a limit on tasks"
        ) from None
