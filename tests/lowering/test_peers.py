from itertools import product

import pytest
from support.stages import bf16, nest_of

from meshfold.lowering.peers import one_member, own_rank, whole_group

CORES = list(product(range(4), range(2)))


@pytest.fixture(scope="module")
def nest():
    tensors = bf16(128, 64), bf16(64, 128)
    return nest_of("matmul", *tensors, set={"chip.array.shape": "4x2"}, pin={"fold": "m:2 n:4", "along": "x"})


@pytest.mark.parametrize(("axis", "along"), [("n", 0), ("m", 1)])
def test_a_group_is_a_row_or_a_column_of_cores_in_the_order_of_their_ranks(nest, axis, along):
    dimensions = nest.grids["core"].dimensions_of(axis)
    group = whole_group(nest, "core", dimensions)
    for core in CORES:
        here = dict(zip(("core.x", "core.y"), core, strict=True))
        in_line = [other for other in CORES if other[1 - along] == core[1 - along]]
        members = [one_member(nest, "core", dimensions, rank) for rank in range(len(in_line))]
        assert [(member.x.at(here), member.y.at(here)) for member in members] == in_line
        assert own_rank(nest, "core", dimensions).at(here) == core[along]

        x, y = group.x.at(here), group.y.at(here)
        lattice = product(range(group.columns), range(group.rows))
        assert [(x + column * group.x_step, y + row * group.y_step) for column, row in lattice] == in_line
