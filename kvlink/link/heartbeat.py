"""A link's first connection, which carries only 8-byte words, both ways.

They are beats, and news that nobody should hold a connection to wait for.
"""

import contextlib
import struct
from enum import IntEnum
from typing import Protocol

from kvlink.errors import KVLinkError, LinkError
from kvlink.runtime.base import Runtime
from kvlink.runtime.channel import Channel

BEATS = 4  # missed before a peer counts as silent

_WORD = struct.Struct("<Q")
_VALUE_BITS = 56


class Word(IntEnum):
    beat = 1  # with the milliseconds until the next
    changed = 2  # the key that this transfer asked about
    ended = 3  # the asker has given up this transfer
    bye = 4  # unlinked on purpose: do not come back
    role = 5  # with the index of its new one
    consumed = 6  # all of this Fetch has landed


class Listener(Protocol):
    @property
    def awaits_news(self) -> bool:
        """Whether words must be heard as they come. Else they wait for the next beat."""

    def heard(self, word: int, value: int) -> None: ...

    def lose(self, error: KVLinkError) -> None: ...


class Heartbeat:
    def __init__(
        self, runtime: Runtime, channel: Channel, link: Listener, timeout_s: float
    ) -> None:
        self._runtime, self.channel, self._link = runtime, channel, link
        self._timeout_s = self._patience_s = timeout_s
        self._heard = self._next_beat = runtime.now()
        self._partial, self._closed = b"", False
        channel.socket.setblocking(False)

    def listen(self) -> None:
        if not self._closed:
            self._runtime.watch(self.channel, self._woken, readable=self._link.awaits_news)

    def _woken(self) -> None:
        with self._runtime.lock:
            self.hear()
            self.listen()

    def say(self, word: Word, value: int = 0) -> None:
        """If the connection has broken, the link is lost, but only after this has returned."""
        try:
            self.channel.send_now(_WORD.pack(word << _VALUE_BITS | value % (1 << _VALUE_BITS)))
        except KVLinkError as error:
            self.channel.interrupt(error)

    def hear(self) -> None:
        try:
            data = b"" if self._closed else self.channel.receive_now()
        except KVLinkError as error:
            self._link.lose(error)
            return
        if not data:
            return
        self._heard, data = self._runtime.now(), self._partial + data
        whole = len(data) - len(data) % _WORD.size
        self._partial = data[whole:]
        for (packed,) in _WORD.iter_unpack(data[:whole]):
            word, value = divmod(packed, 1 << _VALUE_BITS)
            if word == Word.beat:
                self._patience_s = max(self._timeout_s, BEATS * value / 1000)
            elif not self._closed:
                self._link.heard(word, value)

    def beat(self, now: float, interval_s: float) -> bool:
        """Whether one was due."""
        if now < self._next_beat:
            return False
        if (stalled_s := now - self._next_beat) > interval_s:  # what stopped us may have stopped it
            self._heard = min(now, self._heard + stalled_s)
        self._next_beat = now + interval_s * 0.9
        self.hear()
        if not self._closed and now - self._heard > self._patience_s:
            silent = f"{self.channel.name} has been silent for {now - self._heard:.1f} s"
            self._link.lose(LinkError(silent))
        if not self._closed:
            self.say(Word.beat, int(interval_s * 1000))
        return True

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(KVLinkError):  # unread words would turn the close to a reset
            self.channel.receive_now()
