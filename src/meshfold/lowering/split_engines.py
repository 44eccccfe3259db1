"""Makes a program for each engine: the loop nest, with only that engine's operations left in it.

for k: reader: read a; compute      =>      engine reader { for k: read a }  engine compute { for k: compute }
"""

from dataclasses import replace

from xdsl.ir import Block, Operation

from meshfold.ir import flow
from meshfold.ir.attributes import like
from meshfold.ir.expr import Expr, expr, select, var
from meshfold.ir.flow import Engine, Program, when
from meshfold.ir.tile import detach_all
from meshfold.lowering.editing import engine_of, runs_once
from meshfold.machine.machine import COMPUTE
from meshfold.plan.nest import Nest
from meshfold.plan.problem import Neighbours


def split_engines(program: Program, nest: Nest) -> None:
    machine, nest_of_all = nest.machine, Block(detach_all(program.statements))
    once = {str(loop) for loop, cut in nest.cuts.items() if cut.trips == 1}
    places = _places(nest)
    awaits, wakes = nest.problem.neighbours or Neighbours({}, {})
    for level in machine.staged:
        for mover in machine.levels[level].movers:
            engine = Engine(level, mover, nest.is_active(level), _network(nest, level, mover), places=places)
            engine = replace(engine, awaits=awaits.get(mover, 0), wakes=wakes.get(mover, ()))
            if body := _keep(nest_of_all, f"{level}.{mover}", once):
                program.block.add_op(flow.EngineOp(engine, body))
    datapaths = nest.levels[machine.leaf].datapaths
    compute = Engine(machine.leaf, COMPUTE, nest.is_active(machine.leaf), datapaths=datapaths, places=places)
    program.block.add_op(flow.EngineOp(compute, _keep(nest_of_all, "", once)))


def _places(nest: Nest) -> tuple[tuple[int, int], ...]:
    grid = nest.grids[nest.machine.leaf]
    in_row_order = sorted(range(len(grid.at)), key=lambda index: grid.position(index)[::-1])
    return tuple(grid.at[index] for index in in_row_order)


def _network(nest: Nest, level: str, mover: str) -> Expr:
    own, corner = nest.machine.network_index(level, mover), nest.levels[level].swap_from
    if corner is None:
        return expr(own)
    swapped = nest.simplify((var(f"{level}.x") >= corner[0]) & (var(f"{level}.y") >= corner[1]))
    return select(swapped, (own + 1) % len(nest.machine.levels[nest.machine.parent(level)].networks), own)


def _keep(block: Block, engine: str, once: set[str]) -> list[Operation]:
    """Takes an engine's operations out of `block`, within copies of the loops and tests around them."""
    kept: list[Operation] = []
    for op in list(block.ops):
        if isinstance(op, flow.ForOp):
            body = _keep(op.block, engine, once)
            needless = not body or (op.variable.data in once and runs_once(op))
            kept += body if needless else [like(op, flow.ForOp(op.variable.data, op.count.data, body))]
        elif isinstance(op, flow.IfOp):
            _extend(kept, when(op.condition.data, *_keep(op.block, engine, once)))
        elif engine_of(op) == engine:
            kept.append(block.detach_op(op))
            op.attributes.clear()
    return kept


def _extend(kept: list[Operation], ops: list[Operation]) -> None:
    """Appends `ops`, joining adjacent tests of one condition."""
    for op in ops:
        last = kept[-1] if kept else None
        if isinstance(op, flow.IfOp) and isinstance(last, flow.IfOp) and last.condition == op.condition:
            inner = detach_all(last.block.ops)
            _extend(inner, detach_all(op.block.ops))
            last.block.add_ops(inner)
        else:
            kept.append(op)
