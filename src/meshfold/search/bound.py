"""A time that no plan can beat: the largest of each unit's needed work at its peak rate, and compulsory traffic."""

import math
from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from xdsl.ir import Block, SSAValue

from meshfold.dtypes import Array
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.expr import TRUE, Expr, as_tables
from meshfold.ir.functions import GELUS
from meshfold.plan.plan import Placement
from meshfold.plan.problem import Problem

_MOST_COUNTED = 1 << 24
"""The positions of an irregular index that are tried one by one."""
_TRANSCENDENTAL = ("exp", "exp2", "log", "log2", "sin", "cos", "tanh", "sigmoid", "erf", "sqrt", "rsqrt", *GELUS)


class Bound(NamedTuple):
    matrix_cycles: float
    """The products that the result needs, padding excluded, on all cores at the chosen fidelity."""
    dram_cycles: float
    dram_bytes: int
    """Each element that is read or written, once."""
    products: float
    """The multiply-adds that the result needs."""
    vector_cycles: float
    """The functions that no other unit has, and that no rewrite can spare."""

    @property
    def cycles(self) -> float:
        return max(self.matrix_cycles, self.vector_cycles, self.dram_cycles)


def lower_bound(problem: Problem, placements: Mapping[str, Placement]) -> Bound:
    machine = problem.machine
    matrix_cycles = products = 0.0
    needed = _needed(problem.kernel)
    for dot in (op for op in needed if isinstance(op, tile.DotOp)):
        # One with a matrix that is made of positions alone only moves or sums lanes, as a scan's triangle of ones does.
        if not all(_comes_from_data(problem.kernel, side) for side in (dot.lhs, dot.rhs)):
            continue
        lanes = _needed_lanes(problem, dot)
        products += lanes
        steps = lanes / math.prod(machine.matrix.shape)
        matrix_cycles += steps * problem.units.product_cycles(tile.dtype_of(dot.lhs), tile.dtype_of(dot.rhs))
    touched: dict[tuple[str, bool], int] = {}
    for named in problem.accesses.values():
        tensor = named.access.tensor
        if problem.level_of(placements[tensor]) == machine.home:
            nbytes = problem.tensors[tensor].dtype.nbytes(_distinct_elements(problem, named.access))
            touched[tensor, named.is_store] = max(touched.get((tensor, named.is_store), 0), nbytes)
    nbytes = sum(touched.values())
    units = machine.instances(machine.leaf) * machine.core.datapath.count
    return Bound(
        matrix_cycles=matrix_cycles / units,
        dram_cycles=nbytes / machine.peak_bandwidth,
        dram_bytes=nbytes,
        products=products,
        vector_cycles=_vector_cycles(problem, needed) / units,
    )


def _needed(kernel: tile.Kernel) -> list[tile.ValueOp]:
    """Its operations, less those that may repeat another loop's, as a softmax's second exponential does.

    Where a plan takes such loops in one step, it computes the two once. So operations are compared without the
    statistics that are broadcast into them, as those differ only while a loop is under way.
    """
    numbers: dict[Hashable, int] = {}
    number_of: dict[SSAValue, int] = {}
    first_block: dict[int, Block | None] = {}
    needed = []
    for op in tile.find(kernel, tile.ValueOp):
        axes = tile.axes_of(op.result)
        compared = [each for each in op.operands if not isinstance(op, tile.MapOp) or tile.axes_of(each) == axes]
        recipe = op.name, *op.properties.values(), *(number_of.get(each, each) for each in compared)
        number = number_of[op.result] = numbers.setdefault(recipe, len(numbers))
        if first_block.setdefault(number, op.parent) is op.parent:
            needed.append(op)
    return needed


def _varies_with_its_loops(op: tile.ValueOp) -> bool:
    """One that does not, such as the rescaling of a running sum, vanishes from a loop of one step."""
    axes = tile.axes_of(op.result)
    return bool(axes) and all(loop.axis.data in axes for loop in tile.loops_around(op))


