from support.stages import all_of, matmul_around

from meshfold.ir import flow


def test_each_engine_keeps_only_its_own_work():
    pin = {"moves.a.mover": "reader", "moves.b.mover": "reader", "moves.c.mover": "writer"}
    before, program = matmul_around("split-engines", pin)
    kinds = (flow.ReadOp, flow.WriteOp, flow.ComputeOp)
    held = {op.engine.data.name: [kind for kind in kinds if all_of(op, kind)] for op in program.engines}
    assert held == {"reader": [flow.ReadOp], "writer": [flow.WriteOp], "compute": [flow.ComputeOp]}
    assert all(len(all_of(before, kind)) == len(all_of(program, kind)) for kind in kinds)


def test_a_loop_of_one_step_goes():
    _, program = matmul_around("split-engines")
    assert {loop.variable.data for loop in all_of(program, flow.ForOp)} == {"k.core"}
