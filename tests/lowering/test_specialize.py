from support.stages import all_of, matmul_around

from meshfold.ir import tile


def test_a_split_loop_is_followed_by_its_merge():
    before, kernel = matmul_around("specialize", {"fold": "k:2"})
    (merge,) = all_of(kernel, tile.AllReduceOp)
    assert isinstance(merge.prev_op, tile.ForOp) and not all_of(before, tile.AllReduceOp)


def test_a_loop_of_one_step_is_its_body():
    _, kernel = matmul_around("specialize", {"blocks.k": 256})
    (dot,) = all_of(kernel, tile.DotOp)
    assert not all_of(kernel, tile.ForOp) and dot.addend is None
