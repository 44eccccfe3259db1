from support.stages import all_of, around, bf16, elementwise, matmul_around

from meshfold.ir import flow, tile


def test_an_accumulator_is_neither_cleared_nor_copied():
    before, program = matmul_around("share-buffers", accumulate="bf16")
    assert len(all_of(before, flow.ComputeOp)) > 3
    (product,) = [group for group in all_of(program, flow.ComputeOp) if group.contraction]
    assert str(product.pack.accumulate.data) == "0 < k.step"
    assert not all_of(program, tile.ConstantOp)


def test_values_that_live_apart_share_a_buffer():
    def squared_often(x, y):
        for _ in range(12):
            x = x * x
        return x

    before, program = around("share-buffers", elementwise(squared_often), bf16(32, 32), bf16(32, 32))
    assert len(before.buffers) > 12 and len(program.buffers) == 3
