from support.awkward_kernels import joined
from support.device_kernels import shifted
from support.stages import after, all_of, around, bf16

from meshfold.ir import flow
from meshfold.ir.walks import RunWalk, TileWalk
from meshfold.plan.transfers import STAGING


def walks(program, tensor):
    transfers = all_of(program, flow.TensorTransferOp)
    return [op.how and type(op.how.data) for op in transfers if op.access.data.tensor == tensor]


def test_whole_tiles_need_no_staging():
    program = after("legalize-transfers", "matmul", bf16(64, 64), bf16(64, 64))
    assert set(walks(program, "a")) == {TileWalk} and STAGING not in program.buffers


def test_a_shift_goes_by_runs():
    before, program = around("legalize-transfers", shifted, bf16(32, 64))
    assert (walks(before, "x"), walks(program, "x")) == ([None], [RunWalk])
    assert STAGING in program.buffers


def test_only_the_blocks_that_a_mask_crosses_go_by_runs():
    program = after("legalize-transfers", joined, bf16(63, 77), bf16(63, 70), pin={"blocks.m": 32, "blocks.n": 32})
    assert walks(program, "x") == [TileWalk, RunWalk]


def test_a_core_without_a_packer_moves_any_window():
    assert set(walks(after("legalize-transfers", shifted, bf16(32, 64), target="softhier"), "x")) == {None}
