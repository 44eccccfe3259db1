import numpy as np
import pytest
from support.stages import after, all_of, bf16, elementwise, loops_around, matmul_around

import meshfold as mf
from meshfold.ir import flow


def test_each_axis_gets_its_loops_and_each_block_its_place():
    _, program = matmul_around("distribute")
    (product,) = [group for group in all_of(program, flow.ComputeOp) if group.contraction]
    assert loops_around(product) == ["m.core", "n.core", "k.core"]
    corner = {axis: origin.at({"core.x": 1, "core.y": 1, "k.core": 3}) for axis, origin, _ in product.span.data}
    assert corner == {"m": 64, "n": 64, "k": 192}


@pytest.mark.parametrize(("function", "tiles"), [(lambda x, y: -x, 4), (lambda x, y: mf.where(x > 0, 1.0, 2.0), 1)])
def test_a_subblock_leaves_room_for_all_of_a_groups_registers(function, tiles):
    pin = {"fold": "", "blocks.m": 128, "blocks.n": 128}
    program = after("distribute", elementwise(function), bf16(128, 128), bf16(128, 128), pin=pin)
    (group,) = all_of(program, flow.ComputeOp)
    assert np.prod(group.subblock.data) == tiles
