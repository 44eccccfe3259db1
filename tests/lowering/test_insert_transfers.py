import numpy as np
import pytest
from support.stages import TWO_BY_TWO, after, all_of, bf16, elementwise, loops_around, matmul_around

import meshfold as mf
from meshfold.ir import flow


def reads_of(program, tensor):
    return [op for op in all_of(program, flow.ReadOp) if op.access.data.tensor == tensor]


def test_a_block_that_does_not_change_is_read_outside_the_loop():
    pin = {"fold": "", "order": "n m", "blocks.m": 32, "blocks.n": 32, "moves.y.hold": ""}
    program = after("insert-transfers", elementwise(lambda x, y: x + y), bf16(128, 64), bf16(64), pin=pin)
    assert [loops_around(read) for read in reads_of(program, "x")] == [["n.core", "m.core"]]
    assert [loops_around(read) for read in reads_of(program, "y")] == [["n.core"]]


def test_a_held_operand_has_a_slot_for_each_step_and_is_read_in_the_first_pass():
    pin = {"fold": "", "order": "m n", "moves.a.hold": "n", "moves.a.depth": 1, "moves.a.ahead": False}
    _, program = matmul_around("insert-transfers", pin)
    (read,) = reads_of(program, "a")
    assert program.buffers["a"].slots == 4
    assert "n.core" in read.parent_op().condition.data.variables


@pytest.mark.parametrize(("share", "sends"), [("separate", 0), ("multicast", 1)])
def test_a_shared_block_is_sent_on(share, sends):
    _, program = matmul_around("insert-transfers", {"moves.a.share": share, "moves.b.share": "separate"})
    assert len(all_of(program, flow.SendOp)) == sends


@mf.kernel
def summed(x):
    y = mf.empty(x.shape[1:], x.dtype)
    for m, n in mf.grid(m=x.shape[1], n=x.shape[2]):
        y[m, n] = sum(x[layer, m, n] for layer in range(x.shape[0]))
    return y


@pytest.mark.parametrize(("layers", "queues"), [(5, 6), (31, 2), (70, 2)])
def test_more_loads_than_there_are_buffers_take_turns_in_one_queue(layers, queues):
    x = np.random.default_rng(0).integers(-9, 9, (layers, 40, 70)).astype(np.float32)
    compiled = mf.compile(summed, x, **TWO_BY_TWO)
    program = compiled._launches[0].program
    assert sum(buffer.queue for buffer in program.buffers.values()) == queues
    assert len(reads_of(program, "x")) == layers
    np.testing.assert_array_equal(compiled(x), x.sum(0))
