"""One connection: framed messages, with KV between them.

A frame is a 4-byte mark, a 4-byte length and a body, padded to 256 bytes. So one read takes in
most messages whole, and never any of the KV that follows. With `checksum` a body starts with a
seal: a digest of its length and one of itself, so that a damaged message is never acted on.

The socket blocks, with no timeout. Its owner's waits are ended by `interrupt`, from any thread.
"""

import contextlib
import select
import socket
import ssl
import struct
from collections.abc import Iterable, Iterator

import xxhash

from kvlink.errors import InvalidRequestError, KVLinkError, LinkError
from kvlink.runtime import descriptors, syscalls, tls
from kvlink.types import Ints

_MARK = b"KVLK"
_HEAD = struct.Struct("<4sI")
_FRAME_BYTES = 256
_DIGEST_BYTES = 8
_WORDS_BYTES = 1 << 16
_NOSIGNAL = int(socket.MSG_NOSIGNAL)
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Channel:
    version, checksum = 1, False  # the handshake settles both

    def __init__(self, sock: socket.socket, name: str) -> None:
        self.socket, self.name = sock, name
        self.vectored = type(sock) is socket.socket
        self.error: KVLinkError | None = None  # why it was interrupted
        self._frame = memoryview(bytearray(_FRAME_BYTES))
        self._have = 0
        self._landing = False

    def fileno(self) -> int:
        return self.socket.fileno()

    def secure(self, context: ssl.SSLContext, host: str | None) -> None:
        """Go on in TLS, as the asker of `host` or else as the server. Blocks."""
        try:
            self.socket = secured = descriptors.own(
                context.wrap_socket, self.socket, host is None, False, server_hostname=host
            )
            self.vectored = False
            self.check()  # an interrupt may have fallen between the two sockets
            secured.do_handshake()
        except OSError as error:
            raise self._broken(error) from None

    def send(self, body: bytes) -> None:
        if self.checksum:
            body = _length_digest(len(body) + 2 * _DIGEST_BYTES) + _digest(body) + body
        frame = _HEAD.pack(_MARK, len(body)) + body
        self.send_bytes(frame.ljust(_FRAME_BYTES, b"\0"))

    def probe(self) -> bool:
        """Wait for a frame's header. False if the peer closed the connection instead."""
        while self._have < _FRAME_BYTES:
            try:
                self._have += self._read(self._frame[self._have :])
            except LinkError:
                if self._have:
                    raise
                return False
            if self._have >= len(_MARK) and self._frame[: len(_MARK)] != _MARK:
                start = bytes(self._frame[: min(self._have, 16)])
                raise LinkError(f"{self.name} does not speak kvlink's protocol: it sent {start!r}")
        return True

    def receive(self, limit: int, *, skip: bool = True) -> bytes | bytearray:
        """The next body. One over `limit` is refused, and with `skip` first read past."""
        if not self.probe():
            raise self._broken(None)
        self._have = 0
        length, room = _HEAD.unpack_from(self._frame)[1], _FRAME_BYTES - _HEAD.size
        if self.checksum:
            return self._unseal(length, room, limit)
        return self._body(length, room, limit, skip)

    def _unseal(self, length: int, room: int, limit: int) -> bytes | bytearray:
        start, padding = self._frame[_HEAD.size :], self._frame[_HEAD.size + length :]
        if start[:_DIGEST_BYTES] == _length_digest(length) and not bytes(padding).strip(b"\0"):
            sealed = self._body(length, room, limit + 2 * _DIGEST_BYTES, True)
            body = sealed[2 * _DIGEST_BYTES :]
            if sealed[_DIGEST_BYTES : 2 * _DIGEST_BYTES] == _digest(body):
                return body
        raise InvalidRequestError("malformed message: it was damaged, and fails its checksum")

    def _body(self, length: int, room: int, limit: int, skip: bool) -> bytes | bytearray:
        if length <= room:
            return bytes(self._frame[_HEAD.size : _HEAD.size + length])
        if length > limit:
            if skip:
                self.skip(length - room)
            raise too_long(length, limit)
        body = bytearray(length)
        body[:room] = self._frame[_HEAD.size :]
        self.receive_bytes(memoryview(body)[room:])
        return body

    def send_bytes(self, data: bytes | memoryview) -> None:
        try:
            self.socket.sendall(data, _NOSIGNAL if self.vectored else 0)
        except OSError as error:
            raise self._broken(error) from None

    def receive_bytes(self, into: memoryview) -> None:
        flags = int(socket.MSG_WAITALL) if self.vectored else 0
        while into:
            into = into[self._read(into, flags) :]

    def skip(self, nbytes: int) -> None:
        scrap = memoryview(bytearray(min(nbytes, 1 << 16)))
        while nbytes:
            nbytes -= self._read(scrap[:nbytes])

    def send_runs(self, runs: Iterable[Ints], nbytes: int) -> None:
        try:
            syscalls.send(self.socket.fileno(), runs, nbytes)
        except (OSError, EOFError) as error:
            raise self._broken(error) from None

    def receive_runs(self, runs: Iterable[Ints], nbytes: int) -> None:
        try:
            syscalls.receive(self.socket.fileno(), runs, nbytes)
        except (OSError, EOFError) as error:
            raise self._broken(error) from None

    def _read(self, into: memoryview, flags: int = 0) -> int:
        try:
            count = self.socket.recv_into(into, 0, flags)
        except OSError as error:
            if tls.is_alert(error):  # sent in mid-read: only its hang-up says that it has stopped
                self.await_close()
            raise self._broken(error) from None
        if not count:
            raise self._broken(None)
        return count

    def _broken(self, error: Exception | None) -> KVLinkError:
        if self.error is not None:
            return self.error
        if isinstance(error, ssl.SSLError):
            return tls.explain(error, self.name)
        if isinstance(error, OSError):
            return LinkError(f"the connection to {self.name} broke: {error.strerror or error}")
        return LinkError(f"{self.name} closed the connection")

    def send_now(self, data: bytes) -> None:
        """For a socket that does not block: all of `data`, or the connection is useless."""
        try:
            if self.socket.send(data, _NOSIGNAL if self.vectored else 0) < len(data):
                raise BlockingIOError(0, "it has stopped reading")
        except OSError as error:
            raise self._broken(error) from None

    def receive_now(self) -> bytes:
        """For a socket that does not block: what has come, if anything."""
        data = self._receive_some()
        if isinstance(self.socket, ssl.SSLSocket):  # which gives one record at a time
            with contextlib.suppress(KVLinkError):  # the next call finds the end again
                while len(data) < _WORDS_BYTES and (more := self._receive_some()):
                    data += more
        return data

    def _receive_some(self) -> bytes:
        try:
            data = self.socket.recv(_WORDS_BYTES)
        except (BlockingIOError, ssl.SSLWantReadError):
            return b""
        except OSError as error:
            raise self._broken(error) from None
        if not data:
            raise self._broken(None)
        return data

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    def check_peer(self) -> None:
        """Raise if the peer has hung up, even though its bytes still wait to be read."""
        poller = select.poll()
        poller.register(self.socket, select.POLLRDHUP)
        if poller.poll(0):
            raise self._broken(None)

    def await_close(self) -> None:
        """Wait until the peer has closed its end, or `interrupt`."""
        with contextlib.suppress(KVLinkError, OSError):
            if isinstance(self.socket, ssl.SSLSocket):  # beneath TLS, which may end sooner
                while socket.socket.recv(self.socket, 1 << 16):
                    pass
            else:
                self.skip(1 << 62)

    def interrupt(self, reason: KVLinkError, *, listen: bool = False) -> None:
        """Wake the owner. This is no fence: bytes can land until its call has returned.

        With `listen` only our half closes, so that the peer can still be heard.
        """
        self.error = self.error or reason
        with contextlib.suppress(OSError):
            how = socket.SHUT_RD if self._landing else socket.SHUT_RDWR
            self._shutdown(socket.SHUT_WR if listen else how)

    @contextlib.contextmanager
    def landing(self) -> Iterator[None]:
        """A pusher takes our hang-up as the end of our writes, so none is sent while in here."""
        self._landing = True
        try:
            yield
        finally:
            self._landing = False
            if self.error is not None:
                self.interrupt(self.error)

    def _shutdown(self, how: int) -> None:
        socket.socket.shutdown(self.socket, how)

    def close(self) -> None:
        if self.error is not None:  # what is still unsent must not arrive later
            with contextlib.suppress(OSError):
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.socket.close()


def _digest(data: bytes | bytearray) -> bytes:
    return xxhash.xxh3_64_digest(data)


def _length_digest(length: int) -> bytes:
    return _digest(length.to_bytes(4, "little"))


def too_long(length: int, limit: int) -> InvalidRequestError:
    return InvalidRequestError(f"a message of {length} bytes is over max_message_bytes ({limit})")
