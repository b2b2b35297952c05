"""Peer addresses, as people type them."""

import functools
import ipaddress
import os
import re

from kvlink.errors import InvalidRequestError

_FORM = re.compile(r"(?:tcp://)?(?:\[([^\[\]\s]+)\]|([\w.*-]*))\s*:\s*([0-9]{1,9})/?", re.I)
_PATH_BYTES = 104  # a unix socket takes 107, and those beside a control socket add a suffix


def split(address: str) -> tuple[str, int]:
    """The host and port of `host:port`, `tcp://host:port` or `[::1]:port`."""
    found = _FORM.fullmatch(address.strip()) if isinstance(address, str) else None
    if found is None:
        raise InvalidRequestError(
            f"{address!r:.200} is not an address: write host:port, or [::1]:port for IPv6"
        )
    host, port = (found[1] or found[2]).lower(), int(found[3])
    if port > 65535:
        raise InvalidRequestError(f"port {port} in {address!r:.200} is above 65535")
    if found[1]:
        try:
            host = str(ipaddress.IPv6Address(found[1]))
        except ValueError:
            raise InvalidRequestError(f"{found[1]!r:.200} is not an IPv6 address") from None
    return ("0.0.0.0" if host in ("", "*") else host), port


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def canonical(address: str) -> str:
    """The one spelling under which a link to `address` is known."""
    return _remembered(address) if isinstance(address, str) else _canonical(address)


def _canonical(address: str) -> str:
    host, port = split(address)
    if port == 0:
        raise InvalidRequestError(f"{address!r:.200} has port 0: give the port the peer printed")
    return join(host, port)


_remembered = functools.lru_cache(maxsize=4096)(_canonical)


def names_loopback(host: str) -> bool:
    """Without a look-up, so of names only `localhost` does."""
    try:
        return is_loopback(host)
    except ValueError:
        return host == "localhost"


def is_loopback(ip: str) -> bool:
    parsed = ipaddress.ip_address(ip)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def endpoint(text: str) -> str:
    """`ipc:///absolute/path` or `tcp://host:port`, from what a person typed."""
    text = os.fspath(text).strip() if isinstance(text, str | os.PathLike) else ""
    if text.lower().startswith("tcp://"):
        return f"tcp://{join(*split(text))}"
    path = text.removeprefix("ipc://")
    if not path or "://" in path or path[0] in "@*" or (path == text and "/" not in path):
        raise InvalidRequestError(
            f"{text!r:.200} is not a control endpoint: write ipc:///path or tcp://host:port"
        )
    path = os.path.abspath(os.path.expanduser(path))
    if len(os.fsencode(path)) > _PATH_BYTES or "\0" in path:
        raise InvalidRequestError(f"a control path holds {_PATH_BYTES} bytes: {path!r:.200}")
    return f"ipc://{path}"
