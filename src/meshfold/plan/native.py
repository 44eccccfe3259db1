"""The decisions that only a processor has (packing and registers), and those that it lacks."""

import math

from meshfold.errors import Error
from meshfold.ir import storage
from meshfold.ir.access import Access
from meshfold.ir.expr import TRUE, Expr
from meshfold.ir.lengths import dims_of
from meshfold.ir.ranges import rejoined, simplify
from meshfold.machine.machine import Machine
from meshfold.plan.plan import LevelPlan, Pack
from meshfold.plan.problem import NamedAccess, Problem


def vector_registers(machine: Machine) -> int:
    return max(4, machine.core.datapath.registers // (4 * machine.vector.lanes))


def flat_offset(problem: Problem, access: Access) -> Expr:
    """Where an access's element lies in its row-major tensor."""
    view = problem.transfers.storage[access.tensor].view
    offset = storage.flat_offset(access.index, problem.tensors[access.tensor].sizes, view)
    return rejoined(simplify(offset, problem.extents))


def packings(problem: Problem, named: NamedAccess) -> tuple[Pack, ...]:
    """The ways in which an access's blocks may be packed."""
    access = named.access
    uses = {other.is_store for other in problem.accesses.values() if other.access.tensor == access.tensor}
    if len(uses) > 1 or named.is_ordered or access.combine:
        return ("always",)
    is_proved = not problem.transfers.unproved_bounds(access)
    if named.is_store:
        # A result is built up in its slot, so no other block may have the same elements.
        offset, moving = flat_offset(problem, access), {*problem.kernel.grid, *access.axes}
        is_own = offset.is_affine and all(offset.coefficient(axis) for axis in moving if problem.extents[axis] > 1)
        is_window = access.valid == TRUE and is_proved and is_own
        return ("always", "never") if is_window else ("always",)
    varies = dims_of([flat_offset(problem, access), access.valid]) or not access.axes.isdisjoint(problem.lengths)
    return ("always", "never", "once") if is_proved and not access.tables and not varies else ("always", "never")


def check_native(problem: Problem, name: str, level: LevelPlan) -> None:
    machine = problem.machine
    for key, move in level.moves.items():
        allowed = packings(problem, problem.accesses[key]) if machine.is_native else ("always",)
        if move.pack not in allowed:
            raise Error(f"{name}.moves.{key}.pack is {move.pack}, but here it must be {' or '.join(allowed)}.")
        if machine.is_native and (set(move.share) != {"separate"} or move.ahead):
            raise Error(f"{name}.moves.{key}: threads share data through their caches. Use separate, and no ahead.")
    if machine.is_native and (split := [axis for axis in problem.loop_axes if level.spread(axis) > 1]):
        raise Error(f"{name}.fold splits the loop over {split[0]}, which threads cannot do. Spread the grid's axes.")
    if level.registers and machine.has_packer:
        if (tiles := math.prod(level.registers)) > problem.units.registers:
            raise Error(f"{name}.registers has {tiles} tiles, and {problem.units.registers} fit. Use fewer.")
    elif level.registers:
        (rows, vectors), room = level.registers, vector_registers(machine)
        if not machine.is_native:
            raise Error(f"{name}.registers needs a processor or a packer, and {machine.name} has neither. Clear it.")
        if rows * vectors + min(rows, vectors) + 1 > room:
            raise Error(f"{name}.registers: {rows}x{vectors} sums and their operands exceed {room}. Use fewer.")
