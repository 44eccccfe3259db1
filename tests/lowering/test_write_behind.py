import pytest
from support.stages import all_of, loops_around, matmul_around

from meshfold.ir import flow


@pytest.mark.parametrize(("behind", "within_steps"), [(False, [False]), (True, [True, False])])
def test_a_write_moves_into_the_next_waves_steps_and_the_last_stays(behind, within_steps):
    pin = {"blocks.m": 32, "moves.c.behind": behind, "moves.c.depth": 2}
    _, program = matmul_around("insert-transfers", pin)
    assert ["k.core" in loops_around(write) for write in all_of(program, flow.WriteOp)] == within_steps
