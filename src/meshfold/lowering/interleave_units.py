"""Where the matrix unit runs by itself, lets the vector unit work on some rows while it multiplies others.

    s = q @ k;  p = exp(s);  wait v;  y += p @ v
=>  wait v;  interleave 64 of m { s = q @ k;  p = exp(s);  y += p @ v }

Every group in such a run writes rows of one axis, and none sums over it. Axes are matched by name, so a slice of rows
needs only the same slice of what the run has written. Each unit takes its groups in order, a slice at a time, and
starts on a slice once the other has finished with it.
"""

from collections.abc import Iterator
from itertools import groupby

from xdsl.ir import Block, Operation
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.attributes import like
from meshfold.ir.expr import TRUE, Expr
from meshfold.ir.flow import Program
from meshfold.ir.tile import detach_all
from meshfold.lowering.editing import engine_of
from meshfold.plan.nest import Nest


def interleave_units(program: Program, nest: Nest) -> None:
    if not nest.machine.interleaves_units:
        return
    for scope in tile.find(program, flow.ForOp):
        for groups in list(runs_in(scope.block, program)):
            products = [group for group in groups if is_product(group)]
            rows = nest.machine.matrix.shape[0] * max(group.subblock.data[0] for group in products)
            if program.buffers[products[0].target].shape[-2] > rows:
                _interleave(groups, rows_of(groups[0], program), rows)


def runs_in(block: Block, program: Program) -> Iterator[list[flow.ComputeOp]]:
    """Consecutive groups that write the same rows, if some multiply and some do not."""
    work = (_unguarded(op) for op in block.ops if not _can_go_first(op))
    for (axis, _), ops in groupby(work, lambda each: (rows_of(each[0], program), each[1])):
        groups = [op for op, _ in ops if isinstance(op, flow.ComputeOp)]
        if axis and any(map(is_product, groups)) and not all(map(is_product, groups)):
            yield groups


def _unguarded(op: Operation) -> tuple[Operation, Expr]:
    """With the condition under which it runs. In a loop that may end early, each group has a test of its own."""
    if isinstance(op, flow.IfOp) and len(op.block.ops) == 1:
        return next(iter(op.block.ops)), op.condition.data
    return op, TRUE


def is_product(group: flow.ComputeOp) -> bool:
    return isinstance(group.contraction, tile.DotOp)


def rows_of(op: Operation, program: Program) -> str:
    """The axis along which a group can be cut into slices, if there is one."""
    if not isinstance(op, flow.ComputeOp) or op.is_scalar or any(x.instruction == "rearrange" for x in op.steps):
        return ""
    axis = program.buffers[op.target].layout[-2]
    return "" if axis == UNIT or (op.contraction and axis in op.contraction.over.data) else axis


def _can_go_first(op: Operation) -> bool:
    """A loaded block does not depend on the groups before it, as no store lies between."""
    return isinstance(op, flow.LoadOp | flow.WaitOp) and not engine_of(op)


def _interleave(groups: list[flow.ComputeOp], axis: str, rows: int) -> None:
    """The waits that lay between the groups are left before them. Of their equal tests, the last is kept."""
    parents = (group.parent_op() for group in groups[:-1])
    tests = [parent for parent in parents if isinstance(parent, flow.IfOp)]
    place = InsertPoint.after(groups[-1])
    Rewriter.insert_op(like(groups[0], flow.InterleaveOp(axis, rows, detach_all(groups))), place)
    detach_all(tests)
