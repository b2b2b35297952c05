"""Runs gathered and scattered by torch's own kernels, where Triton's cannot be used.

The runs of one storage are rows of an integer tensor over it, so a chunk takes one kernel for each
storage that it touches, whatever the cache's dtype and strides. This module imports torch.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from kvlink.cache.memory import holders
from kvlink.cache.memory.accelerator import Accelerator
from kvlink.cache.memory.host import view
from kvlink.cache.runs import BatchCursor, Runs
from kvlink.types import Ints

_SPAN_BYTES = 1 << 30  # layers further apart share no kernel, lest its offsets have only 32 bits


class _Rows(NamedTuple):
    """`rows[numbers]` is `packed`."""

    rows: torch.Tensor
    numbers: Ints
    packed: torch.Tensor


class Rows:
    def __init__(
        self, runs: Runs, device: Accelerator, upload: Callable[[Ints], torch.Tensor], most: int
    ) -> None:
        """`upload` takes up to `most` words to the device. `runs` lie there, or are pinned."""
        self._device, self._upload, self._most = device, upload, most
        self._on_host, self._bases, self._cursor = (
            runs.memory.on_host,
            runs.bases,
            BatchCursor(runs),
        )
        self._storages = holders(runs.memory.storages(), self._bases)

    def move(self, packed: int, nbytes: int, *, write: bool) -> None:
        """Queue the stream's next `nbytes` to the address `packed`, or with `write` from it."""
        pending: list[_Rows] = []
        room = self._most
        for starts, run in self._groups(nbytes):
            if self._on_host or (np.diff(starts) == run).all():
                self._copy(starts, run, packed, write=write)
            else:
                for rows in self._as_rows(starts, run, packed):
                    if len(rows.numbers) > room:
                        self._launch(pending, write=write)
                        pending, room = [], self._most
                    pending.append(rows)
                    room -= len(rows.numbers)
            packed += run * len(starts)
        if pending:
            self._launch(pending, write=write)

    def _groups(self, nbytes: int) -> Iterator[tuple[Ints, int]]:
        """Addresses of runs that one kernel can take, and their length."""
        groups: list[tuple[int, int, list[Ints]]] = []
        for entry, tensor, offsets, run in self._cursor.take(nbytes):
            starts, storage = offsets + self._bases[entry, tensor], self._storages[entry, tensor]
            if groups and groups[-1][:2] == (storage, run):
                apart = abs(starts[0] - groups[-1][2][0][0])
                if apart % run == 0 and apart < _SPAN_BYTES:
                    groups[-1][2].append(starts)
                    continue
            groups.append((storage, run, [starts]))
        return ((np.concatenate(parts), run) for _, run, parts in groups)

    def _copy(self, starts: Ints, run: int, packed: int, *, write: bool) -> None:
        for adjacent in np.split(starts, np.flatnonzero(np.diff(starts) != run) + 1):
            address, shape = int(adjacent[0]), (run * len(adjacent),)
            if self._on_host:
                ours = torch.from_numpy(view(address, shape))
            else:
                ours = self._device.tensor(address, shape, torch.uint8)
            theirs = self._device.tensor(packed, shape, torch.uint8)
            (ours if write else theirs).copy_(theirs if write else ours, non_blocking=True)
            packed += shape[0]

    def _as_rows(self, starts: Ints, run: int, packed: int) -> Iterator[_Rows]:
        """The runs as the widest rows that tile them."""
        device, low = self._device, int(starts.min())
        width = math.gcd(run, int(np.gcd.reduce(starts - low)))
        word = next(w for w in device.words if math.gcd(width, low, packed) % w.itemsize == 0)
        firsts, each, columns = (starts - low) // width, run // width, width // word.itemsize
        rows = device.tensor(low, (int(firsts.max()) + each, columns), word)
        for done in range(0, each * len(starts), self._most):
            count = min(self._most, each * len(starts) - done)
            which, within = np.divmod(np.arange(done, done + count), each)
            theirs = device.tensor(packed + done * width, (count, columns), word)
            yield _Rows(rows, firsts[which] + within, theirs)

    def _launch(self, pending: list[_Rows], *, write: bool) -> None:
        uploaded, at = self._upload(np.concatenate([rows.numbers for rows in pending])), 0
        for rows, numbers, packed in pending:
            index = uploaded[at : at + len(numbers)]
            at += len(numbers)
            if write:
                self._device.scatter(rows, index, packed)
            else:
                torch.index_select(rows, 0, index, out=packed)
