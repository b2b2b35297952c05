import numpy as np
import pytest
import torch

from kvlink.errors import InvalidRequestError
from kvlink.types import Region, Shard


@pytest.mark.parametrize(
    "blocks",
    [
        (0, 2, 4),
        range(0, 6, 2),
        np.arange(6, dtype=np.uint16)[::2],
        torch.tensor([0, 2, 4], dtype=torch.int32),
        list(torch.tensor([0, 2, 4])),
    ],
    ids=["tuple", "range", "array", "tensor", "list of tensors"],
)
def test_a_block_table_is_any_sequence_of_integers(blocks):
    assert Region(np.int64(7), blocks, torch.tensor(5)) == Region(7, [0, 2, 4], range(5))


def test_a_region_keeps_its_own_copy_of_the_table():
    table = np.array([1, 2])
    region = Region("k", table, range(1, 9), [3])
    table[0] = 5
    assert repr(region) == "Region('k', blocks=[1, 2], tokens=range(1, 9), layers=(3,))"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("blocks", v) for v in (3, [1.0], [[1]], [1, [2]], [True], [1 << 70], {1, 2}, b"\1", "")),
        *(("tokens", v) for v in (-1, 2.0, True, (0, 4), torch.tensor(2.5), np.arange(2))),
        *(("tokens", v) for v in (range(0, 8, 2), range(5, 2), range(-1, 2))),
        *(("layers", v) for v in (3, [-1], [1, 1], "01", torch.tensor(3))),
    ],
    ids=str,
)
def test_a_bad_field_of_a_region_is_named(field, value):
    with pytest.raises(InvalidRequestError, match=field):
        Region(7, **{field: value})


@pytest.mark.parametrize("target", [None, -1, 1.5, b"key"])
def test_a_region_names_a_cache_id_or_a_key(target):
    with pytest.raises(InvalidRequestError, match="cache id"):
        Region(target)


def test_a_shard_takes_any_kind_of_integer():
    shard = Shard(np.int64(4), 2, pp_rank=1, pp_size=2, layer_ids=[2, 3])
    assert {shard} == {Shard(4, 2, pp_rank=1, pp_size=2, layer_ids=range(2, 4))}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tp_rank": 2, "tp_size": 2}, "tp_rank 2 is outside tp_size 2"),
        ({"pp_rank": 1}, "pp_rank 1 is outside"),
        ({"tp_size": 0}, "tp_size"),
        ({"tp_size": 3}, "8 heads neither divide nor repeat"),
        ({"pp_size": 2}, "layer_ids must be given"),
        ({"layer_ids": [4]}, "names layer 4"),
    ],
)
def test_a_shard_that_cannot_be_is_refused(fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        Shard(4, 8, **fields)
