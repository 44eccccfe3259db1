import pytest
from support.stages import all_of, matmul_around

from meshfold.ir import flow
from meshfold.lowering.subblocks import best_subblock, divided_dimension


@pytest.mark.parametrize(
    ("rows", "columns", "room", "best"),
    [
        (4, 4, 4, (2, 2)),  # 1 by 4 takes four rounds too, but unpacks 20 tiles and not 16.
        (1, 16, 8, (1, 8)),
        (3, 5, 8, (3, 2)),  # 1 by 5 takes three rounds too, but unpacks 18 tiles and not 14.
        (1, 10, 8, (1, 5)),  # Two rounds either way, and these are even.
        (2, 2, 8, (2, 2)),
        (4, 4, 1, (1, 1)),
    ],
)
def test_a_subblock_takes_the_fewest_rounds_and_then_the_fewest_unpacks(rows, columns, room, best):
    assert best_subblock(rows, columns, room) == best


@pytest.mark.parametrize(("shape", "divided"), [((1, 64, 96), 2), ((1, 64, 64), 1), ((4, 64, 65), 0), ((2, 33, 64), 0)])
def test_datapaths_divide_the_first_dimension_with_the_most_registers(shape, divided):
    found = [test.const for test in divided_dimension(shape, (1, 32, 32))]
    assert found == [dimension == divided for dimension in range(3)]


@pytest.mark.parametrize(("pin", "subblock"), [({}, (2, 2)), ({"registers": [1, 2]}, (1, 2))])
def test_a_plan_may_choose_a_products_subblock(pin, subblock):
    _, program = matmul_around("distribute", pin)
    (product,) = [group for group in all_of(program, flow.ComputeOp) if group.contraction]
    assert product.subblock.data == subblock
