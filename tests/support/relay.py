"""A port forward on loopback that can pause, cut or corrupt what it carries."""

import contextlib
import math
import socket
import threading
from dataclasses import dataclass

from kvlink import address


@dataclass(eq=False)
class Stream:
    """One direction of one connection. `mark` is its count when a fault was last set."""

    source: socket.socket
    sink: socket.socket
    inbound: bool  # toward the target
    carried: int = 0
    mark: int = 0
    stalled: bool = False
    dead: bool = False


class Relay:
    def __init__(self, target):
        self.target, self.chunk_bytes, self.streams = target, 1 << 16, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = address.join(*self._listener.getsockname())
        self._changed = threading.Condition()
        self._pause_at, self._corrupt = math.inf, None
        self._threads = []
        self._spawn(self._accept)

    @property
    def connections(self):
        return len(self.streams) // 2

    @property
    def carried(self):
        return sum(stream.carried for stream in self.streams)

    def pause(self, after=0):
        """Stall each stream once it has carried `after` more bytes, so small talk can go on."""
        with self._changed:
            self._pause_at = after
            self._mark()

    def wait_stalled(self, timeout_s=20):
        with self._changed:
            stalled = self._changed.wait_for(
                lambda: any(s.stalled for s in self.streams), timeout_s
            )
        assert stalled, "nothing reached the pause"

    def resume(self):
        with self._changed:
            self._pause_at = math.inf
            self._changed.notify_all()

    def cut(self, *, only_stalled=False):
        with self._changed:
            for stream in self.streams:
                if stream.stalled or not only_stalled:
                    self._sever(stream)
            self._changed.notify_all()

    def corrupt(self, change):
        """Pass each chunk through `change(chunk, inbound)`, until it has changed one."""
        self._corrupt = change

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self.cut()
        for thread in self._threads:
            thread.join()
        for end in (self._listener, *(stream.source for stream in self.streams)):
            end.close()

    def _mark(self):
        for stream in self.streams:
            stream.mark = stream.carried

    def _spawn(self, work, *args):
        self._threads.append(threading.Thread(target=work, args=args, name="relay", daemon=True))
        self._threads[-1].start()

    def _accept(self):
        while True:
            try:
                near, _ = self._listener.accept()
            except OSError:
                return
            try:
                far = socket.create_connection(address.split(self.target))
            except OSError:
                near.close()
                continue
            for stream in (Stream(near, far, inbound=True), Stream(far, near, inbound=False)):
                stream.sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with self._changed:
                    self.streams.append(stream)
                self._spawn(self._pump, stream)

    def _pump(self, stream):
        with contextlib.suppress(OSError):
            while chunk := stream.source.recv(self.chunk_bytes):
                change = self._corrupt
                if change and (changed := change(chunk, stream.inbound)) != chunk:
                    chunk, self._corrupt = changed, None
                while chunk and (count := self._admit(stream, len(chunk))):
                    stream.sink.sendall(chunk[:count])
                    chunk = chunk[count:]
        self._sever(stream)

    def _admit(self, stream, wanted):
        """How many bytes may pass now. Waits while that is none."""
        with self._changed:
            while not stream.dead and stream.carried - stream.mark >= self._pause_at:
                if not stream.stalled:
                    stream.stalled = True
                    self._changed.notify_all()
                self._changed.wait()
            stream.stalled = False
            count = 0 if stream.dead else min(wanted, self._pause_at - stream.carried + stream.mark)
            stream.carried += count
            return count

    def _sever(self, stream):
        stream.dead = True
        for end in (stream.source, stream.sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
