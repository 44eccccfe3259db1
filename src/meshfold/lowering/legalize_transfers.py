"""On a core with a packer, says how a mover walks each transfer, and gives the movers the buffers that this takes.

read x[m, n + 32]            =>      read x[m, n + 32] by tiles
read x[ids[m], n]            =>      read x[ids[m], n] by runs
read x[m, n] if n < 50       =>      if the block ends by 50: read x[m, n] by tiles, else: read ... by runs
for k below lengths[b]       =>      reader: read lengths;  everyone: wait;  for k below lengths[b]
"""

from dataclasses import replace

from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.ir import flow, tile
from meshfold.ir.attributes import like
from meshfold.ir.expr import FALSE, Expr, all_of, expr, product
from meshfold.ir.flow import Extent, Program, Slot, when
from meshfold.ir.ranges import holds_throughout
from meshfold.ir.walks import TileWalk
from meshfold.lowering.editing import fetch_into, on
from meshfold.plan.nest import Nest
from meshfold.plan.pages import tiles_together


def legalize_transfers(program: Program, nest: Nest) -> None:
    transfers = nest.problem.transfers
    if not transfers.are_walked:
        return
    for op in tile.find(program, flow.TensorTransferOp):
        walk = transfers.walk(op.access.data, isinstance(op, flow.WriteOp))
        if isinstance(walk, TileWalk):
            access = nest.problem.accesses.get(op.slot.data.buffer)
            rows, columns = tiles_together(nest, access, nest.plan.tensors[access.access.tensor]) if access else (1, 1)
            walk = replace(walk, together=(int(rows), int(columns)))
        op.go_by(walk)
        _take_tiles_within_mask(op, nest)
    for buffer in transfers.buffers:
        program.declare(replace(buffer, level=nest.machine.leaf))
    for table in transfers.held_tables:
        Rewriter.insert_op(_holding(table, nest), InsertPoint.before(program.statements[0]))


def _take_tiles_within_mask(op: flow.TensorTransferOp, nest: Nest) -> None:
    """Only the blocks that a mask's edge crosses need go by runs."""
    transfers, is_store = nest.problem.transfers, isinstance(op, flow.WriteOp)
    unmasked = transfers.unmasked(op.access.data, is_store)
    if not unmasked:
        return
    is_inside = _holds_in_block(op, nest)
    if is_inside == FALSE:
        return
    whole = like(op, type(op)(op.slot.data, unmasked, op.span.data))
    whole.go_by(transfers.walk(unmasked, is_store))
    whole.attributes.update(op.attributes)
    Rewriter.replace_op(op, [*when(is_inside, whole), *when(~is_inside, op.clone())])


def _holds_in_block(op: flow.TensorTransferOp, nest: Nest) -> Expr:
    leaf = nest.machine.leaf
    single = {axis: origin for axis, origin, _ in op.span.data if nest.block(axis, leaf) == 1}
    box = {axis: (origin, origin + size - 1) for axis, origin, size in op.span.data if axis not in single}
    tests = [test.substitute(single) for test in op.access.data.valid.conjuncts()]
    held = (test if test.variables.isdisjoint(box) else holds_throughout(test, box) for test in tests)
    return nest.simplify(all_of(held))


def _holding(table: str, nest: Nest) -> list[Operation]:
    """One mover reads the whole table, and every engine waits for it. It is never popped."""
    leaf, transfers = nest.machine.leaf, nest.problem.transfers
    buffer = transfers.held_tables[table]
    access, walk = transfers.whole_table(table)
    span = (Extent(buffer.layout[-1], expr(0), product(nest.problem.tensors[table].sizes)),)
    read = flow.ReadOp(Slot(buffer.name, "back"), access, span)
    read.go_by(walk)
    movers = dict.fromkeys(move.mover for move in nest.levels[leaf].moves.values())
    able = nest.machine.movers(leaf, inward=True)
    fetcher = next((mover for mover in able if mover in movers), able[0])
    waits = [op for mover in movers for op in on(leaf, mover, [flow.WaitOp(buffer.name)])]
    return [*on(leaf, fetcher, fetch_into(buffer.name, read)), *waits, flow.WaitOp(buffer.name)]
