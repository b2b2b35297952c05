"""Init: both ends settle the version and prove the secret, on every connection.

Each proof covers both ends' fresh nonces, so a recorded one is useless. The asker proves first:
a stranger who connects learns nothing to guess the secret from. With TLS, all of it is encrypted.
"""

import contextlib
import hmac
import secrets
import ssl
from typing import TypeVar

from kvlink import address, errors
from kvlink.entity.entity import Asker, Entity, Serving
from kvlink.errors import AuthError, IncompatibleError, KVLinkError, LinkError
from kvlink.runtime.tls import Tls
from kvlink.settings import Settings
from kvlink.wire import peer as protocol
from kvlink.wire.peer import (
    Challenge,
    Done,
    Hello,
    Identity,
    Message,
    Proof,
    Refusal,
    StartTls,
    Welcome,
)

_MAX_BYTES = 8192  # of a message from someone who has proved nothing yet


M = TypeVar("M", bound=Message)


class Handshake:
    def __init__(self, entity: Entity, settings: Settings, tls: Tls | None) -> None:
        self._entity, self._channel, self._tls = entity, entity.channel, tls
        self._secret, self._checksum = settings.secret, settings.checksum
        self._second_secret, self._transcript = settings.second_secret, b""

    def greet(self, entity: Asker, identity: Identity) -> None:
        """The asker's side."""
        name, versions = self._channel.name, (protocol.VERSION, protocol.OLDEST_VERSION)
        if self._tls is not None:
            self._send(StartTls())
            self._receive(Done)
            self._secure(self._tls.asker, address.split(name)[0])
            self._receive(Done)  # TLS 1.3 tells us only now if our certificate was refused
        session, nonce = entity.route.session, secrets.token_bytes(16)
        self._send(Hello(*versions, identity, session, entity.first, nonce, self._checksum))
        challenge = self._receive(Challenge)
        version = _agree(challenge.version, challenge.version)
        if challenge.has_secret != (self._secret is not None):
            ours, theirs = ("none", "one") if challenge.has_secret else ("one", "none")
            raise AuthError(
                f"both ends need the same secret: {name} has {theirs}, and we have {ours}"
            )
        if self._checksum and not challenge.checksum:
            raise IncompatibleError(f"{name} did not agree to the checksum")
        self._send(Proof(self._mac(b"asker")))
        expected = self._mac(b"server")
        welcome = self._receive(Welcome)
        if not hmac.compare_digest(welcome.mac, expected):
            raise AuthError(f"{name} did not prove the secret")
        entity.welcomed(welcome)
        self._channel.version, self._channel.checksum = version, challenge.checksum

    def welcome(self, entity: Serving, identity: Identity) -> None:
        """The server's side."""
        try:
            hello = self._opening()
            checksum = hello.checksum or self._checksum
            version = _agree(hello.version, hello.oldest_version)
            has_secret = self._secret is not None
            self._send(Challenge(version, secrets.token_bytes(16), has_secret, checksum))
            self._require_proof()
            entity.join(hello)
        except KVLinkError as error:
            if self._channel.error is None:
                with contextlib.suppress(LinkError):
                    self._send(Refusal.of(error))
            raise
        self._send(Welcome(identity, self._mac(b"server")))
        self._channel.version, self._channel.checksum = version, checksum

    def _require_proof(self) -> None:
        """We then prove the same one of our secrets that the asker did."""
        said, proof = self._transcript, self._receive(Proof).mac
        for secret in (self._secret, self._second_secret or self._secret):
            if hmac.compare_digest(proof, _mac(secret, b"asker" + said)):
                self._secret = secret
                return
        raise AuthError("the secret is wrong")

    def _opening(self) -> Hello:
        message = self._receive(Message)
        if isinstance(message, StartTls):
            if self._tls is None:
                raise AuthError("both ends need TLS, and only the end that dialled has it")
            self._send(Done())
            try:
                self._secure(self._tls.server, None)
            except KVLinkError as error:  # TLS has told the asker why, and can carry nothing more
                self._channel.error = error
                raise
            self._send(Done())
            return self._receive(Hello)
        if self._tls is not None:
            raise AuthError("both ends need TLS, and the end that dialled has no tls_cert")
        return self._require(message, Hello)

    def _secure(self, context: ssl.SSLContext, host: str | None) -> None:
        with self._entity.runtime.lock:  # a wrap that fails closes the descriptor
            self._entity.runtime.unwatch(self._channel)
        self._channel.secure(context, host)

    def _send(self, message: Message) -> None:
        body = protocol.encode(message)
        self._transcript += body
        self._channel.send(body)

    def _receive(self, kind: type[M]) -> M:
        body = self._channel.receive(_MAX_BYTES, skip=False)
        self._transcript += body
        return self._require(protocol.decode(body), kind)

    def _require(self, message: Message, kind: type[M]) -> M:
        name = self._channel.name
        if isinstance(message, Refusal):
            raise errors.from_peer(message.kind, f"{name} refused: {message.text}")
        if not isinstance(message, kind):
            raise LinkError(f"{name} sent {type(message).__name__} in place of {kind.__name__}")
        return message

    def _mac(self, side: bytes) -> bytes:
        """Of everything said so far."""
        return _mac(self._secret, side + self._transcript)


def _mac(secret: str | None, text: bytes) -> bytes:
    return b"" if secret is None else hmac.digest(secret.encode(), text, "sha256")


def _agree(newest: int, oldest: int) -> int:
    version = min(newest, protocol.VERSION)
    if version < max(oldest, protocol.OLDEST_VERSION):
        raise IncompatibleError(
            f"protocol versions differ: one end speaks {oldest} to {newest}, "
            f"the other {protocol.OLDEST_VERSION} to {protocol.VERSION}"
        )
    return version
