"""A peer: one life of a link, as either end sees it. Nothing here outlives that life.

Its first connection is the pulse, which carries only 8-byte words, both ways: beats, and news
that nobody should hold a connection to wait for.
"""

import contextlib
import struct
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from msgspec.structs import replace

from kvlink.entity.context import Context
from kvlink.entity.entity import Entity
from kvlink.errors import KVLinkError, LinkError
from kvlink.settings import ROLES
from kvlink.transport import Route
from kvlink.wire.peer import Identity, Layout

_WORD = struct.Struct("<Q")
_VALUE_BITS = 56
_BEATS = 4  # missed before a peer counts as silent
_LINKS_AT_FULL_RATE = 400  # more links beat more slowly, which bounds an idle daemon's work


class Word(IntEnum):
    beat = 1  # with the milliseconds until the next
    ticket = 2  # a key that was asked about has changed
    ended = 3  # the asker has given up this transfer
    bye = 4  # unlinked on purpose: do not come back
    role = 5  # with the index of its new one


class Peer:
    def __init__(self, context: Context, session: bytes, address: str) -> None:
        self.context, self.session, self.address = context, session, address
        self.identity = Identity("", "", "", "")
        self.entities: dict[Entity, None] = {}
        self.pulse: Entity | None = None
        self.route = Route(context.paths, session)
        self.layouts: dict[tuple[int, str], Layout] = {}  # of its caches, by id and tag
        self.tickets: dict[int, Callable[[], None]] = {}
        self.watched: set[tuple[str, int]] = set()  # our keys that it waits on, with its tickets
        self.error: KVLinkError | None = None  # why it ended
        self.said_bye = False
        self.serving = False  # transfers of its, which it may give up at any moment
        self.on_lost: Callable[[KVLinkError], None] | None = None
        self.on_ended: Callable[[int], None] | None = None
        self._heard = self._next_beat = context.now()
        self._patience_s = context.settings.peer_timeout_s
        self._partial = b""
        self._shown = context.identity  # the handshake says this of us, or something later

    def start_pulse(self, entity: Entity) -> None:
        self.pulse, entity.owned = entity, False
        entity.channel.socket.setblocking(False)
        self._heard = self.context.now()
        self.listen()
        self.tell_role()
        self.tick(self._heard)

    def listen(self) -> None:
        """Hear words as they come while one may be urgent. Else they wait for the next beat."""
        if self.pulse is not None:
            readable = bool(self.tickets) or self.serving
            self.context.runtime.watch(self.pulse.channel, self._woken, readable=readable)

    def _woken(self) -> None:
        with self.context.lock:
            self._hear()
            self.listen()

    def say(self, word: Word, value: int = 0) -> None:
        """If the pulse has broken, the peer is lost, but only after the caller has returned."""
        if self.pulse is not None:
            try:
                value &= (1 << _VALUE_BITS) - 1
                self.pulse.channel.send_now(_WORD.pack(word << _VALUE_BITS | value))
            except KVLinkError as error:
                self.pulse.channel.interrupt(error)

    def tell_role(self) -> None:
        if self.pulse is not None and self._shown is not self.context.identity:
            self._shown = self.context.identity
            self.say(Word.role, ROLES.index(self._shown.role))

    def _hear(self) -> None:
        if self.pulse is None:
            return
        try:
            data = self.pulse.channel.receive_now()
        except KVLinkError as error:
            self.lose(error)
            return
        if not data:
            return
        self._heard, data = self.context.now(), self._partial + data
        whole = len(data) - len(data) % _WORD.size
        self._partial = data[whole:]
        for (word,) in _WORD.iter_unpack(data[:whole]):
            self._obey(*divmod(word, 1 << _VALUE_BITS))

    def _obey(self, word: int, value: int) -> None:
        if word == Word.beat:
            self._patience_s = max(self.context.settings.peer_timeout_s, _BEATS * value / 1000)
        elif word == Word.ticket and (tell := self.tickets.pop(value, None)):
            tell()
        elif word == Word.ended and self.on_ended is not None:
            self.on_ended(value)
        elif word == Word.role and value < len(ROLES):
            self.identity = replace(self.identity, role=ROLES[value])
        elif word == Word.bye:
            self.said_bye = True
            self.lose(LinkError(f"{self.address} has unlinked"))

    def tick(self, now: float) -> None:
        if now < self._next_beat:
            return
        crowd = max(1.0, self.context.link_count / _LINKS_AT_FULL_RATE)
        interval_s = self.context.settings.peer_timeout_s / _BEATS * crowd
        self._next_beat = now + interval_s * 0.9
        self._hear()
        if now - self._heard > self._patience_s:
            self.lose(LinkError(f"{self.address} has been silent for {now - self._heard:.1f} s"))
        self.say(Word.beat, int(interval_s * 1000))
        self.route.tick()

    def lose(self, error: KVLinkError, *, bye: bool = False) -> None:
        if self.error is not None:
            return
        if self.pulse is not None:
            if bye:
                self.say(Word.bye)
            with contextlib.suppress(KVLinkError):  # unread words would turn the close to a reset
                self.pulse.channel.receive_now()
        self.error, self.pulse = error, None
        for entity in list(self.entities):
            entity.stop(error)
        self._close_route()
        on_lost, self.on_lost, self.on_ended = self.on_lost, None, None
        if on_lost is not None:
            on_lost(error)

    @property
    def transport(self) -> str:
        return self.route.transport

    @property
    def why(self) -> str:
        return self.route.why

    def _close_route(self) -> None:
        if self.entities:
            self.context.after(0.01, self._close_route)
        else:
            self.context.runtime.spawn(self.route.close)

    def status(self) -> dict[str, Any]:
        return {
            "name": self.identity.name,
            "role": self.identity.role,
            "transport": self.transport,
            "why": self.why,
            "entities": [
                {"id": entity.id, "state": entity.state.name, "pulse": entity is self.pulse}
                for entity in self.entities
            ],
        }
