"""The cache package with no daemon around it, on a clock that jumps."""

import contextlib
import ctypes
import itertools

from kvlink.cache.key_table import Keys
from kvlink.cache.layout import Form, describe
from kvlink.cache.manager import Cache, CacheManager
from kvlink.cache.memory.device import TensorMemory
from kvlink.cache.region import by_id
from kvlink.runtime.base import Runtime
from kvlink.runtime.timers import Timers
from kvlink.settings import Settings
from kvlink.types import Region
from tests.support.kv import KV, PAGED


def form(tensor):
    size = tensor.element_size()
    strides = tuple(stride * size for stride in tensor.stride())
    return Form(str(tensor.dtype).removeprefix("torch."), size, tuple(tensor.shape), strides)


class Offline(Runtime):
    """It is the runtime and the observer too. What it spawns runs at once."""

    watch = unwatch = dial = None

    def __init__(self, **settings):
        self.time, self.timers = 0.0, Timers(lambda: None)
        self.lock, self.forgotten = contextlib.nullcontext(), []
        self.manager = CacheManager(Settings(**settings), self, self.forgotten.append)
        self.manager.new_id = itertools.count(7).__next__
        self.keys = Keys(Settings(**settings), self, self)

    def now(self):
        return self.time

    def key_added(self, key):
        pass

    key_ended = key_added

    def add(self, spec=PAGED, tensors=None):
        tensors = spec.tensors() if tensors is None else tensors
        rows = [list(entry) if isinstance(entry, tuple) else [entry] for entry in tensors]
        forms = [form(tensor) for tensor in rows[0]]
        layout = describe(forms, len(rows), spec.axes or spec.order, spec.block_size, spec.shard)
        cache = Cache(self.manager.new_id(), layout, TensorMemory(rows), spec.tag, owner=False)
        return KV(spec, tensors, self.manager.add(cache))

    def spawn(self, action):
        action()

    def region(self, kv, *args, **kwargs):
        return by_id(self.manager, kv.remote(*args, **kwargs))

    def extent(self, spec, *args, **kwargs):
        return self.region(self.add(spec), *args, **kwargs).extent

    def jump(self, seconds):
        self.time += seconds
        while action := self.timers.pop_due(self.time):
            action()


def named(key, *args, **kwargs):
    return Region(key, *args, **kwargs)


def runs(walk):
    return [tuple(run) for vectors in walk.vectors() for run in vectors.tolist()]


def carry(move, src, dst):
    """Do a move as a stream would: read one side's runs in order, and write the other's."""
    reading, writing = src.admit(move.src, written=False), dst.admit(move.dst, written=True)
    stream = b"".join(ctypes.string_at(*run) for run in runs(reading))
    assert len(stream) == move.nbytes == reading.nbytes == writing.nbytes
    done = 0
    for address, length in runs(writing):
        ctypes.memmove(address, stream[done : done + length], length)
        done += length
    assert done == len(stream)
