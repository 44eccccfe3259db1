from meshfold.ir import flow, tile
from meshfold.ir.expr import TRUE, var
from meshfold.lowering.editing import engine_of, guard, guarded_in, loops_around, on, packed_by, work_in


def pad(buffer):
    return flow.PadOp(flow.Slot(buffer), "n", 0.0, ())


def test_an_engine_is_given_all_that_lies_within_an_operation():
    given, left = flow.ForOp("k", 4, [flow.PushOp("a")]), flow.PopOp("a")
    on("core", "reader", [given])
    assert [engine_of(op) for op in (*tile.walk(given), left)] == ["core.reader", "core.reader", ""]


def test_a_guard_leaves_an_operation_in_its_place():
    first, second, third = map(pad, "abc")
    loop = flow.ForOp("k", 4, [first, second, third])
    guard(first, TRUE)
    guard(second, var("k") > 0)
    assert [op.name for op in loop.block.ops] == ["flow.pad", "flow.if", "flow.pad"]
    assert second.parent_op().condition.data == (var("k") > 0)
    assert [packed_by(op) for op in work_in(loop)] == ["a", "b", "c"]


def test_an_overlap_is_guarded_as_a_whole():
    overlap, after = flow.OverlapOp(flow.ComputeOp((), []), flow.ComputeOp((), [])), pad("a")
    assert guarded_in(flow.ForOp("k", 4, [flow.WaitOp("a"), overlap, after])) == [overlap, after]


def test_loops_are_listed_from_the_outermost():
    inner = pad("a")
    flow.ForOp("m", 2, flow.when(var("m") > 0, flow.ForOp("k", 4, [inner])))
    assert list(loops_around(inner)) == ["m", "k"]
