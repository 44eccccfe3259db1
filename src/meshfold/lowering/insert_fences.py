"""On a core with a packer, keeps the unpacker from reading what the packer has yet to write.

    t = exp(x); y = t * t      =>      t = exp(x); fence; y = t * t
    i = j + 1, on a processor  =>      hold; i = j + 1; release

One fence covers everything that was packed before it. A queue's own waits order what passes between engines.
"""

from xdsl.ir import Block
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.ir import flow
from meshfold.ir.attributes import like
from meshfold.ir.flow import Program
from meshfold.lowering.editing import packed_by, runs_once, work_in
from meshfold.plan.nest import Nest


def insert_fences(program: Program, nest: Nest) -> None:
    if not nest.machine.has_packer:
        return
    _fence_block(program.block, set())
    for op in [op for op in work_in(program) if op.is_scalar]:
        # A processor reads and writes slots behind the backs of both the packer and the unpacker.
        Rewriter.insert_op(like(op, flow.FenceOp("hold")), InsertPoint.before(op))
        Rewriter.insert_op(like(op, flow.FenceOp("release")), InsertPoint.after(op))


def _fence_block(block: Block, pending: set[str]) -> set[str]:
    """`pending` are the buffers that the packer may still be writing. Gives those after the block."""
    for op in list(block.ops):
        if isinstance(op, flow.Scope) and runs_once(op):
            pending = _fence_block(op.block, pending)
        elif isinstance(op, flow.OverlapOp):  # It has fences of its own between its groups.
            leader, follower = op.groups
            if not pending.isdisjoint([*leader.sources, follower.contracted[1]]):
                Rewriter.insert_op(like(op, flow.FenceOp()), InsertPoint.before(op))
            pending = {packed_by(follower)}
        elif isinstance(op, flow.Scope):
            if isinstance(op, flow.ForOp):  # The step before may have written any of these.
                pending = pending | set(map(packed_by, work_in(op)))
            pending = pending | _fence_block(op.block, pending)
        elif target := packed_by(op):
            read = op.sources.keys() if isinstance(op, flow.ComputeOp) else {target}
            if not pending.isdisjoint(read):
                Rewriter.insert_op(like(op, flow.FenceOp()), InsertPoint.before(op))
                pending = set()
            pending = pending | {target}
    return pending
