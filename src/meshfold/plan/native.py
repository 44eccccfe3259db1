"""The decisions that only a processor has (packing and registers), and those that it lacks."""

from meshfold.errors import Error
from meshfold.ir import storage
from meshfold.ir.access import Access
from meshfold.ir.expr import TRUE, Expr, expr, linear, var
from meshfold.ir.lengths import dims_of
from meshfold.ir.ranges import rejoined, simplify
from meshfold.ir.walks import run_walk
from meshfold.machine.machine import Machine
from meshfold.plan.plan import LevelPlan, Pack
from meshfold.plan.problem import NamedAccess, Problem

PANEL_VECTORS = 2
"""The width of the panels in which weights lie."""


def vector_registers(machine: Machine) -> int:
    return max(4, machine.core.datapath.registers // (4 * machine.vector.lanes))


def flat_offset(problem: Problem, access: Access) -> Expr:
    """Where an access's element lies in its row-major tensor."""
    view = problem.transfers.storage[access.tensor].view
    offset = storage.flat_offset(access.index, problem.tensors[access.tensor].sizes, view)
    return rejoined(simplify(offset, problem.extents))


def panel_of(problem: Problem, access: Access, axis: str) -> int:
    """How many elements along `axis` are adjacent, if a tensor lies in panels that no block's vectors cross. Else 0."""
    lanes, offset = problem.machine.vector.lanes, flat_offset(problem, access)
    width = PANEL_VECTORS * lanes
    within_panel = offset - var(axis) % width
    rest = linear(term for term in within_panel.terms if term[0] != (var(axis) // width).call)
    is_aligned = problem.granules.get(axis, 1) % lanes == 0 and access.valid == TRUE
    return width if axis in offset.variables and axis not in rest.variables and is_aligned else 0


def line_of(problem: Problem, access: Access, axis: str) -> int:
    """If an access leaps or is masked along `axis`: how many elements are adjacent, and valid together. Else 0."""
    if access.tables or access.fill != 0 or axis not in access.axes or axis in problem.lengths:
        return 0
    walk = run_walk(flat_offset(problem, access), access.valid, axis, problem.extents)
    is_whole = walk.step == 1 and (walk.first, walk.stop) == (expr(0), expr(walk.period))
    is_plain = walk.period == problem.extents[axis] and access.valid == TRUE
    divides_axis = walk.period > 1 and problem.extents[axis] % walk.period == 0
    return walk.period if is_whole and divides_axis and not is_plain else 0


def packings(problem: Problem, named: NamedAccess) -> tuple[Pack, ...]:
    """The ways in which an access's blocks may be packed."""
    access = named.access
    uses = {other.is_store for other in problem.accesses_of(access.tensor)}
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
    if level.registers:
        _check_registers(problem, name, *level.registers)


def _check_registers(problem: Problem, name: str, rows: int, columns: int) -> None:
    machine, results = problem.machine, rows * columns
    if machine.has_packer:
        if results > problem.units.registers:
            raise Error(f"{name}.registers has {results} tiles, and {problem.units.registers} fit. Use fewer.")
        return
    if not machine.is_native:
        raise Error(f"{name}.registers needs a processor or a packer, and {machine.name} has neither. Clear it.")
    operands = min(rows, columns) + 1  # The shorter side's stay in registers, while the other's pass through one.
    room = vector_registers(machine)
    if results + operands > room:
        raise Error(f"{name}.registers: {rows}x{columns} sums and their operands exceed {room}. Use fewer.")
