"""On a core with a packer, keeps the unpacker from reading what the packer has yet to write.

    t = exp(x); y = t * t      =>      t = exp(x); fence; y = t * t
    pad t                      =>      if ragged: hold; pad t; release

One fence covers everything that was packed before it. A queue's own waits order what passes between engines.
"""

from collections import defaultdict

from xdsl.ir import Block, Operation
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.ir import flow
from meshfold.ir.attributes import like
from meshfold.ir.expr import TRUE
from meshfold.ir.flow import Program, when
from meshfold.lowering.editing import detach_all, packed_by, runs_once, work_in
from meshfold.plan.nest import Nest


def insert_fences(program: Program, nest: Nest) -> None:
    if not nest.machine.has_packer:
        return
    _fence_block(program.block, set())
    by_processor = [op for op in work_in(program) if isinstance(op, flow.MaskOp | flow.PadOp) and not packed_by(op)]
    fills: defaultdict[str, set[float]] = defaultdict(set)
    for op in by_processor:
        fills[op.slot.data.buffer].add(op.fill.data)
    for op in by_processor:
        # The packer never writes an input, but the unpacker may still be reading other padding from it.
        if op.slot.data.end != "front" or len(fills[op.slot.data.buffer]) > 1:
            _hold_packer_around(op, program.buffers[op.slot.data.buffer], nest)


def _fence_block(block: Block, pending: set[str]) -> set[str]:
    """`pending` are the buffers that the packer may still be writing. Gives those after the block."""
    for op in list(block.ops):
        if isinstance(op, flow.Scope) and runs_once(op):
            pending = _fence_block(op.block, pending)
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


def _hold_packer_around(op: flow.MaskOp | flow.PadOp, buffer: flow.Buffer, nest: Nest) -> None:
    """A processor is about to write lanes of a slot, behind the backs of both the packer and the unpacker."""
    is_needed = TRUE
    if isinstance(op, flow.PadOp):
        size = next(extent.size for extent in op.span.data if extent.axis == op.axis.data)
        edge = nest.machine.tile[buffer.layout[-2:].index(op.axis.data)]
        is_needed = nest.simplify(~(size % edge).equals(0))
    place = InsertPoint.after(op)
    held: list[Operation] = [like(op, flow.FenceOp("hold")), *detach_all([op]), like(op, flow.FenceOp("release"))]
    Rewriter.insert_op(when(is_needed, *held), place)
