"""What a daemon needs of its process, and the one line that says what it lacked."""

import contextlib
import errno
import resource
from collections.abc import Iterator

from kvlink.errors import CapacityError, KVLinkError

_FEWEST_DESCRIPTORS, _WANTED_DESCRIPTORS = 32, 1 << 16
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOSPC)


def allow_descriptors() -> None:
    """The usual soft limit of 1,024 would end at a few hundred links."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    unlimited = resource.RLIM_INFINITY
    wanted = _WANTED_DESCRIPTORS if hard == unlimited else min(hard, _WANTED_DESCRIPTORS)
    if wanted < _FEWEST_DESCRIPTORS:  # libzmq aborts the process when it runs out as it starts
        raise CapacityError(
            f"cannot start: the limit of open files is {hard}, and a daemon needs "
            f"{_FEWEST_DESCRIPTORS} at the least (ulimit -n)"
        )
    if soft != unlimited and soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """The system's refusals, as typed errors. Any other exception is a bug, and stays as it is."""
    try:
        yield
    except MemoryError:
        raise CapacityError("cannot start: out of memory") from None
    except OSError as error:
        kind = CapacityError if error.errno in _SHORTAGES else KVLinkError
        raise kind(f"cannot start: {error}") from None
    except RuntimeError as error:
        if "start new thread" not in str(error):
            raise
        raise CapacityError(
            "cannot start: no thread can be made, for lack of memory or by a limit on tasks"
        ) from None
