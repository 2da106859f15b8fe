"""Scales lie on the ranks that hold their blocks."""

import pytest
from mfsdp_layout import BlockAtomic, plan

SHAPES = {"tall": (1000, 48), "short blocks": (141, 70), "empty": (0, 32)}


@pytest.mark.parametrize("world_size", [1, 2, 3, 7, 64])
@pytest.mark.parametrize("block", [(1, 32), (32, 1), (128, 128)])
def test_each_block_has_its_rows_owner(block, world_size):
    layout = plan(SHAPES, world_size, BlockAtomic(block[0]))
    scales = layout.per_block(dict.fromkeys(SHAPES, block))
    for name, (_, columns) in SHAPES.items():
        assert scales.shape(name)[1] == len(range(0, columns, block[1]))
        for rank in range(world_size):
            blocks = {row // block[0] for row in layout.rows(name, rank)}
            assert set(scales.rows(name, rank)) == blocks


def test_a_block_of_the_wrong_rank_is_refused():
    with pytest.raises(ValueError, match="a positive size for each dimension"):
        plan(SHAPES, 2).per_block({"tall": (32,)})
