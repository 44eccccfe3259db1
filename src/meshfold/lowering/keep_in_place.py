"""On a core with a packer, makes a queue of the shard that its blocks lie in, so that they are never copied.

    buffer x, 2 slots; read x      =>      buffer x on the shard of x, with a slot for each of its blocks; read x

The transfer stays, and moves nothing. The queue's ring goes through the shard's blocks in order.
"""

import math
from dataclasses import replace

from meshfold.ir import flow
from meshfold.ir.flow import Program
from meshfold.lowering.editing import work_in
from meshfold.plan.nest import Nest
from meshfold.plan.pages import lies_in_place


def keep_in_place(program: Program, nest: Nest) -> None:
    buffers, overwritten = program.buffers, overwritten_loads(program)
    for name, access in nest.problem.accesses.items():
        tensor = access.access.tensor
        if name in buffers and name not in overwritten and lies_in_place(nest, access, nest.plan.tensors[tensor]):
            slots = math.prod(nest.plan.tensors[tensor].page) // math.prod(buffers[name].shape)
            program.declare(replace(buffers[name], shard=tensor, slots=slots))


def overwritten_loads(program: Program) -> set[str]:
    """The queues whose blocks are masked or computed over where they lie. Padding may hold anything."""
    work = (op for op in work_in(program) if not isinstance(op, flow.PadOp))
    slots = ((op.pack if isinstance(op, flow.ComputeOp) else op).slot.data for op in work)
    return {slot.buffer for slot in slots if slot.end == "front"}
