import pytest
import torch

from kvlink.cache import layout as layouts
from kvlink.errors import InvalidRequestError
from kvlink.types import Shard
from tests.support.offline import form

NHD = "kv block token head dim"


def describe(*shapes, axes="block *", layers=2, block_size=None, shard=None):
    forms = [layouts.Form.dense("float16", 2, shape) for shape in shapes]
    return layouts.describe(forms, layers, axes, block_size, shard)


def test_named_axes_give_the_blocks_and_the_block_size():
    layout = describe((2, 10, 16, 4, 8), axes=NHD)
    assert (layout.blocks, layout.block_size, layout.layer_ids) == (10, 16, (0, 1))
    assert layouts.nbytes(layout) == 2 * 2 * 10 * 16 * 4 * 8 * 2


def test_batch_means_block():
    assert describe((3, 40, 8), axes="batch token *") == describe((3, 40, 8), axes="block token *")


@pytest.mark.parametrize(
    ("shape", "axes", "names"),
    [
        ((5,), "block *", ("block",)),
        ((5, 3, 2), "block *", ("block", "0", "1")),
        ((2, 3, 5, 4), "* block token", ("0", "1", "block", "token")),
    ],
)
def test_a_star_stands_for_the_remaining_axes(shape, axes, names):
    assert describe(shape, axes=axes).parts[0].axes == names


def test_strides_come_from_the_tensor():
    view = torch.empty(6, 4, 16, 8).permute(0, 2, 1, 3)
    layout = layouts.describe([form(view)], 1, "block token head dim", None, None)
    assert (layout.parts[0].stride("token"), layout.parts[0].stride("head")) == (32, 512)
    assert layouts.reach(layout.parts[0]) == view.untyped_storage().nbytes()


def test_a_kv_axis_is_two_planes():
    layout = describe((2, 10, 16, 4, 8), axes=NHD)
    apart = describe((10, 16, 4, 8), (10, 16, 4, 8), axes="block token head dim")
    planes = layouts.planes(layout, fused=False)
    assert [plane.part for plane in planes] == list(apart.parts)
    assert [plane.offset for plane in planes] == [0, 10 * 16 * 4 * 8 * 2]


@pytest.mark.parametrize(
    ("heads", "size", "held"),
    [(2, 4, [[0], [0], [1], [1]]), (4, 2, [[0, 1], [2, 3]]), (1, 2, [[0], [0]])],
)
def test_heads_divide_or_repeat_over_ranks(heads, size, held):
    ranks = [describe((5, 3), shard=Shard(2, heads, rank, size)) for rank in range(size)]
    assert [list(layouts.held_heads(layout, heads)) for layout in ranks] == held


@pytest.mark.parametrize(
    ("shapes", "how", "cause"),
    [
        ([(4, 4)], {"axes": "block tokn"}, "unknown axis 'tokn'"),
        ([(4, 4)], {"axes": "block batch"}, "block twice"),
        ([(4, 4)], {"axes": "token *"}, "no block"),
        ([(4, 4)], {"axes": "block token head"}, r"shape \(4, 4\)"),
        ([(4, 4)], {"axes": 3}, "axes must be"),
        ([(4, 4)], {"axes": ("block *", "block *")}, "names 2 tensors"),
        ([(4, 4)], {"axes": "block token", "block_size": 8}, "block_size is 8"),
        ([(4, 4)], {"block_size": 0}, "block_size"),
        ([(4, 0)], {}, "shape"),
        ([(4, 4), (5, 4)], {}, r"block axis: \[4, 5\]"),
        ([(4, 4), (4, 4)], {"axes": ("block token", "block *")}, "only some"),
        ([(4, 4)], {"shard": (2, 4)}, "Shard"),
        ([(4, 4)], {"shard": Shard(3, 4)}, "2 layers, but its shard 3"),
        ([(4, 4)], {"axes": "block head", "shard": Shard(2, 4, 0, 2)}, "holds 2 of 4"),
        ([(4, 4)], {"layers": 0}, "layers"),
        ([(4, 4)], {"layers": 10**12}, "layers"),
    ],
)
def test_a_description_that_does_not_fit_is_refused_by_name(shapes, how, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        describe(*shapes, **how)


def test_a_tensor_that_overlaps_itself_is_refused():
    with pytest.raises(InvalidRequestError, match="overlaps itself"):
        layouts.describe([form(torch.empty(1, 8).expand(4, 8))], 1, "block *", None, None)
