"""Sleep and wake of memory on an accelerator. These need `--device`."""

import pytest

import kvlink
from tests.support import kv
from tests.support.nodes import WAIT_S


def test_an_embedded_cache_has_no_memory_while_asleep(fleet, device):
    p, d = fleet.node(), fleet.node()
    src, dst = kv.source(p, device=device, allocated=True), kv.poisoned(d)
    src.cache.sleep()
    assert src.tensors[0].untyped_storage().nbytes() == 0
    src.cache.wake()
    assert not any(tensor.cpu().any() for tensor in src.tensors)
    src.fill()
    d.pull(p.address, src.remote([5, 2]), dst.region([0, 7])).result(WAIT_S)
    dst.receives(src, [5, 2], [0, 7])
    dst.verify()


@pytest.mark.parametrize("mode", ["standalone"])
def test_device_memory_that_a_client_maps_cannot_be_put_asleep(pair):
    src, dst = pair.source(), pair.poisoned()
    with pytest.raises(kvlink.InvalidRequestError, match="mapped by another process"):
        src.cache.sleep()
    pair.move("pull", src, ([1],), dst, ([2],))
    dst.receives(src, [1], [2])
    dst.verify()
