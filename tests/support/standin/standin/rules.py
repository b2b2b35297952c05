"""What the stand-in watches: threads, contexts, captures, streams and events."""

import collections
import contextlib
import itertools
import os
import sys
import threading
import traceback
import weakref

import torch

KIND = os.environ["STANDIN"]
_VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}[KIND]
PHYSICAL = [int(number) for number in os.getenv(_VISIBLE, "0,1,2").split(",")]

# no-ipc, no-pinning, garbled-mappings, wrong-kernel, no-compiler
faults = set(os.getenv("STANDIN_FAULTS", "").split(","))
broken = []
contexts = set()  # the devices on which this process has one
counts = collections.Counter()  # of the work that side streams were given
streams = weakref.WeakSet()
_capturing = set()


class _Thread(threading.local):
    device = context = None
    relaxed = False

    def __init__(self):
        self.streams = {}


thread = _Thread()


def fail(why):
    """Seen even if the error is caught. In another process, the traceback fails the test."""
    broken.append(why)
    print("Traceback of a broken rule:", why, *traceback.format_stack(limit=12), file=sys.stderr)
    raise AssertionError(why)


def is_engine():
    return threading.current_thread() is threading.main_thread()


def is_kvlink():
    return threading.current_thread().name.startswith("kvlink")


def index_of(device):
    index = device if isinstance(device, int) else torch.device(device or KIND).index
    return (thread.device or 0) if index is None else index


def set_device(device):
    thread.device = index_of(device)
    contexts.add(thread.device)


@contextlib.contextmanager
def device(which):
    before = thread.device, thread.context
    set_device(which)
    try:
        yield
    finally:
        thread.device, thread.context = before


def touch(index):
    if not is_engine() and thread.device != index:
        fail(f"a thread with device {thread.device} touched device {index}")
    contexts.add(index)


def unsafe(call):
    if _capturing - {threading.get_ident()} and not thread.relaxed:
        fail(f"{call} ruined a graph that another thread was capturing")


@contextlib.contextmanager
def capture():
    _capturing.add(threading.get_ident())
    try:
        yield
    finally:
        _capturing.clear()


def synchronize(*_):
    if is_kvlink():
        fail("a device-wide synchronize stalls the engine")
    for each in list(streams):
        each.run(each.queued)


class Event:
    def __init__(self, blocking=False):
        self._blocking, self._stream, self.device = blocking, None, None

    def record(self, stream=None):
        stream = stream or current_stream()
        touch(stream.index)
        self._stream, self._count, self.device = stream, stream.queued, stream.device

    def query(self):
        self._ask("an event's query")
        return self._stream.done >= self._count

    def synchronize(self):
        self._ask("an event's wait")
        if KIND == "cuda" and is_kvlink() and not self._blocking:
            fail("a wait for an event that is not blocking spins")
        counts["wait"] += 1
        self._stream.run(self._count)

    def _ask(self, call):
        touch(self._stream.index)
        if KIND == "cuda":
            unsafe(call)

    def __del__(self):
        if self._stream and not is_engine() and thread.device is None:
            fail("a thread with no device destroyed an event")


class Stream:
    def __init__(self, index, shared):
        """`shared`: the engine may be given it too."""
        self.index, self.device, self.shared = index, f"{KIND}:{index}", shared
        self.queued = self.done = 0
        self._work, self._adding, self._running = (
            collections.deque(),
            threading.Lock(),
            threading.Lock(),
        )
        streams.add(self)

    def add(self, name, work):
        counts[name] += 1
        with self._adding:
            self._work.append(work)
            self.queued += 1

    def run(self, count):
        with self._running, torch.inference_mode():
            while self.done < count:
                try:
                    self._work.popleft()()
                finally:
                    self.done += 1

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def synchronize(self):
        self.run(self.queued)


defaults = [Stream(index, shared=True) for index in range(len(PHYSICAL))]  # done at once
_pools = {}


def pooled(device=None, priority=0):
    """Round robin, as torch's are. vLLM takes high priorities on CUDA, but not on an NPU."""
    key = index_of(device), priority
    if key not in _pools:
        shared = KIND == "cuda" or not priority
        _pools[key] = itertools.cycle([Stream(key[0], shared) for _ in range(32)])
    return next(_pools[key])


def current_stream(device=None):
    index = index_of(device)
    return thread.streams.get(index, defaults[index])


def working_stream(index):
    touch(index)
    if (stream := current_stream(index)).shared and is_kvlink():
        fail("kvlink put work on a stream that may be the engine's")
    return stream


@contextlib.contextmanager
def stream(which):
    touch(which.index)
    before, thread.streams = thread.streams, thread.streams | {which.index: which}
    try:
        yield
    finally:
        thread.streams = before
