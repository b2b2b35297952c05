"""A store whose daemon names a device. ../test_store.py has one that names none."""

import pytest

from tests.support.store import reshard, settings


@pytest.mark.parametrize("way", ["tcp", "local"])
def test_a_store_that_names_a_device_reads_a_savers_memory_itself(node, mode, device, way):
    store = node(mode, devices=device, **settings())
    paths = {"tcp": ({"socket"}, {"socket"}), "local": ({"device_ipc"}, {"mapped"})}
    assert reshard(node(), store, device, way) == paths[way]