def _needed_lanes(problem: Problem, op: tile.ValueOp) -> float:
    axes = tile.axes_of(*op.operands[:2]) if isinstance(op, tile.DotOp) else tile.axes_of(op.result)
    visited = math.prod(_visited_share(problem, loop) for loop in tile.loops_around(op) if loop.axis.data in axes)
    return math.prod(problem.extents[axis] for axis in axes) * visited


def _comes_from_data(kernel: tile.Kernel, value: SSAValue) -> bool:
    of_positions = tile.MapOp | tile.MaskOp | tile.IndexOp | tile.ConstantOp
    return not all(isinstance(source.owner, of_positions) for source in tile.sources_within(kernel, value))


def _vector_cycles(problem: Problem, needed: Iterable[tile.ValueOp]) -> float:
    """For one core, in each function's quickest form."""
    machine = problem.machine
    if machine.is_native:  # A processor's own functions are measured, and have no table.
        return 0.0
    forms = ("", "narrow", "fast") if problem.options.exp == "fast" else ("", "narrow")
    cycles = 0.0
    for op in needed:
        if isinstance(op, tile.MapOp) and op.function.data in _TRANSCENDENTAL and _varies_with_its_loops(op):
            each = min(problem.units.vector_cycles(op.function.data, form) for form in forms)
            cycles += _needed_lanes(problem, op) / math.prod(machine.tile) * each
    return cycles


def _all_lanes(extents: Mapping[str, int]) -> dict[str, Array]:
    """Every position along each axis, in arrays that broadcast to all their combinations."""
    return dict(zip(extents, np.ix_(*map(np.arange, extents.values())), strict=True))


def _stops(problem: Problem, loop: tile.ForOp) -> np.ndarray:
    """Where the loop ends, for each position along the axes that its end depends on."""
    stop, extent = loop.stop.data, problem.extents[loop.axis.data]
    if not stop.tables <= problem.integers.keys():
        return np.asarray(extent)
    lanes = _all_lanes({axis: problem.extents[axis] for axis in sorted(stop.variables)})
    return np.asarray(np.clip(stop.evaluate(lanes | as_tables(problem.integers)), 0, extent))


def _visited_share(problem: Problem, loop: tile.ForOp) -> float:
    return float(_stops(problem, loop).mean()) / problem.extents[loop.axis.data]


def _distinct_elements(problem: Problem, access: Access) -> int:
    """At least how many elements an access touches. A predicate that resists counting gives 0."""
    extents = dict(problem.extents)
    for loop in tile.find(problem.kernel, tile.ForOp):
        extents[loop.axis.data] = min(extents[loop.axis.data], int(_stops(problem, loop).max()))
    tests, count = access.valid.conjuncts(), 1
    seen: set[str] = set()
    for index in access.index:
        if index.variables & seen or index.lookups:
            continue
        axes = sorted(index.variables)
        own = [test for test in tests if test.variables <= index.variables and not test.lookups]
        seen |= index.variables
        if len(axes) == 1 and index.is_affine and not own:
            count *= extents[axes[0]]
        elif math.prod(extents[axis] for axis in axes) <= _MOST_COUNTED:
            count *= _distinct_values(index, math.prod(own, start=TRUE), tuple((axis, extents[axis]) for axis in axes))
        else:
            return 0
        tests = [test for test in tests if test not in own]
    return 0 if tests else count


@lru_cache(maxsize=1024)
def _distinct_values(index: Expr, valid: Expr, extents: tuple[tuple[str, int], ...]) -> int:
    lanes = _all_lanes(dict(extents))
    values, is_valid = np.broadcast_arrays(index.evaluate(lanes), valid.evaluate(lanes))
    values = values[is_valid != 0]
    if not values.size or np.ptp(values) > 8 * _MOST_COUNTED:
        return len(np.unique(values))
    is_touched = np.zeros(np.ptp(values) + 1, bool)  # This is many times quicker than sorting.
    is_touched[values - values.min()] = True
    return int(is_touched.sum())
