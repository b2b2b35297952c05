"""Threads, clocks and sockets for a simulation: nothing happens until the schedule says so."""

import ctypes
import errno
import logging
import socket

from greenlet import getcurrent, greenlet

from kvlink.errors import LinkError
from kvlink.runtime import base
from kvlink.runtime.channel import Channel
from kvlink.runtime.timers import Timers

WINDOW_BYTES = 3000  # small, so that a sender is often caught in mid-stream


class Lock(base.Lock):
    """Other threads may run just before the lock is taken, and never under it."""

    def __init__(self, machine):
        super().__init__(machine.log)
        self.machine, self.held = machine, False

    def __enter__(self):
        assert not self.held, "taken twice"
        if isinstance(getcurrent(), Thread):
            self.machine.wait(lambda: True)
        self.held = True

    def _release(self):
        self.held = False


class Thread(greenlet):
    def can_run(self):
        return True


class Machine(base.Runtime):
    """The runtime of one life of a daemon."""

    log = logging.getLogger("kvlink")
    batch = 3  # so that other work falls into the middle of bulk work

    def __init__(self, network, skew_s):
        self.network, self._skew_s = network, skew_s
        self.lock, self.timers = Lock(self), Timers(lambda: None)
        self.threads, self.sockets, self._watched = [], [], {}
        self.frozen = self.dead = False

    def now(self):
        return self.network.now + self._skew_s

    def spawn(self, action):
        if not self.dead:
            self.threads.append(Thread(action, self.network.scheduler))

    def watch(self, channel, action, *, readable):
        self._watched[channel.socket] = action, readable

    def unwatch(self, channel):
        self._watched.pop(channel.socket, None)

    def wait(self, condition):
        assert not self.lock.held, "blocked under the lock"
        if not self.dead:
            getcurrent().can_run = condition
            self.network.scheduler.switch()

    def dial(self, address, timeout_s):
        self.wait(lambda: True)
        if self.dead or address not in self.network.listeners:
            raise LinkError(f"cannot connect to {address}: Connection refused")
        machine, adopt = self.network.listeners[address]
        ours, theirs = Socket(self), Socket(machine)
        ours.peer, theirs.peer = theirs, ours

        def accept():
            with machine.lock:
                adopt(Wire(theirs, "a stranger"))

        machine.spawn(accept)
        return Wire(ours, address)

    def runnable(self):
        if self.frozen:
            return []
        for sock, (action, readable) in list(self._watched.items()):
            if sock.hung_up() or (readable and sock.received):
                del self._watched[sock]
                self.spawn(action)
        self.threads = [thread for thread in self.threads if not thread.dead]
        return [thread for thread in self.threads if thread.can_run()]

    def fire_timers(self):
        while not self.frozen and (action := self.timers.pop_due(self.now())):
            with self.lock:
                action()

    def kill(self):
        self.dead = True
        for sock in list(self.sockets):
            sock.close()
        for thread in self.threads:
            if thread:
                thread.throw()


class Socket:
    def __init__(self, machine):
        self.machine, self.peer = machine, None
        self.flying, self.received = bytearray(), bytearray()  # towards us
        self.ending = self.ended = False  # the peer's close is on its way; it has arrived
        self.deaf = self.mute = self.reset = self.abort = self.stalled = False
        machine.sockets.append(self)

    def pending(self):
        return not self.stalled and (self.flying or self.ending != self.ended)

    def deliver(self, nbytes):
        self.received += self.flying[:nbytes]
        self.ended = self.ending and not self.flying
        del self.flying[:nbytes]

    def cut(self):
        for end in (self, self.peer):
            end.flying.clear()
            end.reset = True

    def hung_up(self):
        return self.ended or self.reset or self.deaf

    def _room(self):
        return WINDOW_BYTES - len(self.peer.flying) - len(self.peer.received)

    def _broken(self):
        return self.mute or self.reset or self.peer not in self.peer.machine.sockets

    def _writable(self):
        if self._broken():
            raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    def send(self, data, flags=0):
        self._writable()
        self.peer.flying += data
        return len(data)

    def sendall(self, data, flags=0):
        """Reads `data` only as there is room, as the kernel does."""
        data = memoryview(data).cast("B")
        while data:
            self.machine.wait(lambda: self._room() > 0 or self._broken())
            self._writable()
            data = data[self.send(data[: self._room()]) :]

    def recv(self, nbytes):
        if not self.received and not self.hung_up():
            raise BlockingIOError
        data = bytes(self.received[:nbytes])  # even after a shutdown, which is no fence
        del self.received[:nbytes]
        return data

    def recv_into(self, into, nbytes=0, flags=0):
        self.machine.wait(lambda: self.received or self.hung_up())
        data = b"" if self.machine.dead else self.recv(len(into))
        into[: len(data)] = data
        return len(data)

    def shutdown(self, how):
        self.deaf |= how == socket.SHUT_RDWR
        self.mute = self.peer.ending = True

    def setsockopt(self, level, option, value):
        self.abort |= option == socket.SO_LINGER

    def setblocking(self, flag):
        pass

    def close(self):
        if self in self.machine.sockets:
            self.machine.sockets.remove(self)
            self.shutdown(socket.SHUT_RDWR)
            if self.abort:
                self.peer.flying.clear()


class Wire(Channel):
    """The real channel, less its system calls."""

    def __init__(self, sock, name):
        super().__init__(sock, name)
        self.vectored = True

    def _memory(self, runs):
        for vectors in runs:
            for address, nbytes in vectors.tolist():
                yield memoryview((ctypes.c_ubyte * nbytes).from_address(address)).cast("B")

    def send_runs(self, runs, nbytes):
        for run in self._memory(runs):
            self.send_bytes(run)

    def receive_runs(self, runs, nbytes):
        for run in self._memory(runs):
            self.receive_bytes(run)

    def check_peer(self):
        if self.socket.hung_up():
            raise self._broken(None)

    def _shutdown(self, how):
        self.socket.shutdown(how)


class Network:
    def __init__(self):
        self.now, self.scheduler, self.listeners = 0.0, getcurrent(), {}
