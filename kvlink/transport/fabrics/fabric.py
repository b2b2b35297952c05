"""One fabric in this process: a port that peers read from, and another that reads.

Neither library can cancel a read. So reads go a window at a time, and a window that will not end
is stopped by closing the reading port. Other reads then repeat their window on a new one.
"""

import contextlib
import logging
import secrets
import threading
import time
import weakref
from collections.abc import Iterator

import numpy as np

from kvlink.cache.memory import Memory, Own
from kvlink.cache.memory.host import ArrayMemory
from kvlink.errors import ClosedError, KVLinkError, LinkError, printable
from kvlink.transport.base import CancelCheck
from kvlink.transport.fabrics.library import Library, Status
from kvlink.transport.fabrics.port import Port
from kvlink.types import Ints
from kvlink.wire.peer import Sample, Ticket

log = logging.getLogger("kvlink")

_GRACE_S = 0.25  # for the window of a read that has been stopped
_EAGER_S, _PAUSE_S = 0.1, 0.002  # a window that takes longer is polled slowly
_TOKEN_BYTES = 16


class Fabric:
    def __init__(self, name: str, kind: type[Library], host: str, device: str) -> None:
        """`device` is one that the daemon has opened, or else "cpu"."""
        self.name, self._kind, self._host = name, kind, host
        self._lock = threading.Lock()  # never taken under a port's
        self._closed = False
        self._ports: list[Port] = []
        self._current: dict[bool, Port] = {}  # by whether it serves
        self._turns = weakref.WeakValueDictionary[str, threading.Semaphore]()
        self._token = secrets.token_bytes(_TOKEN_BYTES)
        self._device = device if kind.is_bound_to(device) else "cpu"
        self._shown = self._little(self._token)
        self.sample()

    def _little(self, content: bytes) -> Own:
        """A trial's memory. A library that is bound to a device may reach nothing else."""
        memory: Own = ArrayMemory(np.empty(len(content), np.uint8))
        if self._device != "cpu":
            from kvlink.cache.memory.device import DeviceBuffer  # which imports torch

            memory = DeviceBuffer(len(content), self._device, "a trial")
        memory.write(content)
        return memory

    def _enter(self, device: str) -> None:
        """A library works in the context of its thread."""
        if (device := self._device if device == "cpu" else device) != "cpu":
            from kvlink.cache.memory.device import accelerator

            accelerator(device).enter()

    def register(self, memory: Memory) -> bool:
        """With both ports, so that no transfer has to. False if the library cannot reach it."""
        with self._lock:
            if self._device == "cpu" and self._kind.is_bound_to(memory.device):
                self._device = memory.device
                self._shown = self._little(self._token)
                for port in self._ports:  # which were started with no device
                    with port.lock:
                        port.retire()
        try:
            for serves in (True, False):
                with self._port(memory.device, serves=serves) as port:
                    if not port.library.reaches(memory.device):
                        return False
                    port.pin(memory)
        except KVLinkError as error:
            log.warning("%s goes through buffers or the socket: %s", memory.device, error)
            self.unpin(memory)
            return False
        return True

    @contextlib.contextmanager
    def _port(self, device: str, *, serves: bool) -> Iterator[Port]:
        """An open port, locked. What its library raises becomes a LinkError."""
        try:
            while True:
                with self._lock:
                    if self._closed:
                        raise ClosedError("the daemon has closed")
                    port = self._current.get(serves)
                    if port is None or port.retired:
                        self._enter(self._device)
                        port = Port(self.name, self._kind, self._host, self._device, serves=serves)
                        self._current[serves] = port
                        self._ports = [*(p for p in self._ports if not p.closed), port]
                self._enter(device)
                with port.lock:
                    if not port.retired:
                        yield port
                        return
        except KVLinkError:
            raise
        except Exception as error:
            raise self._failed(error) from None

    def _failed(self, why: object) -> LinkError:
        return LinkError(f"{self.name} failed: {printable(str(why)):.300}")

    def sample(self) -> Sample:
        """Something for a peer to read, which shows that the fabric reaches us."""
        with self._port("cpu", serves=True) as port:
            shown = self._shown
            return Sample(port.ticket(shown), shown.bases.item(), self._token)

    def try_out(self, sample: Sample, check: CancelCheck) -> None:
        memory = self._little(bytes(_TOKEN_BYTES))
        window = np.array([[sample.address, memory.bases.item(), _TOKEN_BYTES]])
        try:
            self.read(sample.ticket, window, memory, check)
        finally:
            self.unpin(memory)
        if memory.read() != sample.token:
            raise self._failed("it reached another process than the peer")

    def offer(self, memory: Memory) -> tuple[Port, Ticket]:
        """A peer may read `memory` until the port's `end_offer`."""
        with self._port(memory.device, serves=True) as port:
            ticket = port.ticket(memory)
            port.offers += 1
        return port, ticket

    def _turn(self, server: str) -> threading.Semaphore:
        """One window at a time to each server, so that what we know of it can change between."""
        with self._lock:
            return self._turns.setdefault(server, threading.Semaphore())

    def read(self, ticket: Ticket, window: Ints, memory: Memory, check: CancelCheck) -> None:
        """However this ends, the library has stopped writing to `memory`."""
        turn = self._turn(ticket.server)
        while not turn.acquire(timeout=0.02):
            check()
        try:
            while not self._attempt(ticket, window, memory, check):
                pass
        finally:
            turn.release()

    def _attempt(self, ticket: Ticket, window: Ints, memory: Memory, check: CancelCheck) -> bool:
        """False if the port closed under it."""
        check()
        with self._port(memory.device, serves=False) as port:
            port.pin(memory)
            try:
                if not port.library.connect(ticket):
                    port.close()
                    return False
                read = port.library.start(ticket, window, memory.device)
            except BaseException:
                port.close()
                raise
        status, started = Status.running, time.monotonic()
        try:
            while (status := self._poll(port, read)) is Status.running:
                check()
                eager = time.monotonic() - started < _EAGER_S
                time.sleep(self._kind.poll_s if eager else _PAUSE_S)
        finally:
            if status is Status.running:
                self._stop(port, read)
        if status is Status.failed:
            raise self._failed("the peer's memory could not be read")
        return status is Status.done

    def _poll(self, port: Port, read: object) -> Status:
        """Here `lost` means that another read has closed the port."""
        with port.lock:
            if port.closed:
                return Status.lost
            try:
                status = port.library.poll(read)
            except Exception as error:
                port.close()
                raise self._failed(error) from None
            if status is Status.lost:
                port.close()
                return Status.failed
            return status

    def _stop(self, port: Port, read: object) -> None:
        deadline = time.monotonic() + _GRACE_S
        with contextlib.suppress(LinkError):  # which has closed the port
            while self._poll(port, read) is Status.running:
                if time.monotonic() > deadline:
                    with port.lock:
                        port.close()
                time.sleep(self._kind.poll_s)

    def forget(self, server: str) -> None:
        """Drop our connection to a server. A link that still uses it connects again."""
        self._enter("cpu")
        with self._turn(server):
            if (port := self._current.get(False)) is not None:
                with port.lock, contextlib.suppress(Exception):  # it may have dropped it itself
                    if not port.closed:
                        port.library.forget(server)

    def unpin(self, memory: Memory) -> None:
        for port in self._ports:
            with port.lock:
                if port.has(memory):
                    self._enter(memory.device)
                port.unpin(memory)
                if port.retired and not port.offers:
                    port.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for port in self._ports:
            with port.lock:
                port.close()
