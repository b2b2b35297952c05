import gc
import os
from pathlib import Path

import numpy as np
import pytest

from kvlink.cache import memory
from kvlink.cache.layout import Form, describe, reach
from kvlink.cache.memory.host import Mapped, Segment
from kvlink.errors import CapacityError


@pytest.mark.parametrize("nbytes", [4096, 10 << 20])
def test_a_segment_starts_zeroed_and_its_mappings_share_bytes(nbytes):
    segment = Segment("kvlink-test", nbytes)
    ours, theirs = segment.mapped.array(), Mapped(segment.fd, nbytes, writable=False).array()
    assert not theirs.any()
    ours[[0, -1]] = 7, 9
    assert (theirs[0], theirs[-1], len(theirs)) == (7, 9, nbytes)


def test_a_segment_cannot_be_shrunk_under_its_readers():
    segment = Segment("kvlink-test", 8192)
    with pytest.raises(PermissionError):
        os.ftruncate(segment.fd, 0)


def test_a_mapping_lasts_as_long_as_an_array_over_it():
    array = Segment("kvlink-lasting", 4096).mapped.array()[100:]
    gc.collect()
    array[:] = 3
    assert "kvlink-lasting" in Path("/proc/self/maps").read_text()
    del array
    assert "kvlink-lasting" not in Path("/proc/self/maps").read_text()


def test_more_memory_than_the_machine_has_is_a_capacity_error():
    with pytest.raises(CapacityError, match=f"cannot allocate {1 << 50} bytes: only"):
        Segment("kvlink-test", 1 << 50)


def test_packed_tensors_fit_their_segment_and_do_not_overlap():
    forms = [Form.dense("int8", 1, shape) for shape in ((5, 77), (5, 3))]
    layout = describe(forms, 3, "block *", None, None)
    offsets, nbytes = memory.pack(layout)
    ends = (offsets + [reach(part) for part in layout.parts]).ravel()
    assert np.all(ends[:-1] <= offsets.ravel()[1:])
    assert memory.fits(layout, offsets, nbytes) and memory.fits(layout, offsets, ends[-1])
    assert not memory.fits(layout, offsets, ends[-1] - 1)
    assert not memory.fits(layout, offsets - 1, nbytes)
