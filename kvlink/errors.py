"""Every error kvlink raises. Messages say what was asked, what was found and what to do."""


class KVLinkError(Exception):
    """The base of all kvlink errors."""


class NotFoundError(KVLinkError):
    """No such key, cache or link."""


class InvalidRequestError(KVLinkError, ValueError):
    """The request is wrong in itself, or breaks a limit."""


class IncompatibleError(KVLinkError):
    """The two sides hold different things, or speak different versions."""


class BusyError(KVLinkError):
    """A queue or table is full. The same request may work later."""


class CapacityError(KVLinkError):
    """The memory cannot be had."""


class NoBuffersError(CapacityError):
    """Staging buffers could not be made, so none of a stripe's bytes has moved."""


class LinkError(KVLinkError):
    """The peer cannot be reached, or the connection to it broke."""


class AuthError(KVLinkError):
    """One end did not prove the secret, or TLS refused it."""


class DeadlineError(KVLinkError):
    """The operation did not end within its `timeout_s`."""


class CancelledError(KVLinkError):
    """The operation was cancelled."""


class ClosedError(KVLinkError):
    """The client is closed, or its daemon has gone."""


_BY_NAME = {kind.__name__: kind for kind in KVLinkError.__subclasses__()}


def rebuild(kind: str, text: str) -> KVLinkError:
    """The error that another process described. A kind from a later version becomes the base."""
    return _BY_NAME.get(kind, KVLinkError)(printable(text))


def from_peer(kind: str, text: str) -> KVLinkError:
    """A peer's error. To our callers `ClosedError` would say that their own daemon has gone."""
    return rebuild(LinkError.__name__ if kind == ClosedError.__name__ else kind, text)


def typed(error: Exception) -> KVLinkError:
    """Any exception as the error that a handle reports.

    Errors are kept, and a traceback would keep its frames, with the memory that they map. So only
    that of a bug stays.
    """
    if isinstance(error, KVLinkError | MemoryError | OSError):
        error.__traceback__ = error.__context__ = None
    if isinstance(error, KVLinkError):  # a handle reports only the public classes
        public = next((kind for kind in _BY_NAME.values() if isinstance(error, kind)), type(error))
        return error if type(error) is public else public(*error.args)
    wrapped: KVLinkError
    if isinstance(error, MemoryError):
        wrapped = CapacityError(f"out of memory: {error}")
    elif isinstance(error, OSError):
        wrapped = LinkError(error.strerror or str(error))
    else:
        wrapped = KVLinkError(f"unexpected {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped


def printable(text: str) -> str:
    """Text with control characters escaped, so that it stays text in a log or a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
