"""Init: both ends settle the version and prove the secret, on every connection.

Each proof covers both ends' fresh nonces, so a recorded one is useless. The asker proves first:
a stranger who connects learns nothing to guess the secret from. With TLS, all of it is encrypted.
"""

import hmac
import secrets
import ssl
from collections.abc import Callable

from kvlink import address, errors
from kvlink.entity.entity import Entity, M, unexpected
from kvlink.errors import AuthError, IncompatibleError, KVLinkError, LinkError
from kvlink.fsm import Event, State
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


class _Greeting:
    def __init__(self, entity: Entity) -> None:
        entity.require(State.Init)
        self._channel, self.secret = entity.channel, entity.context.settings.secret
        self._transcript = b""

    def send(self, message: Message) -> None:
        body = protocol.encode(message)
        self._transcript += body
        self._channel.send(body)

    def receive_any(self) -> Message:
        body = self._channel.receive(_MAX_BYTES, skip=False)
        self._transcript += body
        return protocol.decode(body)

    def receive(self, kind: type[M]) -> M:
        return self.require(self.receive_any(), kind)

    def require(self, message: Message, kind: type[M]) -> M:
        if isinstance(message, Refusal):
            raise errors.from_peer(message.kind, f"{self._channel.name} refused: {message.text}")
        if not isinstance(message, kind):
            raise unexpected(self._channel, message, kind)
        return message

    def mac(self, side: bytes) -> bytes:
        """Of everything said so far."""
        if self.secret is None:
            return b""
        return hmac.digest(self.secret.encode(), side + self._transcript, "sha256")


def greet(entity: Entity, session: bytes, *, first: bool) -> Identity:
    """The asker's side. Returns what the peer says of itself."""
    talk, name = _Greeting(entity), entity.channel.name
    versions = protocol.VERSION, protocol.OLDEST_VERSION
    if (tls := entity.context.tls) is not None:
        talk.send(StartTls())
        talk.receive(Done)
        _secure(entity, tls.asker, address.split(name)[0])
        talk.receive(Done)  # TLS 1.3 tells us only now if our certificate was refused
    nonce, checksum = secrets.token_bytes(16), entity.context.settings.checksum
    talk.send(Hello(*versions, entity.context.identity, session, first, nonce, checksum))
    challenge = talk.receive(Challenge)
    _agree(challenge.version, challenge.version)
    if challenge.has_secret != (talk.secret is not None):
        ours, theirs = ("none", "one") if challenge.has_secret else ("one", "none")
        raise AuthError(f"both ends need the same secret: {name} has {theirs}, and we have {ours}")
    if checksum and not challenge.checksum:
        raise IncompatibleError(f"{name} did not agree to the checksum")
    talk.send(Proof(talk.mac(b"asker")))
    expected = talk.mac(b"server")
    welcome = talk.receive(Welcome)
    if not hmac.compare_digest(welcome.mac, expected):
        raise AuthError(f"{name} did not prove the secret")
    entity.channel.checksum = challenge.checksum
    entity.step(Event.greet)
    return welcome.identity


def welcome(entity: Entity, admit: Callable[[Hello], None]) -> None:
    """The server's side. `admit` raises to refuse an asker that has proved the secret."""
    talk = _Greeting(entity)
    try:
        hello = _opening(entity, talk)
        checksum = hello.checksum or entity.context.settings.checksum
        version = _agree(hello.version, hello.oldest_version)
        talk.send(Challenge(version, secrets.token_bytes(16), talk.secret is not None, checksum))
        expected = talk.mac(b"asker")
        if not hmac.compare_digest(talk.receive(Proof).mac, expected):
            raise AuthError("the secret is wrong")
        admit(hello)
    except KVLinkError as error:
        if entity.channel.error is None:
            try:
                talk.send(Refusal.of(error))
            except LinkError:
                raise error from None
        raise
    talk.send(Welcome(entity.context.identity, talk.mac(b"server")))
    entity.channel.checksum = checksum
    entity.step(Event.greet)


def _opening(entity: Entity, talk: _Greeting) -> Hello:
    message, tls = talk.receive_any(), entity.context.tls
    if isinstance(message, StartTls):
        if tls is None:
            raise AuthError("both ends need TLS, and only the end that dialled has it")
        talk.send(Done())
        try:
            _secure(entity, tls.server, None)
        except KVLinkError as error:  # TLS has told the asker why, and can carry nothing more
            entity.channel.error = error
            raise
        talk.send(Done())
        return talk.receive(Hello)
    if tls is not None:
        raise AuthError("both ends need TLS, and the end that dialled has no tls_cert")
    return talk.require(message, Hello)


def _secure(entity: Entity, context: ssl.SSLContext, host: str | None) -> None:
    with entity.context.lock:  # a wrap that fails closes the descriptor
        entity.context.runtime.unwatch(entity.channel)
    entity.channel.secure(context, host)


def _agree(newest: int, oldest: int) -> int:
    version = min(newest, protocol.VERSION)
    if version < max(oldest, protocol.OLDEST_VERSION):
        raise IncompatibleError(
            f"protocol versions differ: one end speaks {oldest} to {newest}, "
            f"the other {protocol.OLDEST_VERSION} to {protocol.VERSION}"
        )
    return version
