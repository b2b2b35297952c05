"""A port forward with the delay, rate and window of a long link, where the kernel has no netem."""

import contextlib
import queue
import socket
import threading
import time


class Delay:
    """Each direction takes `one_way_s`, and all connections share `bytes_per_s`."""

    def __init__(self, target, one_way_s, bytes_per_s, window_bytes=4 << 20):
        host, port = target.rsplit(":", 1)
        self._target, self._one_way_s, self._rate = (host, int(port)), one_way_s, bytes_per_s
        self._chunks = max(1, window_bytes >> 18)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self._free_at, self._lock = [0.0, 0.0], threading.Lock()
        self._spawn(self._accept)

    def address(self):
        return f"127.0.0.1:{self._listener.getsockname()[1]}"

    def _spawn(self, work, *arguments):
        threading.Thread(target=work, args=arguments, daemon=True).start()

    def _accept(self):
        while True:
            ends = self._listener.accept()[0], socket.create_connection(self._target)
            for direction, (source, target) in enumerate((ends, ends[::-1])):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                line = queue.Queue(self._chunks)
                self._spawn(self._take, source, line, direction)
                self._spawn(self._give, target, line)

    def _take(self, source, line, direction):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                with self._lock:
                    sent = max(time.monotonic(), self._free_at[direction]) + len(data) / self._rate
                    self._free_at[direction] = sent
                line.put((sent + self._one_way_s, data))
        line.put(None)

    def _give(self, target, line):
        with contextlib.suppress(OSError):
            while item := line.get():
                time.sleep(max(0.0, item[0] - time.monotonic()))
                target.sendall(item[1])
            target.shutdown(socket.SHUT_WR)
