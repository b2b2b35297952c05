"""Init: both ends settle the version and prove the secret, on every connection.

Each proof covers both ends' fresh nonces, so a recorded one is useless. The asker proves first:
a stranger who connects learns nothing to guess the secret from.
"""

import hmac
import secrets
from collections.abc import Callable

from kvlink import errors, protocol
from kvlink.entity.entity import Entity, M, unexpected
from kvlink.errors import AuthError, IncompatibleError, KVLinkError, LinkError
from kvlink.fsm import Event, State
from kvlink.protocol import Challenge, Hello, Identity, Message, Proof, Refusal, Welcome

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

    def receive(self, kind: type[M]) -> M:
        body = self._channel.receive(_MAX_BYTES, skip=False)
        self._transcript += body
        message = protocol.decode(body)
        if isinstance(message, Refusal):
            raise errors.rebuild(message.kind, f"{self._channel.name} refused: {message.text}")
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
    talk.send(Hello(*versions, entity.context.identity, session, first, secrets.token_bytes(16)))
    challenge = talk.receive(Challenge)
    _agree(challenge.version, challenge.version)
    if challenge.has_secret != (talk.secret is not None):
        ours, theirs = ("none", "one") if challenge.has_secret else ("one", "none")
        raise AuthError(f"both ends need the same secret: {name} has {theirs}, and we have {ours}")
    talk.send(Proof(talk.mac(b"asker")))
    expected = talk.mac(b"server")
    welcome = talk.receive(Welcome)
    if not hmac.compare_digest(welcome.mac, expected):
        raise AuthError(f"{name} did not prove the secret")
    entity.step(Event.greet)
    return welcome.identity


def welcome(entity: Entity, admit: Callable[[Hello], None]) -> None:
    """The server's side. `admit` raises to refuse an asker that has proved the secret."""
    talk = _Greeting(entity)
    try:
        hello = talk.receive(Hello)
        version = _agree(hello.version, hello.oldest_version)
        talk.send(Challenge(version, secrets.token_bytes(16), talk.secret is not None))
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
    entity.step(Event.greet)


def _agree(newest: int, oldest: int) -> int:
    version = min(newest, protocol.VERSION)
    if version < max(oldest, protocol.OLDEST_VERSION):
        raise IncompatibleError(
            f"protocol versions differ: one end speaks {oldest} to {newest}, "
            f"the other {protocol.OLDEST_VERSION} to {protocol.VERSION}"
        )
    return version
