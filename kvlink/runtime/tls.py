"""Mutual TLS: a daemon's certificate, and the authority that it trusts."""

import functools
import ssl
from typing import NamedTuple, NoReturn

from kvlink.errors import AuthError, InvalidRequestError, KVLinkError, LinkError
from kvlink.settings import Settings

_ABOUT_CERTIFICATES = ("CERTIFICATE", "UNKNOWN_CA", "DECRYPT_ERROR")


class Tls(NamedTuple):
    asker: ssl.SSLContext
    server: ssl.SSLContext


def load(settings: Settings) -> Tls | None:
    cert, key, ca = settings.tls_cert, settings.tls_key, settings.tls_ca
    paths = {"tls_cert": cert, "tls_key": key, "tls_ca": ca}
    if cert is None and key is None and ca is None:
        return None
    if not (cert and key and ca):
        missing = " and ".join(name for name, path in paths.items() if not path)
        raise InvalidRequestError(f"TLS needs tls_cert, tls_key and tls_ca: set {missing} too")
    for name, path in paths.items():
        try:
            open(str(path), "rb").close()  # OpenSSL would not say which
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InvalidRequestError(f"cannot read {name} {path!r}: {cause}") from None
    tls = Tls(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    for context in tls:
        _configure(context, cert, key, ca)
    tls.server.num_tickets = 0  # every connection shows its certificate
    return tls


def _configure(context: ssl.SSLContext, cert: str, key: str, ca: str) -> None:
    context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
    # We end waits by closing half a connection, and our own frames show a stream that is cut short.
    context.options |= getattr(ssl, "OP_IGNORE_UNEXPECTED_EOF", 0)
    try:
        context.load_verify_locations(ca)
    except ssl.SSLError:
        raise InvalidRequestError(f"tls_ca {ca!r} holds no PEM certificate") from None
    try:
        context.load_cert_chain(cert, key, functools.partial(_no_password, key))
    except ssl.SSLError as error:
        why = _words(error) if error.reason else "one of them is not the PEM that it should be"
        raise InvalidRequestError(
            f"cannot use tls_cert {cert!r} with tls_key {key!r}: {why}"
        ) from None


def _no_password(key: str) -> NoReturn:
    """Or else OpenSSL asks on the terminal."""
    raise InvalidRequestError(f"tls_key {key!r} is encrypted: give a key with no passphrase")


def is_alert(error: Exception | None) -> bool:
    """Whether the peer has said that it is giving the connection up."""
    return isinstance(error, ssl.SSLError) and "ALERT" in (getattr(error, "reason", None) or "")


def explain(error: ssl.SSLError, peer: str) -> KVLinkError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return AuthError(f"the TLS certificate of {peer} is refused: {error.verify_message}")
    if any(word in (getattr(error, "reason", None) or "") for word in _ABOUT_CERTIFICATES):
        if is_alert(error):
            return AuthError(f"{peer} refused our TLS certificate: {_words(error)}")
        return AuthError(f"TLS with {peer} failed: {_words(error)}")
    return LinkError(f"the TLS connection to {peer} broke: {_words(error)}")


def _words(error: ssl.SSLError) -> str:
    reason: str | None = getattr(error, "reason", None)
    return reason.lower().replace("_", " ") if reason else str(error)
