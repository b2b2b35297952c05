"""What kvlink asks of an accelerator, and how torch alone does it. This module imports torch."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from kvlink.cache.memory.base import Storage
from kvlink.cache.memory.host import view
from kvlink.errors import CapacityError

_STREAMS = 4


class Opened(NamedTuple):
    """Another process's storage in our address space."""

    address: int
    close: Callable[[], None]


@contextlib.contextmanager
def room_for(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Only torch's own allocator raises the class. A driver's refusal comes as text.
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error).lower():
            raise CapacityError(f"no room for {what}: {error!s:.300}") from None
        raise


class Accelerator:
    """One device, for the whole process. A thread calls `enter` before it does anything else."""

    alignment = 256  # of memory that a fabric registers
    words: tuple[torch.dtype, ...] = (torch.int32, torch.int16, torch.int8)  # that it can index
    runs_triton = False

    def __init__(self, name: str) -> None:
        self.name, self._device = name, torch.device(name)
        self.index: int = self._device.index
        self.module: Any = torch.get_device_module(self._device.type)
        self._making, self._streams = threading.Lock(), list[Any]()

    @functools.cached_property
    def uuid(self) -> str:
        """What other processes know it by, since they may number devices otherwise. Or ""."""
        found = str(getattr(self.module.get_device_properties(self.index), "uuid", ""))
        return found if found.strip("0-") else ""

    def enter(self) -> None:
        """For good: going back to a new thread's device 0 would open a context there."""
        self.module.set_device(self.index)

    @contextlib.contextmanager
    def visit(self) -> Iterator[None]:
        """On a thread of the engine's, which is left as it was found."""
        with self.module.device(self.index):
            yield

    def stream(self, number: int) -> Any:
        """One of our few."""
        with self._making:
            while len(self._streams) < _STREAMS:
                self._streams.append(self._new_stream())
        return self._streams[number % _STREAMS]

    def _new_stream(self) -> Any:
        return self.module.Stream(self.index, priority=-1)  # a pool apart from the usual one

    @contextlib.contextmanager
    def queueing(self, what: str, stream: int = 0) -> Iterator[Any]:
        """Work in the block goes to one of our streams."""
        self.enter()
        ours = self.stream(stream)
        with room_for(f"{what} on {self.name}"), self.module.stream(ours):
            yield ours

    def event(self) -> Any:
        """Unlike a `torch.Event`, it sleeps while it waits, and its end opens no context."""
        return self.module.Event(blocking=True)

    def finish(self, stream: Any) -> None:
        stream.record_event(self.event()).synchronize()

    def tensor(self, address: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """A dense tensor over memory that the caller keeps alive. It is all of its storage."""
        like = torch.empty(shape, dtype=dtype, device="meta")
        storage = self._storage(address, like.nbytes)
        empty = torch.empty(0, dtype=dtype, device=self._device)
        return empty.set_(storage, 0, shape, like.stride())

    def _storage(self, address: int, nbytes: int) -> Any:
        return torch._C._construct_storage_from_data_pointer(address, self._device, nbytes)

    def scatter(self, rows: torch.Tensor, index: torch.Tensor, packed: torch.Tensor) -> None:
        """`rows[index] = packed`. The other rows are live, and must not even be written back."""
        rows.index_copy_(0, index, packed)

    def require_plain(self, tensor: torch.Tensor) -> None:
        """Raise unless the tensor's strides tell where its elements are."""

    def pin(self, address: int, nbytes: int, *, writable: bool) -> bool:
        """Let the device reach whole pages of host memory where they lie, until `unpin`."""
        return False

    def unpin(self, address: int) -> None:
        raise NotImplementedError

    def is_pinned(self, storage: Storage) -> bool:
        return torch.from_numpy(view(storage.address, (1,))).is_pinned()

    def export(self, storage: Storage) -> bytes:
        """What any process on this host needs to `open` it. The caller keeps it alive till then."""
        raise NotImplementedError(f"kvlink has no IPC for {self.name}")

    def open(self, handle: bytes) -> Opened:
        """Under this device, wherever the storage lies. A process cannot open its own."""
        raise NotImplementedError(f"kvlink has no IPC for {self.name}")
